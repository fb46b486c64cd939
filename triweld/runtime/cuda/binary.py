"""Compiling kernels for a named GPU, on a machine that need not have one."""

from __future__ import annotations

import base64
import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.fusion.targets.compiled import CodeProfile, Mix, as_compiled
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.runtime.compilation import in_parallel, parameters_of
from triweld.runtime.cuda import sass
from triweld.runtime.loader import load_kernel
from triweld.support import cache
from triweld.support.compat import of_triton
from triweld.support.progress import with_progress


@dataclass(frozen=True)
class Binary:
    """`registers` and `spill_bytes` are for one thread, `shared_bytes` for one program."""

    target: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    ptx: str = field(repr=False)
    cubin: bytes = field(default=b"", repr=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def fits(self, target: Target) -> bool:
        return not self.spill_bytes and self.excess_over(target) is None

    def excess_over(self, target: Target) -> str | None:
        """Why it cannot be launched there. Triton turns too much tensor memory into a trap."""
        assert isinstance(target, GpuTarget)
        needs = (
            (self.shared_bytes, target.shared_bytes, "bytes of shared memory"),
            (
                self.metadata.get("tmem_size") or 0,
                target.tensor_memory_columns,
                "columns of tensor memory",
            ),
        )
        reasons = (f"takes {n} {what}, and there are {most}" for n, most, what in needs if n > most)
        return next(reasons, None)


def profile_of(binary: Binary, parts: int = 1, is_persistent: bool = False) -> CodeProfile:
    """A program runs one of the launch's `parts`. A persistent one's loop holds its epilogue."""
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


def identity(launch: Launch) -> str:
    """Equal for launches that can share a binary, whatever their kernels are called."""
    kernel, target = launch.kernel, launch.specialisation.target.name
    compiled = kernel.code, parameters_of(launch), kernel.blocks, kernel.options
    return cache.key_of("binary", compiled, target, of_triton.compiler_environment())


def compile_for(launch: Launch, target: Target) -> Binary:
    """For another target than the one that it was planned for, the kernel is scheduled anew."""
    if target != launch.specialisation.target:
        launch = SingleLaunch(launch, target).launch_with(None)
    return compile_launch(launch)


def compile_launch(launch: Launch) -> Binary:
    key = identity(launch)
    if (entry := cache.read(key)) is not None:
        return Binary(**entry | {"cubin": base64.b64decode(entry["cubin"])})
    kernel, target = launch.kernel, launch.specialisation.target
    assert isinstance(target, GpuTarget)
    cubin, ptx, metadata = of_triton.compile_kernel(
        load_kernel(launch.source, launch.name),
        parameters_of(launch),
        kernel.blocks,
        kernel.options,
        target.capability,
    )
    usage = _resource_usage(cubin)
    binary = Binary(
        target.name, usage["REG"], usage["STACK"], metadata["shared"], ptx, cubin, metadata
    )
    cache.write(key, dataclasses.asdict(binary) | {"cubin": base64.b64encode(cubin).decode()})
    return binary


def compile_all(launches: Iterable[Launch]) -> dict[Launch, Binary]:
    """Side by side, and each distinct kernel once."""
    keys = {launch: identity(launch) for launch in launches}
    distinct = {key: launch for launch, key in reversed(keys.items())}
    with in_parallel(compile_launch, list(distinct.values())) as compiled:
        binaries = dict(zip(distinct, with_progress(compiled, "compiling", len(distinct))))
    return {launch: binaries[key] for launch, key in keys.items()}


def _resource_usage(cubin: bytes) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        command = [of_triton.cuobjdump(), "-res-usage", str(file)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK):(\d+)", listing)}
