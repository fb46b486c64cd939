"""Which form of a kernel runs where it has several, and the record of how that was found."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from triweld.codegen_triton.host.module import Launch, Module
from triweld.fusion.rewrites.library_calls import blas, cublas, with_cublas
from triweld.fusion.schedule.config import Tiles
from triweld.fusion.targets.target import Cpu
from triweld.graph.nodes import Node
from triweld.graph.passes.assembly import Assembly
from triweld.graph.program import Program
from triweld.runtime import cache
from triweld.runtime.cuda.binary import identity
from triweld.support.formatting import in_seconds

Generator = Callable[[Program, Mapping[Program, Tiles]], Module]


@dataclass(frozen=True)
class Choice:
    """With no `seconds`, nothing was timed: `tiles` replace a first choice that did not fit."""

    tiles: Tiles
    seconds: float | None = None
    cublas_seconds: float | None = None
    timed: int = 0
    cut_at: float | None = None  # the budget, if that ended the search

    @property
    def is_cublas(self) -> bool:
        return (self.cublas_seconds or float("inf")) < (self.seconds or 0)

    def told(self, uses_cublas: bool, library: str) -> str:
        if self.seconds is None:
            return f"{self.tiles}: the cost model's best that fits the chip"
        own = f"{self.tiles}: {in_seconds(self.seconds)}, the fastest of {self.timed} measured"
        if self.cublas_seconds is None:
            return own
        other = f"{library} and a separate epilogue: {in_seconds(self.cublas_seconds)} measured"
        return f"{other}; against {own}" if uses_cublas else f"{own}; against {other}"


def open_launches(module: Module) -> dict[Launch, str]:
    """The launches that have several forms, each with the key of its record."""
    found = {}
    for launch in module.launches:
        (schedule, *others), setting = launch.kernel.schedules, launch.setting
        if len(schedule.candidates) > 1 and not others:
            sizes = [
                setting.largest(size) for size in (launch.kernel.programs, *launch.kernel.sizes)
            ]
            layouts = [(x.shape, launch.strides.get(x)) for x in launch.tensors]
            found[launch] = cache.key_of("choice", identity(launch), sizes, layouts, setting.target)
    return found


def recall(launches: Mapping[Launch, str]) -> dict[str, Choice]:
    entries = {key: cache.read(key) for key in set(launches.values())}
    return {
        key: Choice(**entry | {"tiles": Tiles(**entry["tiles"])})
        for key, entry in entries.items()
        if entry is not None
    }


def record(key: str, choice: Choice) -> Choice:
    cache.write(key, dataclasses.asdict(choice))
    return choice


def applied(
    module: Module, choices: Mapping[Launch, Choice], generate: Generator, allows_cublas: bool
) -> Module:
    """The module again, with the chosen forms."""
    if not choices:
        return module
    tiles = {launch.node.attrs["body"]: choice.tiles for launch, choice in choices.items()}
    by_node = {launch.node: (launch, choice) for launch, choice in choices.items()}
    library = "BLAS" if isinstance(module.launches[0].setting.target, Cpu) else "cuBLAS"
    told: dict[Node, str] = {}
    assembly = Assembly()
    for node in module.program:
        launch, choice = by_node.get(node, (None, None))
        other = launch and choice and allows_cublas and choice.is_cublas and cublas_form(launch)
        if other and choice:
            calls = [each for each in assembly.inline(other, node) if each.op in (cublas, blas)]
            told.update(dict.fromkeys(calls, choice.told(True, library)))
        else:
            told[assembly.add(node)] = choice.told(False, library) if choice else ""
    module = generate(assembly.program(module.program), tiles)
    return dataclasses.replace(module, choices=told)


def cublas_form(launch: Launch) -> Program | None:
    schedule = launch.kernel.schedules[0]
    if schedule.analysis.form is not None:
        return None  # it would store the scores
    return with_cublas(schedule.body, schedule.strides, launch.setting.costs)
