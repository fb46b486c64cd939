"""The backward of a call whose arguments require gradients. It computes the forward again."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triweld.graph.autodiff import gradients
from triweld.graph.nodes import Input, Value
from triweld.graph.ops.custom_gradients import differentiated_operands
from triweld.graph.program import Program, inline
from triweld.support.calling.as_an_op import no_gradient
from triweld.support.errors import TriweldError

Function = Callable[..., Any]


def gradient_sources(program: Program) -> dict[Value, int]:
    """For each float, the inputs that its gradient reaches, with a bit for each position."""
    sources: dict[Value, int] = {
        x: 1 << k for k, x in enumerate(program.inputs) if x.dtype.is_floating_point
    }
    for node in program:
        reached = reached_from(differentiated_operands(node), sources)
        sources.update((y, reached) for y in node.results if y.dtype.is_floating_point)
    return sources


def reached_from(values: Sequence[Value], sources: Mapping[Value, int]) -> int:
    return functools.reduce(operator.or_, (sources.get(x, 0) for x in values), 0)


class Recomputation:
    """A `Backward`. `prepare` compiles or evaluates the program of each kind of backward call."""

    def __init__(
        self, program: Program, sources: Sequence[int], prepare: Callable[[Program], Function]
    ) -> None:
        self._program, self._sources, self._prepare = program, sources, prepare
        self._functions: dict[tuple[tuple[int, ...], ...], Function] = {}

    def __call__(
        self, given: Sequence[Any], upstream: Mapping[int, torch.Tensor], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """The gradient of each input, or None if it is not wanted or no used output reaches it."""
        leaves = tuple(
            k
            for k, is_wanted in enumerate(wanted)
            if is_wanted and any(self._sources[end] >> k & 1 for end in upstream)
        )
        if not leaves:
            return [None] * len(given)
        if (key := (tuple(upstream), leaves)) not in self._functions:
            self._functions[key] = self._prepare(self._differentiated(*key))
        found = dict(zip(leaves, self._functions[key](*given, *upstream.values()), strict=True))
        return [found[k].to(x.device) if k in found else None for k, x in enumerate(given)]

    def _differentiated(self, ends: Sequence[int], leaves: Sequence[int]) -> Program:
        program = self._program
        for x in (program.inputs[k] for k in leaves if program.inputs[k].weak):
            raise no_gradient(program.name, f"its input {x.name!r} is a number")
        inputs = [Input(f"in{k}", x.type, weak=x.weak) for k, x in enumerate(program.inputs)]
        outputs = inline(program, inputs)
        seeds = [Input(f"upstream{k}", outputs[k].type) for k in ends]
        try:
            found = gradients([outputs[k] for k in ends], [inputs[k] for k in leaves], seeds)
        except TriweldError as error:
            raise no_gradient(program.name, error.message) from None
        backward = Program(f"{program.name}_backward", [*inputs, *seeds], found)
        if any(node.op.effect for node in backward):
            raise no_gradient(program.name, "it draws random numbers, or has another effect")
        return backward
