"""Primitives that combine elements along axes. Floats accumulate in at least fp32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from triweld.graph.nodes import Op, Value
from triweld.graph.ops.creation import iota
from triweld.graph.ops.pointwise import (
    Pointwise,
    add,
    converted,
    equal,
    maximum,
    minimum,
    multiply,
    widen,
)
from triweld.graph.ops.views import along, expanded, flip, reshaped
from triweld.graph.symbolic.indexing import Axes, Shape, other_axes, picked
from triweld.graph.types import TensorType
from triweld.support.errors import ShapeError


class ReduceOrScan(Op):
    """What reductions and scans share: they apply `combine` over and over.

    A scan may have none, and instead name its combining code in an attribute.
    """

    def __init__(self, name: str, combine: Pointwise | None, **rules: Any) -> None:
        super().__init__(name, **rules)
        self.combine = combine

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        is_count = self.combine in (add, multiply) and not dtype.is_floating_point
        return torch.int64 if is_count else dtype

    def identity(self, dtype: torch.dtype) -> int | float:
        if self.combine in (add, multiply):
            return int(self.combine is multiply)
        if dtype.is_floating_point:
            return -math.inf if self.combine is maximum else math.inf
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        return low if self.combine is maximum else high


class Reduce(ReduceOrScan):
    """A reduction over axes. With `needs_elements`, an empty axis is an error."""

    combine: Pointwise

    def __init__(
        self,
        name: str,
        combine: Pointwise,
        last_axis: Callable[..., Any],
        gradient: Any,
        needs_elements: bool = False,
    ) -> None:
        def reference(x: torch.Tensor, *, axes: Axes, keepdim: bool) -> torch.Tensor:
            kept = other_axes(x.ndim, axes)
            rows = x.permute(*kept, *axes) if axes else x
            rows = rows.reshape(*rows.shape[: len(kept)], math.prod(rows.shape[len(kept) :]))
            shape: Any = reduced_shape(x.shape, axes, keepdim)
            return last_axis(rows, -1).reshape(shape)

        def kept_gradient(dy: Value, y: Value, x: Value, *, axes: Axes, keepdim: bool) -> Value:
            kept = reduced_shape(x.shape, axes, True)
            return gradient(reshaped(dy, kept), reshaped(y, kept), x, axes)

        super().__init__(
            name, combine, infer=self._infer, reference=reference, gradient=kept_gradient
        )
        self.needs_elements = needs_elements
        if needs_elements:
            self.requires = lambda x, *, axes, keepdim: [x.shape[axis] - 1 for axis in axes]

    def _infer(self, x: Value, *, axes: Axes | None = None, keepdim: bool = False) -> TensorType:
        assert axes is not None
        if self.needs_elements and 0 in picked(x.shape, axes):
            raise ShapeError(f"{self.name} of no elements: axes {list(axes)} of {x.type}")
        return TensorType(self.result_dtype(x.dtype), reduced_shape(x.shape, axes, keepdim))


class Scan(ReduceOrScan):
    """An inclusive prefix scan along an axis."""


class Cumulative(Scan):
    combine: Pointwise

    def __init__(self, name: str, combine: Pointwise, gradient: Any) -> None:
        super().__init__(
            name,
            combine,
            infer=lambda x, *, axis: TensorType(self.result_dtype(x.dtype), x.shape),
            reference=lambda x, *, axis: getattr(torch, name)(x, axis),
            gradient=gradient,
        )


def reduced_shape(shape: Shape, axes: Axes, keepdim: bool) -> Shape:
    if keepdim:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return picked(shape, other_axes(len(shape), axes))


def positions(x: Value, axis: int) -> Value:
    """Each element's index along `axis`, ready to broadcast against `x`."""
    return along(iota(size=x.shape[axis]), axis, x.rank)


def _max_or_lowest(rows: torch.Tensor, axis: int) -> torch.Tensor:
    if rows.shape[axis]:
        return rows.amax(axis)
    return rows.new_full(rows.shape[:axis], reduce_peak.identity(rows.dtype))


def _extremum_gradient(dy: Value, y: Value, x: Value, axes: Axes) -> Value:
    hits = converted(equal(x, y), widen(dy).dtype)
    return widen(dy) / reduce_sum(hits, axes=axes, keepdim=True) * hits


def sum_from_the_end(x: Value, axis: int) -> Value:
    return flip(cumsum(flip(x, axes=axis), axis=axis), axes=axis)


reduce_sum = Reduce("reduce_sum", add, torch.sum, lambda dy, y, x, axes: expanded(dy, x.shape))
reduce_max = Reduce("reduce_max", maximum, torch.amax, _extremum_gradient, needs_elements=True)
reduce_min = Reduce("reduce_min", minimum, torch.amin, _extremum_gradient, needs_elements=True)
# The maximum, or the lowest value of no elements: a softmax over an empty axis is no error.
reduce_peak = Reduce("reduce_peak", maximum, _max_or_lowest, _extremum_gradient)
cumsum = Cumulative("cumsum", add, lambda dy, y, x, *, axis: sum_from_the_end(dy, axis))
# These two get their gradients from `graph.products`, which needs scans over tuples for them.
reduce_prod = Reduce("reduce_prod", multiply, torch.prod, None)
cumprod = Cumulative("cumprod", multiply, None)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast by summing."""
    padded = (1,) * (x.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != x.shape[axis]]
    return reshaped(reduce_sum(x, axes=axes) if axes else x, shape)
