"""What a kernel's machine code shows of its work, beyond what its plan could tell."""

from __future__ import annotations

from typing import NamedTuple

from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import Work


class Mix(NamedTuple):
    """One thread's instructions in a stretch of code: all of them, and then some kinds."""

    instructions: float = 0
    global_accesses: float = 0
    narrow_copies: float = 0  # of those, the asynchronous copies of 4 bytes
    wide_shared_accesses: float = 0
    narrow_shared_accesses: float = 0
    shuffles: float = 0
    spill_accesses: float = 0


class CodeProfile(NamedTuple):
    """A compiled kernel's needs. `step` is the mean of its inner loops, and `once` the rest."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    once: Mix
    step: Mix
    waits: bool  # a loop loads into registers, so each of its steps waits for memory


def as_compiled(work: Work, code: CodeProfile, gpu: GpuTarget) -> Work:
    """The planned work of a launch, with the counts of its machine code in place of guesses."""
    programs, threads = work.programs or 0, work.warps * gpu.warp_size
    once, step = (Mix(*(n * threads for n in mix)) for mix in (code.once, code.step))
    total = Mix(*(a * programs + b * work.steps for a, b in zip(once, step)))
    resident = gpu.resident_programs(work.warps, code.registers, code.shared_bytes)
    overflows_l1 = code.spill_bytes * threads * resident > gpu.shared_bytes
    exchanges = total.narrow_shared_accesses if work.strided_results else 0
    return work._replace(
        instructions=once.instructions * programs,
        loop_instructions=step.instructions * work.steps or work.loop_instructions,
        global_accesses=total.global_accesses,
        narrow_copies=total.narrow_copies,
        wide_shared_accesses=total.wide_shared_accesses,
        narrow_shared_accesses=total.narrow_shared_accesses - exchanges,
        exchanges=exchanges,
        strided_results=0,  # a plan's stand-in for the exchanges
        shuffles=total.shuffles,
        spilled_bytes=4 * total.spill_accesses * overflows_l1,
        resident=1 if work.is_persistent else resident,
        waits=code.waits,
    )
