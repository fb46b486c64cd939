"""Which of its configs a kernel runs with, and the cached record of how that was found."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.fusion.rewrites.library_calls import blas, cublas
from triweld.fusion.schedule.config import KernelConfig
from triweld.graph.nodes import Node
from triweld.graph.passes.assembly import Assembly
from triweld.graph.program import Program
from triweld.runtime.autotune.library import (
    Decision,
    by_estimate,
    is_a_convolution,
    library_alternative,
    library_of,
)
from triweld.runtime.cuda.binary import identity
from triweld.support import cache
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
    """The launches that have several configs, each with the key of its record.

    Deterministic plans have records of their own, so that none holds what a timer once chose.
    """
    found = {}
    for launch in module.launches:
        kernel, known = launch.kernel, launch.specialisation
        if len(kernel.schedules) == 1 and len(kernel.schedules[0].candidates) > 1:
            sizes = list(map(known.largest, (kernel.programs, *kernel.sizes)))
            layouts = [(x.shape, launch.strides.get(x)) for x in launch.tensors]
            kind = "untimed config" if known.flags.deterministic else "config"
            found[launch] = cache.key_of(kind, identity(launch), sizes, layouts, known.target)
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


def decide(launch: Launch, choice: Choice | None, gemm: str, is_tuning: bool) -> Decision | None:
    """Whether a GEMM kernel runs, by the user's option, then by measurement, then by estimate.

    A measurement takes a fused GEMM apart only under max-autotune.
    """
    if launch.node.attrs["spec"].kind != "matmul" or gemm == "triton" or is_a_convolution(launch):
        return None
    if gemm == "library":
        other = library_alternative(launch)
        reason = "it updates an input in place, which a library call cannot"
        return Decision(reason if other is None else 'gemm="library" asks for it', other)
    estimated = by_estimate(launch)
    if choice is None or choice.library_seconds is None:
        return estimated
    if not (choice.favours_the_library and (is_tuning or estimated.program is not None)):
        return None
    return Decision(choice.description(True, library_of(launch)), library_alternative(launch))


def applied(
    module: Module,
    choices: Mapping[Launch, Choice],
    decisions: Mapping[Launch, Decision],
    generate: Generator,
) -> Module:
    """The module again, with the chosen configs and library calls, and a description of each."""
    launches, assembly = {x.node: x for x in (*choices, *decisions)}, Assembly()
    descriptions: dict[Node, str] = {}
    for node in module.program:
        if (launch := launches.get(node)) is None:
            assembly.add(node)
            continue
        reason, other = decisions.get(launch, Decision(""))
        if other is not None:
            calls = [each for each in assembly.inline(other, node) if each.op in (cublas, blas)]
            descriptions |= dict.fromkeys(calls, reason)
            continue
        own = f"{launch.kernel.schedules[0].config}: by the cost model"
        own = choices[launch].description(False, library_of(launch)) if launch in choices else own
        descriptions[assembly.add(node)] = f"{own}; {reason}" if reason else own
    if choices or any(each.program is not None for each in decisions.values()):
        configs = {x.node.attrs["body"]: choice.config for x, choice in choices.items()}
        module = generate(assembly.program(module.program), configs)
    return dataclasses.replace(module, choices=descriptions)
