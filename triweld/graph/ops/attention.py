"""Attention written out in plain ops, which `fusion` then finds as it would in any program."""

from __future__ import annotations

import math
from typing import Any

import torch

from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.composite import composite
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.matmul import matmul, matmul_gradients
from triweld.graph.ops.reductions import positions, reduce_peak, reduce_sum
from triweld.graph.ops.shaping import repeat
from triweld.graph.ops.statistics import softmax_grad
from triweld.graph.symbolic.expressions import exact_quotient
from triweld.graph.symbolic.indexing import broadcast_shapes
from triweld.graph.types import widened
from triweld.support.errors import DTypeError, ShapeError


def exponentials(x: Value, axis: int) -> tuple[Value, Value, Value]:
    """A softmax's row maximum, unnormalised weights and row sum. A row of `-inf` gets zeros."""
    row_max = reduce_peak(x, axes=axis, keepdim=True)
    weights = p.exp(x - p.select(p.equal(row_max, -math.inf), 0.0, row_max))
    return row_max, weights, reduce_sum(weights, axes=axis, keepdim=True)


@composite(gradient=lambda dy, y, x, *, axis: softmax_grad(y, dy, axis=axis))
def safe_softmax(x: Value, *, axis: int = -1) -> Value:
    _, weights, row_sum = exponentials(x, axis)
    return weights * p.select(p.equal(row_sum, 0), 0.0, 1 / row_sum)


def attention_weights(
    query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None
) -> Value:
    scores = matmul(query, with_heads_of(query, key), transpose_y=True, dtype=widened(query.dtype))
    depth = query.shape[-1]
    if scale is None and not isinstance(depth, int):
        scores = scores * p.rsqrt(fill_constant(shape=(), value=depth, dtype=scores.dtype))
    else:
        scores = scores * (max(depth, 1) ** -0.5 if scale is None else scale)  # type: ignore[type-var,operator]
    if is_causal:
        is_past = positions(scores, scores.rank - 1) <= positions(scores, scores.rank - 2)
        scores = p.select(is_past, scores, -math.inf)
    if mask is not None:
        if broadcast_shapes(mask.shape, scores.shape) != scores.shape:
            raise ShapeError(f"the mask {mask.type} does not fit the scores, {scores.type}")
        if not (mask.dtype == torch.bool or mask.dtype.is_floating_point):
            raise DTypeError(f"a mask holds bools or floats, not {mask.type}")
        is_added = mask.dtype.is_floating_point
        scores = scores + mask if is_added else p.select(mask, scores, -math.inf)
    return safe_softmax(scores)


def _weighted_sum_gradient(dy: Value, y: Value, weights: Value, value: Value) -> list[Value]:
    plain: dict[str, Any] = {"transpose_x": False, "transpose_y": False, "alpha": 1.0}
    _, by_value = matmul_gradients(dy, p.converted(weights, value.dtype), value, **plain)
    return [matmul(dy, value, transpose_y=True, dtype=weights.dtype), by_value]


@composite(promote=False, gradient=_weighted_sum_gradient)
def weighted_sum(weights: Value, value: Value) -> Value:
    """`weights @ value`. The weights are rounded to the values' dtype, but not their gradient."""
    return matmul(p.converted(weights, value.dtype), value)


def with_heads_of(query: Value, x: Value) -> Value:
    """Keys or values with each head repeated for the query heads that share it."""
    repeats = exact_quotient(query.shape[-3], x.shape[-3]) if min(query.rank, x.rank) > 3 else 1
    return x if repeats in (None, 0, 1) else repeat(x, repeats=repeats, axis=x.rank - 3)
