"""Estimating a GPU kernel's time from its machine code."""

from __future__ import annotations

from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.targets.compiled import CodeProfile, Mix, as_compiled
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel
from triweld.runtime.cuda.binary import Binary
from triweld.tools import sass


def profile_of(binary: Binary, parts: int = 1, is_persistent: bool = False) -> CodeProfile:
    """What one program runs: one of the launch's `parts`, and if persistent all in one loop."""
    code = sass.disassembled(binary.cubin)
    loops = [] if is_persistent else sass.innermost_loops(code)
    looped = [each for body in loops for each in body]
    outside = (a - b for a, b in zip(sass.mix_of(code), sass.mix_of(looped)))
    return CodeProfile(
        binary.registers,
        binary.spill_bytes,
        binary.shared_bytes,
        once=Mix(*(n / parts for n in outside)),
        step=Mix(*(n / max(len(loops), 1) for n in sass.mix_of(looped))),
        waits=bool(sass.matching(looped, "LDG.")),
    )


def compiled_seconds(launch: Launch, binary: Binary, model: TimeModel) -> float:
    """The time model's estimate, once it has read the launch's machine code."""
    assert isinstance(model.target, GpuTarget)
    work = launch.work(model)
    code = profile_of(binary, len(launch.kernel.schedules), work.is_persistent)
    return model.seconds(as_compiled(work, code, model.target))
