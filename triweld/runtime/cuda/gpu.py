"""All that only a machine with a GPU can run. Tests put a stub driver behind the same class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.testing

from triweld.runtime.compilation import in_parallel
from triweld.runtime.cuda.binary import Binary, compile_all, compile_kernel, identity
from triweld.runtime.cuda.recording import Recorder
from triweld.runtime.loader import DirectFunction, direct_function
from triweld.runtime.plan import KernelSource, Plan
from triweld.support.compat import of_triton
from triweld.support.compat.of_eager import empty_on_the_current_gpu

MOST_REMEMBERED_DESCRIPTORS = 256  # for each of a kernel's parameters


class Gpu:
    """Kernels stay loaded for the life of the process: a launch or a graph may still need one."""

    empty: Any = staticmethod(empty_on_the_current_gpu)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = functools.partial(of_triton.stream_getter(), device.index)
        self._kernels: dict[str, tuple[Any, Any]] = {}
        self._recorder = Recorder(device)

    def is_current(self) -> bool:
        return torch.cuda.current_device() == self.device.index

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def attach_thread(self) -> None:
        """A new thread, such as autograd's, has no context until torch gives it one."""
        torch.cuda.set_device(self.device)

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
        keys = list(map(identity, plan.kernels))
        compiled = zip(keys, plan.kernels, compile_all(plan.kernels, plan.binaries))
        new = {
            key: (kernel, binary) for key, kernel, binary in compiled if key not in self._kernels
        }

        def launcher(key: str) -> Callable[..., None]:
            kernel, binary = new[key]
            return of_triton.launcher([x.type for x in kernel.parameters], binary.metadata)

        self.attach_thread()
        with in_parallel(launcher, list(new)) as runs:  # Triton 3.6 compiles C for each
            for key, run in zip(new, runs):
                self._kernels[key] = self._bind(*new[key], run)
        launchers, descriptors = ([self._kernels[key][k] for key in keys] for k in range(2))
        names = {"descriptors": descriptors, "empty": self.empty, "temporary": self.empty}
        return direct_function(plan, self.device, launchers, **names)

    def _bind(
        self, kernel: KernelSource, binary: Binary, run: Callable[..., None]
    ) -> tuple[Callable[..., None], list[Callable[..., Any]]]:
        """Load a kernel, and give what launches it and what encodes each of its descriptors."""
        metadata = binary.metadata

        def encoder(number: int) -> Callable[..., Any]:
            @functools.lru_cache(MOST_REMEMBERED_DESCRIPTORS)
            def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
                self.attach_thread()
                return of_triton.encode_descriptor(metadata, number, address, shape, strides)

            return encode

        bound = of_triton.bind(run, binary.cubin, metadata, self.device.index)
        count = sum(of_triton.DESCRIPTOR in x.type for x in kernel.parameters)
        return bound, list(map(encoder, range(count)))
