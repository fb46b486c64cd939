"""The backward of a call whose arguments require gradients, to any order.

The first derivative recomputes what the forward has not saved. Under `create_graph` a derivative
also gives the values that its own backward would need a GEMM for. Those are results like any other,
so the gradient of each comes back to the program that made it, and no later order repeats them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triweld.graph.autodiff import gradients, gradients_or_none
from triweld.graph.nodes import Input, Value
from triweld.graph.ops.arithmetic import identity
from triweld.graph.ops.convolution import is_a_product
from triweld.graph.ops.custom_gradients import differentiated_operands
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program, collect, computed_from, inline, inputs_read_by, producers
from triweld.support.calling.as_an_op import Backward, Run, needing_gradients, no_gradient
from triweld.support.errors import TriweldError

Function = Callable[..., Any]


class _Derivative(NamedTuple):
    """It gives gradients, and then so many `saved` values if autograd records its `backward`."""

    function: Function
    backward: Backward | None = None
    saved: int = 0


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
    """A `Backward`. `prepare` compiles or evaluates the program of each kind of backward call.

    It is given the program's last `saved` outputs too. The inputs at `dense` get zeros in place of
    None, as the operand of a ReLU does in eager's second derivative.
    """

    def __init__(
        self,
        program: Program,
        prepare: Callable[[Program], Function],
        saved: int = 0,
        dense: Collection[int] | None = None,
    ) -> None:
        self._program, self._prepare, self._saved, self._dense = program, prepare, saved, dense
        sources = gradient_sources(program)
        self._sources = [sources.get(y, 0) for y in program.outputs]
        self._derivatives: dict[tuple[Any, ...], _Derivative] = {}

    def __call__(
        self, given: Sequence[Any], upstream: Mapping[int, torch.Tensor], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """The gradient of each input, or None if it is not wanted or no used output reaches it."""
        asked = [k for k, is_wanted in enumerate(wanted) if is_wanted]
        leaves = tuple(k for k in asked if any(self._sources[end] >> k & 1 for end in upstream))
        found = dict(zip(leaves, self._run(given, upstream, leaves) if leaves else ()))
        for k in (k for k in asked if k in (self._dense or ()) and k not in found):
            found[k] = torch.zeros_like(given[k])
        return [found[k].to(given[k].device) if k in found else None for k in range(len(wanted))]

    def _run(
        self, given: Sequence[Any], upstream: Mapping[int, torch.Tensor], leaves: tuple[int, ...]
    ) -> Sequence[torch.Tensor]:
        arguments = [*given, *upstream.values()]
        key = tuple(upstream), leaves, bool(needing_gradients(arguments))
        if key not in self._derivatives:
            self._derivatives[key] = self._derivative(*key)
        function, backward, saved = self._derivatives[key]
        with torch.no_grad():
            results = function(*arguments)
        if backward is None:
            return results
        return Run.apply(self._program.name, dict(enumerate(results)), backward, saved, *arguments)

    def _derivative(
        self, ends: Sequence[int], leaves: Sequence[int], is_recorded: bool
    ) -> _Derivative:
        program = self._differentiated(ends, leaves)
        if not is_recorded:
            return _Derivative(self._prepare(program))
        saved = worth_saving(program)
        program = program.replace(outputs=[*program.outputs, *saved])
        if self._dense is None:
            return self._first_derivative(program, len(saved))
        backward = Recomputation(program, self._prepare, len(saved), ())
        return _Derivative(self._prepare(program), backward, len(saved))

    def _first_derivative(self, program: Program, saved: int) -> _Derivative:
        """It also passes on what the forward has saved, as if it had computed that again.

        A recorded backward goes through that computation, which spares a program at each order. The
        last one stops short of it, and leaves the rest to the forward's, which mostly runs anyway.
        """
        held = slice(len(self._program.inputs), len(self._program.inputs) + self._saved)
        given: list[Value] = list(program.inputs)
        short = program.replace(outputs=[*program.outputs, *map(identity, given[held])])
        results = inline(self._program, given[: held.start])
        given[held] = results[len(results) - self._saved :]
        whole = Program(program.name, program.inputs, [*inline(program, given), *given[held]])
        read, saved = inputs_read_by(whole), saved + self._saved
        dense = {k for k, x in enumerate(program.inputs[: held.start]) if x in read}
        last, recorded = (Recomputation(x, self._prepare, saved, dense) for x in (short, whole))
        run = self._prepare(program)
        return _Derivative(
            lambda *arguments: [*run(*arguments), *arguments[held]],
            lambda *call: (recorded if torch.is_grad_enabled() else last)(*call),
            saved,
        )

    def _differentiated(self, ends: Sequence[int], leaves: Sequence[int]) -> Program:
        program = self._program
        inputs, outputs = program.inputs, program.outputs
        for x in (inputs[k] for k in leaves if inputs[k].weak):
            raise no_gradient(program.name, f"its input {x.name!r} is a number")
        seeds = [Input(f"upstream{k}", outputs[k].type) for k in ends]
        try:
            found = gradients([outputs[k] for k in ends], [inputs[k] for k in leaves], seeds)
        except TriweldError as error:
            raise no_gradient(program.name, error.message) from None
        known = enumerate([*inputs, *outputs[len(outputs) - self._saved :]])
        given: dict[Any, Input] = {x: Input(f"in{k}", x.type, weak=x.weak) for k, x in known}
        values = computed_from(collect(producers(found), {}), given)
        results = [values.get(dx, dx) for dx in found]
        backward = Program(f"{program.name}_backward", [*given.values(), *seeds], results)
        if any(node.op.effect for node in backward):
            raise no_gradient(program.name, "it draws random numbers, or has another effect")
        return backward


def worth_saving(program: Program) -> list[Value]:
    """The first values after each GEMM or convolution that the program's backward reads."""
    ends = [y for y in program.outputs if y.dtype.is_floating_point]
    leaves = [x for x in program.inputs if x.dtype.is_floating_point]
    try:
        found = gradients_or_none(ends, leaves, [Input("dy", y.type) for y in ends])
    except TriweldError:  # which is raised again if that gradient is ever wanted
        return []
    backward = collect(producers([dx for dx in found if dx is not None]), dict.fromkeys(program))
    read = {view_base(x) for node in backward for x in node.operands}
    saved, costly = list[Value](), set[Value]()
    for node in program:
        if is_a_product(node) or not costly.isdisjoint(node.operands):
            saved += [y for y in node.results if y in read]
            costly.update(y for y in node.results if y not in read)
    return saved
