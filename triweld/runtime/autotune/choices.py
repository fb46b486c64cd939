"""Which of its configs a kernel runs with, and the cached record of how that was found."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.rewrites.library_calls import blas, cublas, with_library_gemms
from triweld.fusion.schedule.config import KernelConfig
from triweld.graph.nodes import Node
from triweld.graph.passes.assembly import Assembly
from triweld.graph.program import Program
from triweld.runtime import cache
from triweld.runtime.cuda.binary import identity
from triweld.support.formatting import in_seconds

Generator = Callable[[Program, Mapping[Program, KernelConfig]], Module]


@dataclass(frozen=True)
class Choice:
    """With no `seconds`, nothing was timed: `config` replaces a first choice that did not fit."""

    config: KernelConfig
    seconds: float | None = None
    library_seconds: float | None = None
    timed: int = 0
    cut_at: float | None = None  # the budget, if that ended the search

    @property
    def favours_the_library(self) -> bool:
        return (self.library_seconds or float("inf")) < (self.seconds or 0)

    def description(self, uses_the_library: bool, library: str) -> str:
        if self.seconds is None:
            return f"{self.config}: the cost model's best that fits the chip"
        own = f"{self.config}: {in_seconds(self.seconds)}, the fastest of {self.timed} measured"
        if self.library_seconds is None:
            return own
        other = f"{library} and a separate epilogue: {in_seconds(self.library_seconds)} measured"
        return f"{other}; against {own}" if uses_the_library else f"{own}; against {other}"


def tunable_launches(module: Module) -> dict[Launch, str]:
    """The launches that have several configs, each with the key of its record."""
    found = {}
    for launch in module.launches:
        kernel, known = launch.kernel, launch.specialisation
        if len(kernel.schedules) == 1 and len(kernel.schedules[0].candidates) > 1:
            sizes = list(map(known.largest, (kernel.programs, *kernel.sizes)))
            layouts = [(x.shape, launch.strides.get(x)) for x in launch.tensors]
            found[launch] = cache.key_of("config", identity(launch), sizes, layouts, known.target)
    return found


def recall(launches: Mapping[Launch, str]) -> dict[str, Choice]:
    entries = {key: cache.read(key) for key in set(launches.values())}
    return {
        key: Choice(**entry | {"config": KernelConfig(**entry["config"])})
        for key, entry in entries.items()
        if entry is not None
    }


def record(key: str, choice: Choice) -> Choice:
    cache.write(key, dataclasses.asdict(choice))
    return choice


def applied(
    module: Module, choices: Mapping[Launch, Choice], generate: Generator, allows_library: bool
) -> Module:
    """The module again, with the chosen configs and library calls."""
    if not choices:
        return module
    library = "BLAS" if module.launches[0].specialisation.target.name == "cpu" else "cuBLAS"
    launches, assembly, descriptions = {x.node: x for x in choices}, Assembly(), dict[Node, str]()
    for node in module.program:
        if (launch := launches.get(node)) is None:
            assembly.add(node)
            continue
        wants_library = allows_library and choices[launch].favours_the_library
        if wants_library and (other := library_alternative(launch)):
            calls = [each for each in assembly.inline(other, node) if each.op in (cublas, blas)]
            descriptions |= dict.fromkeys(calls, choices[launch].description(True, library))
        else:
            descriptions[assembly.add(node)] = choices[launch].description(False, library)
    configs = {launch.node.attrs["body"]: choice.config for launch, choice in choices.items()}
    module = generate(assembly.program(module.program), configs)
    return dataclasses.replace(module, choices=descriptions)


def library_alternative(launch: Launch) -> Program | None:
    """Attention has none, since that would store its scores."""
    schedule = launch.kernel.schedules[0]
    if not isinstance(schedule.nest, GemmNest):
        return None
    return with_library_gemms(schedule.body, schedule.strides, launch.specialisation.model)
