"""The builder's scan with the user's own combining code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from triweld.frontend.builder.core import BuilderCore
from triweld.frontend.builder.variable import Variable
from triweld.graph.nodes import Input, Value
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.ops.views import expanded, flip
from triweld.graph.program import Program, collect, extract, producers
from triweld.graph.scans import closed_combiner, scanned
from triweld.graph.symbolic.indexing import broadcast_shapes, replaced
from triweld.graph.types import TensorType, as_axis
from triweld.support.errors import ShapeError, TriweldError


class ScanOps(BuilderCore):
    def associative_scan(
        self,
        combine: Callable[[Any, Any], Any],
        xs: Variable | Sequence[Variable],
        axis: int = -1,
        reverse: bool = False,
    ) -> Any:
        """`y[0] = x[0]` and `y[t] = combine(y[t - 1], x[t])`, along an axis or from its end.

        `xs` is a variable, or a tuple of them that broadcast together; so are the arguments and the
        result of `combine`. That has to be associative and elementwise. It is called once, on
        scalars, and may also read variables that do not vary along the axis.
        """
        values, is_single = self._tensors(xs), isinstance(xs, Variable)
        shape = broadcast_shapes(*(x.shape for x in values))
        axis = as_axis(axis, len(shape))
        combiner, captured = self._traced(combine, list(map(widen, values)), is_single)
        for x in captured:
            if broadcast_shapes(x.shape, across := replaced(shape, axis, 1)) != across:
                raise ShapeError(f"a scan along axis {axis} of {list(shape)} cannot read {x.type}")

        def in_order(x: Value) -> Value:
            return flip(x, axes=axis) if reverse else x

        given = [in_order(expanded(widen(x), shape)) for x in (*values, *captured)]
        results = zip(scanned(given, closed_combiner(combiner), axis), values)
        found = tuple(self._record(converted(in_order(y), x.dtype)) for y, x in results)
        return found[0] if is_single else found

    def _traced(
        self, combine: Callable[[Any, Any], Any], xs: list[Value], is_single: bool
    ) -> tuple[Program, list[Value]]:
        """`combine` as a program of two tuples and of the variables that it reads, and those."""
        sides = [[Input("x", TensorType(x.dtype, ())) for x in xs] for _ in range(2)]
        arguments = [tuple(Variable(self, x) for x in side) for side in sides]
        recorded, earlier = self._cells.current.nodes, len(self._cells.current.nodes)
        inner: set[Value] = {x for side in sides for x in side}
        try:
            made = combine(*(side[0] if is_single else side for side in arguments))
        finally:  # its ops are no part of the program
            for node in recorded[earlier:]:
                inner.update(node.results if not inner.isdisjoint(node.operands) else ())
            recorded[earlier:] = [x for x in recorded[earlier:] if inner.isdisjoint(x.results)]
        if len(results := self._tensors(made)) != len(xs):
            raise TriweldError(f"a scan of {len(xs)} tensors cannot combine into {len(results)}")
        nodes = [x for x in collect(producers(results), {}) if not inner.isdisjoint(x.results)]
        body, read = extract("combine", nodes, results)
        inputs = dict(zip(read, body.inputs))
        own = [inputs.pop(x, x) for side in sides for x in side]
        return body.replace(inputs=[*own, *inputs.values()]), list(inputs)
