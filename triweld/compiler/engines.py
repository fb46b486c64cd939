"""The three ways to run a grouped program: on a GPU, as a CPU's machine code, and interpreted."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from triweld.compiler.variants import Variant
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.cpu import this_cpu
from triweld.fusion.targets.gpu import DEFAULT_TARGET, GpuTarget
from triweld.fusion.targets.target import Target
from triweld.runtime.autotune.search import Chip
from triweld.runtime.cpu.building import HOW_TO_INSTALL
from triweld.runtime.cpu.processor import Processor
from triweld.runtime.cpu.toolchain import find_toolchain
from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.cuda.graphs import Replayer, gains_from_a_graph, may_draw
from triweld.runtime.interpreter.checking import is_checked
from triweld.runtime.loader import DirectFunction, HostFunction
from triweld.support.errors import TriweldError

ENGINES = ("auto", "native", "interpreter")


class Engine(Hashable, Protocol):
    @property
    def target(self) -> Target:
        """What to plan for, unless the user names another."""

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        """The nearest specialisation whose kernels run well here."""

    def prepare(self, variant: Variant, sizes: Mapping[str, int]) -> Callable[[], HostFunction]:
        """What gives each kind of call its function."""


@dataclass(frozen=True)
class Cuda:
    gpu: Gpu
    uses_graphs: bool

    @property
    def target(self) -> Target:
        return self.gpu.target

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        """Another chip's rates may guide the choices, but the binaries have to load on this one."""
        if not isinstance(wanted := specialisation.target, GpuTarget):
            raise TriweldError(f'the target "cpu" cannot run tensors on {self.gpu.device}')
        own = self.gpu.target
        shared = min(wanted.shared_bytes, own.shared_bytes)
        target = dataclasses.replace(wanted, capability=own.capability, shared_bytes=shared)
        return dataclasses.replace(specialisation, target=target)

    def prepare(self, variant: Variant, sizes: Mapping[str, int]) -> Callable[[], HostFunction]:
        """Graphs hold sizes, so they are not shared."""
        with self.gpu.as_current():
            module, run = variant.compiled(self.gpu, sizes)
        if self.uses_graphs and gains_from_a_graph(module):
            return lambda: Replayer(run, self.gpu, may_draw(module))
        return lambda: functools.partial(_on_the_current_stream, run, self.gpu.stream)


@dataclass(frozen=True)
class Native:
    processor: Processor
    target: Target

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        return dataclasses.replace(specialisation, is_portable=True)

    def prepare(self, variant: Variant, sizes: Mapping[str, int]) -> Callable[[], HostFunction]:
        run = variant.native(self.processor, sizes)
        return lambda: functools.partial(_on_the_current_stream, run, self.processor.stream)


@dataclass(frozen=True)
class Interpreter:
    keeps_blocks: bool
    target: Target = DEFAULT_TARGET

    def adapted(self, specialisation: Specialisation) -> Specialisation:
        return dataclasses.replace(specialisation, large_blocks=not self.keeps_blocks)

    def prepare(self, variant: Variant, sizes: Mapping[str, int]) -> Callable[[], HostFunction]:
        run = variant.interpreted()
        return lambda: run


def chip_of(engine: Engine, target: Target) -> Chip | None:
    """What a plan for `target` can be timed on. A CPU's times say nothing of a GPU."""
    if isinstance(engine, Native) and not isinstance(target, GpuTarget):
        return engine.processor
    return engine.gpu if isinstance(engine, Cuda) else None


def cpu_engine(wish: str, gpu_tiles: bool) -> Engine:
    """`wish` is one of `ENGINES`. The checked mode interprets whatever it is."""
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


def _on_the_current_stream(
    run: DirectFunction, stream: Callable[[], int], *call: Any
) -> list[torch.Tensor]:
    return run(*call, stream(), ())
