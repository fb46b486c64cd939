"""The two ops that attention adds to ATen's lowerings."""

from __future__ import annotations

import math

import torch

from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import aten, lowers
from triweld.graph.nodes import Value
from triweld.graph.ops.pointwise import converted, equal, exp, select, widen
from triweld.graph.ops.reductions import reduce_peak, reduce_sum
from triweld.graph.ops.views import reshaped, with_an_axis
from triweld.graph.types import TensorType

# Gives `x`. It is there to say that the forward has saved `left @ right` as `product`.
knowing = define(
    "knowing(Tensor x, Tensor left, Tensor right, Tensor product) -> Tensor",
    lambda x, *facts: x.clone(),
    lambda x, *facts: torch.empty_like(x),
)


@lowers(aten._safe_softmax.default)
def safe_softmax(out: TensorType, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """A row of nothing but `-inf` gets zeros."""
    x = widen(with_an_axis(converted(x, out.dtype)))
    peak = reduce_peak(x, axes=dim, keepdim=True)
    weights = exp(x - select(equal(peak, -math.inf), 0.0, peak))
    total = reduce_sum(weights, axes=dim, keepdim=True)
    return reshaped(weights * select(equal(total, 0), 0.0, 1 / total), out.shape)
