"""All that only a machine with a GPU can run. Tests put a stub driver behind the same class."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton.testing

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.fusion.targets.calibration import calibrated
from triweld.fusion.targets.gpu import GpuTarget, refusal_of, target_of
from triweld.runtime.compilation import in_parallel, parameters_of
from triweld.runtime.cuda.binary import Binary, compile_all, compile_launch, identity
from triweld.runtime.cuda.recording import Recorder
from triweld.runtime.loader import DirectFunction, direct_function
from triweld.support.compat import of_triton
from triweld.support.compat.of_torch import empty_on_the_current_gpu
from triweld.support.errors import TriweldError

MOST_REMEMBERED_DESCRIPTORS = 256  # for each of a kernel's parameters


class Gpu:
    """Kernels stay loaded for the life of the process: a launch or a graph may still need one."""

    empty: Any = staticmethod(empty_on_the_current_gpu)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = functools.partial(of_triton.stream_getter(), device.index)
        self._kernels: dict[str, tuple[Callable[..., None], list[Callable[..., Any]]]] = {}
        self._recorder = Recorder(device)

    @property
    def target(self) -> GpuTarget:
        return calibrated(target_of(self.device))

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
            return triton.testing.do_bench(work, warmup=5, rep=25, return_mode="median") / 1e3

    def capture(self, work: Callable[[], object], draws: bool) -> Callable[[], None]:
        """Record `work` without running it, and give what replays it."""
        return self._recorder.record(work, draws).replay

    def compile_launch(self, launch: Launch) -> Binary:
        return compile_launch(launch)

    def load(self, module: Module, known: Mapping[Launch, Binary] | None = None) -> DirectFunction:
        """The module's host function. `known` holds binaries that are already at hand."""
        keys = {launch: identity(launch) for launch in module.launches}
        new = {key: launch for launch, key in keys.items() if key not in self._kernels}
        binaries = {identity(launch): binary for launch, binary in (known or {}).items()}
        missing = compile_all(launch for key, launch in new.items() if key not in binaries)
        binaries |= {keys[launch]: binary for launch, binary in missing.items()}

        def launcher(key: str) -> Callable[..., None]:
            return of_triton.launcher(
                [x for x, _ in parameters_of(new[key])], binaries[key].metadata
            )

        self.attach_thread()
        with in_parallel(launcher, list(new)) as runs:  # Triton 3.6 compiles C for each
            for (key, launch), run in zip(new.items(), runs):
                self._kernels[key] = self._bind(launch, binaries[key], run)
        launchers = [self._kernels[key][0] for key in keys.values()]
        descriptors = [self._kernels[key][1] for key in keys.values()]
        return direct_function(
            module, launchers, descriptors=descriptors, empty=self.empty, temporary=self.empty
        )

    def _bind(
        self, launch: Launch, binary: Binary, run: Callable[..., None]
    ) -> tuple[Callable[..., None], list[Callable[..., Any]]]:
        if excess := binary.excess_over(self.target):
            raise TriweldError(f"the kernel {launch.name} cannot run on {self.device}: it {excess}")
        metadata = binary.metadata

        def encoder(number: int) -> Callable[..., Any]:
            @functools.lru_cache(MOST_REMEMBERED_DESCRIPTORS)
            def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
                self.attach_thread()
                return of_triton.encode_descriptor(metadata, number, address, shape, strides)

            return encode

        bound = of_triton.bind(run, binary.cubin, metadata, self.device.index)
        return bound, list(map(encoder, range(len(launch.kernel.descriptors))))


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    if refusal := refusal_of(device):
        hint = "CPU tensors run, and tw.explain still plans for an H100"
        raise TriweldError(f"Triweld cannot run on {device}: {refusal}", hint=hint)
    return Gpu(device)
