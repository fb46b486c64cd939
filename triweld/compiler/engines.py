"""The three ways to run a grouped program: on a GPU, as a CPU's machine code, and interpreted."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import torch

from triweld.compiler.choosing.timing import Chip
from triweld.compiler.options import Options
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.calibration import calibrated
from triweld.fusion.targets.cpu import this_cpu
from triweld.fusion.targets.gpu import DEFAULT_TARGET, GpuTarget, refusal_of, target_of
from triweld.fusion.targets.target import Target
from triweld.runtime.cpu.building import HOW_TO_INSTALL
from triweld.runtime.cpu.processor import Processor
from triweld.runtime.cpu.toolchain import find_toolchain
from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.cuda.graphs import with_graphs
from triweld.runtime.interpreter.checking import is_checked
from triweld.runtime.interpreter.kernel import interpreted
from triweld.runtime.loader import HostFunction
from triweld.runtime.plan import Plan
from triweld.support.errors import TriweldError


class Engine(Hashable, Protocol):
    @property
    def target(self) -> Target:
        """What to plan for, unless the user names another."""

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        """The nearest specialisation whose kernels run well here."""

    def chip_for(self, target: Target) -> Chip | None:
        """What a plan for `target` can be compiled and timed on."""

    def load(self, plan: Plan) -> Callable[[], HostFunction]:
        """What gives each kind of call its function."""


@dataclass(frozen=True)
class Cuda:
    gpu: Gpu
    uses_graphs: bool

    @property
    def target(self) -> GpuTarget:
        return calibrated(target_of(self.gpu.device))

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        """Another chip's rates may guide the choices, but the binaries have to load on this one."""
        if not isinstance(wanted := specialisation.target, GpuTarget):
            raise TriweldError(f'the target "cpu" cannot run tensors on {self.gpu.device}')
        own = self.target
        shared = min(wanted.shared_bytes, own.shared_bytes)
        target = dataclasses.replace(wanted, capability=own.capability, shared_bytes=shared)
        return dataclasses.replace(specialisation, target=target)

    def chip_for(self, target: Target) -> Chip | None:
        return self.gpu

    def load(self, plan: Plan) -> Callable[[], HostFunction]:
        run = self.gpu.load(plan)
        return with_graphs(run, self.gpu, plan) if self.uses_graphs else lambda: run


@dataclass(frozen=True)
class Native:
    processor: Processor
    target: Target

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        return dataclasses.replace(specialisation, is_portable=True)

    def chip_for(self, target: Target) -> Chip | None:
        """A CPU's times say nothing of a GPU."""
        return None if isinstance(target, GpuTarget) else self.processor

    def load(self, plan: Plan) -> Callable[[], HostFunction]:
        run = self.processor.load(plan)
        return lambda: run


@dataclass(frozen=True)
class Interpreter:
    keeps_blocks: bool
    target: Target = DEFAULT_TARGET

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        return dataclasses.replace(specialisation, large_blocks=not self.keeps_blocks)

    def chip_for(self, target: Target) -> Chip | None:
        return None

    def load(self, plan: Plan) -> Callable[[], HostFunction]:
        run = interpreted(plan)
        return lambda: run


def engine_for(device: torch.device, options: Options) -> Engine:
    if (gpu := gpu_of(device)) is None:
        return cpu_engine(options.engine, options.gpu_tiles)
    if options.engine == "interpreter":
        raise TriweldError(f"the interpreter runs CPU tensors, and these are on {device}")
    return Cuda(gpu, options.uses_graphs)


@functools.cache
def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    if refusal := refusal_of(device):
        hint = "CPU tensors run, and tw.explain still plans for an H100"
        raise TriweldError(f"Triweld cannot run on {device}: {refusal}", hint=hint)
    return Gpu(device)


def cpu_engine(wish: str, gpu_tiles: bool) -> Engine:
    """The engine that the option `engine` asks for. The checked mode always interprets."""
    if wish == "interpreter" or is_checked():
        return Interpreter(gpu_tiles)
    if (toolchain := find_toolchain()) is not None:
        return Native(_processor(toolchain), DEFAULT_TARGET if gpu_tiles else this_cpu())
    if wish == "native":
        raise TriweldError("the native CPU engine finds no C compiler", hint=HOW_TO_INSTALL)
    _say_what_to_install()
    return Interpreter(gpu_tiles)


_processor = functools.cache(Processor)


@functools.cache
def _say_what_to_install() -> None:
    logging.getLogger("triweld").warning(
        "Triweld finds no C compiler, so it interprets its kernels, which is slow: %s.",
        HOW_TO_INSTALL,
    )
