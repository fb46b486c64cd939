"""All that only a machine with a GPU can run. Tests put a stub driver behind the same class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.testing

from triweld.runtime.cuda.binary import Binary, compile_all, compile_kernel, identity
from triweld.runtime.cuda.launching import launchers_of
from triweld.runtime.cuda.recording import Recorder
from triweld.runtime.loader import DirectFunction, direct_function
from triweld.runtime.plan import KernelSource, Plan
from triweld.support.compat import of_triton
from triweld.support.compat.of_eager import empty_on_the_current_gpu


class Gpu:
    """Kernels stay loaded for the life of the process: a launch or a graph may still need one."""

    empty: Any = staticmethod(empty_on_the_current_gpu)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = functools.partial(of_triton.stream_getter(), device.index)
        self._functions: dict[str, int] = {}
        self._recorder = Recorder(device)

    def is_current(self) -> bool:
        return torch.cuda.current_device() == self.device.index

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def seconds(self, work: Callable[[], object]) -> float:
        """The median on the device, each time from a cold cache."""
        with self._recorder.lock:  # it synchronises the device, which would spoil a capture
            return triton.testing.do_bench(work, warmup=2, rep=8, return_mode="median") / 1e3

    def capture(self, work: Callable[[], object], draws: bool) -> Callable[[], None]:
        """Record `work` without running it, and give what replays it."""
        return self._recorder.record(work, draws).replay

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def compile(self, kernel: KernelSource, binaries: dict[str, Any]) -> Binary:
        return compile_kernel(kernel, binaries)

    def load(self, plan: Plan) -> DirectFunction:
        binaries = compile_all(plan.kernels, plan.binaries)
        functions = list(map(self._function, plan.kernels, binaries))
        launcher = launchers_of(plan, binaries, functions, self.device.index)
        names = {"empty": self.empty, "temporary": self.empty}
        return direct_function(plan, self.device, self.stream, launcher, **names)

    def _function(self, kernel: KernelSource, binary: Binary) -> int:
        """The driver's handle for a kernel."""
        if (key := identity(kernel)) not in self._functions:
            self._functions[key] = of_triton.load(binary.cubin, binary.metadata, self.device.index)
        return self._functions[key]
