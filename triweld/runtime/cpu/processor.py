"""Loading compiled kernels into the process, and launching them on torch's threads."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.runtime.compilation import in_parallel
from triweld.runtime.cpu import binary, buffers
from triweld.runtime.cpu.binary import CpuBinary
from triweld.runtime.cpu.launching import GEMM_LIBRARIES, LAUNCH_LIBRARY, launcher_of
from triweld.runtime.cpu.threads import thread_count
from triweld.runtime.cpu.toolchain import Toolchain
from triweld.runtime.loader import DirectFunction, direct_function
from triweld.support.progress import with_progress

TIMING_SECONDS, FEWEST_TIMINGS = 0.05, 3


class Processor:
    """What a launch takes as its stream is here the number of threads."""

    device = torch.device("cpu")
    stream = staticmethod(thread_count)

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain = toolchain
        self._shared_library = functools.cache(toolchain.library)  # these stay loaded

    def seconds(self, work: Callable[[], object]) -> float:
        """The least of several runs, since whatever else the machine does only adds time."""
        times: list[float] = []
        while len(times) < FEWEST_TIMINGS or sum(times) < TIMING_SECONDS:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times)

    def compile_launch(self, launch: Launch) -> CpuBinary:
        return binary.compile_launch(launch, self.toolchain)

    def load(self, module: Module, known: Mapping[Launch, Any] | None = None) -> DirectFunction:
        """The module's host function. A binary that is `known` is in memory, and found there."""
        binaries = self._compile_all(module.launches)
        launchers = [self._launcher(launch, binaries[launch]) for launch in module.launches]
        return direct_function(
            module,
            launchers,
            empty=buffers.empty,
            temporary=buffers.temporary,
            is_unshared=buffers.is_unshared,
        )

    def _compile_all(self, launches: Iterable[Launch]) -> dict[Launch, CpuBinary]:
        """Side by side, and each distinct kernel once. The shared C takes longest, so it leads."""
        keys = {launch: binary.identity(launch) for launch in launches}
        distinct = {key: launch for launch, key in keys.items()}
        reals = {real for launch in distinct.values() for real in _gemm_types(launch)}
        jobs: list[Callable[[], Any]] = [functools.partial(self.gemm, real) for real in reals]
        jobs.append(functools.partial(self._shared_library, *LAUNCH_LIBRARY))
        jobs += [functools.partial(self.compile_launch, x) for x in distinct.values()]
        with in_parallel(lambda job: job(), jobs) as results:
            compiled = list(with_progress(results, "compiling", len(jobs)))
        binaries = dict(zip(distinct, compiled[len(reals) + 1 :]))
        return {launch: binaries[key] for launch, key in keys.items()}

    def gemm(self, real: str) -> Any:
        return self._shared_library(*GEMM_LIBRARIES[real]).multiply

    def _launcher(self, launch: Launch, compiled: CpuBinary) -> Callable[..., None]:
        signature = binary.signature_of(launch, compiled.kernel)
        return launcher_of(signature, compiled.library, self._shared_library)


def _gemm_types(launch: Launch) -> set[str]:
    """Those that it likely needs, so that they can be compiled beside it."""
    names = {torch.float64: "f64", torch.bfloat16: "bf16" if binary.has_bf16_dot(launch) else "f32"}
    gemms = (node for each in launch.kernel.schedules for node in each.nest.gemms)
    return {names.get(node.operands[0].dtype, "f32") for node in gemms}
