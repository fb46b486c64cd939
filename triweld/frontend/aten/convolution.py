"""Lowerings of convolutions. One that is declined, such as of integers, is still a library call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triweld.frontend.aten.table import Decline, Types, aten, fitted, lowers
from triweld.graph.nodes import Value
from triweld.graph.ops.convolution import MAKING, bias_gradient
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.shaping import pad
from triweld.graph.ops.views import narrow
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import TensorType


class _Call:
    """ATen's call as a plain convolution, whose input and output swap if it is transposed."""

    def __init__(self, x: Value, w: Value, y: Shape, *geometry: Any) -> None:
        *lists, is_transposed, extra, groups = geometry
        strides, paddings, dilations, extra = (
            _for_each_axis(n, x.rank - 2) for n in (*lists, extra)
        )
        if not all(isinstance(n, int) for n in (*strides, *dilations, *extra, groups)):
            raise Decline
        if not (x.dtype == w.dtype and x.dtype.is_floating_point):
            raise Decline
        # An output padding of a whole stride stands for outputs that are not given.
        self.absent = [n // s if is_transposed else 0 for n, s in zip(extra, strides)]
        self.x, self.y = ("output", "input") if is_transposed else ("input", "output")
        self.attrs = {
            "strides": strides,
            "paddings": paddings,
            "dilations": dilations,
            "groups": groups,
        }
        filters, given = w.shape[0] // groups * groups, {self.x: x.shape, self.y: y}
        self.shapes = {
            "input": (y[0], w.shape[1] * groups, *given["input"][2:]),
            "weight": (filters, *w.shape[1:]),
            "output": (y[0], filters, *given["output"][2:]),
        }
        channels = (self.shapes[role][1] for role in given)
        if any(0 in (n, shape[1]) for n, shape in zip(channels, given.values())):
            raise Decline  # torch gives these shapes of its own

    def make(self, role: str, known: dict[str, Value], bias: Value | None = None) -> Value:
        op, shape = MAKING[role], self.shapes[role]
        given = {name: fitted(known[name], self.shapes[name]) for name in op.roles[:2]}
        if any(self.absent) and role != "output":
            amounts = (amount for n in (0, 0, *self.absent) for amount in (0, n))
            given["output"] = pad(given["output"], paddings=tuple(amounts))
        operands = list(given.values())
        operands += [] if bias is None else [fitted(converted(bias, operands[0].dtype), shape[1:2])]
        if role != "output" or not any(self.absent):
            return op(*operands, shape=shape, **self.attrs)
        whole = (*shape[:2], *(n + more for n, more in zip(shape[2:], self.absent)))
        y = op(*operands, shape=whole, **self.attrs)
        for axis in range(2, y.rank):
            y = narrow(y, axis=axis, start=0, length=shape[axis])
        return y


def _for_each_axis(amounts: Sequence[Size], count: int) -> Shape:
    return tuple(amounts) * (count if len(amounts) == 1 else 1)


@lowers(aten.convolution.default)
def convolution(out: TensorType, x: Value, w: Value, bias: Value | None, *geometry: Any) -> Value:
    call = _Call(x, w, out.shape, *geometry)
    return call.make(call.y, {call.x: x, "weight": w}, bias)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    outs: Types, dy: Value, x: Value, w: Value, bias_shape: Any, *rest: Any
) -> list[Value]:
    call = _Call(x, w, dy.shape, *rest[:-1])
    known = {call.x: x, "weight": w, call.y: dy}
    return [call.make(call.x, known), call.make("weight", known), bias_gradient(dy)]
