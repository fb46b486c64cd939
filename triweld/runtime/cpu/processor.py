"""Loading compiled kernels into the process, and launching them on torch's threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from triweld.runtime.compilation import compiled_side_by_side
from triweld.runtime.cpu import binary, buffers, lowering
from triweld.runtime.cpu.binary import CpuBinary
from triweld.runtime.cpu.launching import GEMM_LIBRARIES, LAUNCH_LIBRARY, launchers_of
from triweld.runtime.cpu.threads import thread_count
from triweld.runtime.cpu.toolchain import Toolchain
from triweld.runtime.loader import DirectFunction, direct_function
from triweld.runtime.plan import Allocate, KernelSource, Plan

TIMING_SECONDS, TIMING_ATTEMPTS, MOST_WAITING = 0.004, 3, 0.05
_SHARED: set[ctypes.CDLL] = set()  # kernels hold only their addresses, so these stay loaded


class Processor:
    """This machine's CPU. What a launch takes as its stream is here the number of threads."""

    device = torch.device("cpu")
    stream = staticmethod(thread_count)

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain, self._begun = toolchain, set[str]()

    def seconds(self, work: Callable[[], object]) -> float:
        """The least of the runs in a few milliseconds, or infinity if they had to share cores.

        A thread that waits for its core holds up the others for a whole time slice.
        """
        for _ in range(TIMING_ATTEMPTS):
            times, waited = list[float](), _seconds_waited()
            while sum(times) < TIMING_SECONDS:
                start = time.perf_counter()
                work()
                times.append(time.perf_counter() - start)
            if len(times) >= 4 or _seconds_waited() - waited < MOST_WAITING * sum(times):
                return min(times)
        return math.inf

    def is_capturing(self) -> bool:
        return False

    def free_bytes(self) -> int:
        """What the system has to spare, within a container's limit."""
        free = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
        with contextlib.suppress(OSError, ValueError):  # there is no limit
            files = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory.current"))
            most, used = (int(file.read_text()) for file in files)
            return min(free, max(most - used, most // 8))  # files in the page cache count as used
        return free

    def compile(self, kernel: KernelSource, binaries: dict[str, Any]) -> CpuBinary:
        """The first kernel that needs a GEMM library builds it, while other threads go on."""
        for real in _gemm_types(kernel) - self._begun:
            self._begun.add(real)
            self.shared_library(*GEMM_LIBRARIES[real])
        return binary.compile_kernel(kernel, self.toolchain, binaries)

    def load(self, plan: Plan) -> DirectFunction:
        """Kernels compile side by side, and equal ones once. The shared C is longest, and leads."""
        shared = functools.partial(self.shared_library, binaries=plan.binaries)
        keys = list(map(lowering.identity, plan.kernels))
        jobs: dict[str, Callable[[], Any]] = {
            real: functools.partial(shared, *GEMM_LIBRARIES[real])
            for kernel in plan.kernels
            for real in _gemm_types(kernel)
        }
        jobs["launch"] = functools.partial(shared, *LAUNCH_LIBRARY)
        for key, kernel in zip(keys, plan.kernels):
            jobs[key] = functools.partial(
                binary.compile_kernel, kernel, self.toolchain, plan.binaries
            )
        compiled = compiled_side_by_side(jobs)
        launcher = launchers_of(plan, [compiled[key] for key in keys], shared)
        names = {"empty": buffers.empty, "temporary": buffers.temporary}
        run = direct_function(plan, self.device, thread_count, launcher, **names)
        return _into_one_block(plan, run) if plan.key and not plan.sizes else run

    def shared_library(
        self, source: str, flags: Sequence[str], binaries: dict[str, Any] | None = None
    ) -> ctypes.CDLL:
        _SHARED.add(library := self.toolchain.library(source, flags, binaries))
        return library


def _into_one_block(setup: Plan, run: DirectFunction) -> DirectFunction:
    """A setup whose kernels store their results side by side, since each later call reads them."""
    allocated = {x.buffer for x in setup.steps if isinstance(x, Allocate)}
    names = [x for x in dict.fromkeys(setup.outputs) if x in allocated]

    def into_one_block(
        arguments: Any, sizes: Any, device: Any, stream: Any = None, given: Any = ()
    ) -> Any:
        placed = dict(zip(names, buffers.side_by_side([setup.buffers[x] for x in names])))
        return run(arguments, sizes, device, stream, given or [*map(placed.get, setup.outputs)])

    return into_one_block


def _seconds_waited() -> float:
    """For how long this process's threads have been ready to run with no core to run on."""
    waited = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended, or Linux keeps no such count
            waited += int((thread / "schedstat").read_text().split()[1])
    return waited / 1e9


def _gemm_types(kernel: KernelSource) -> set[str]:
    """The GEMM libraries that it likely needs, so that they can be compiled beside it."""
    names = {torch.float64: "f64", torch.bfloat16: "bf16" if kernel.has_bf16_dot else "f32"}
    return {names.get(dtype, "f32") for dtype in kernel.gemm_dtypes if dtype != torch.int8}
