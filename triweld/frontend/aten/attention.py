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

# The identity on `x`, which carries `same_as(left @ right, saved)` through torch's partitioner.
# That keeps in a backward only what its outputs depend on.
with_assumption = define(
    "with_assumption(Tensor x, Tensor left, Tensor right, Tensor saved) -> Tensor",
    lambda x, *facts: x.clone(),
    lambda x, *facts: torch.empty_like(x),
)


@lowers(aten._safe_softmax.default)
def safe_softmax(out: TensorType, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """A row of nothing but `-inf` gets zeros."""
    x = widen(with_an_axis(converted(x, out.dtype)))
    row_max = reduce_peak(x, axes=dim, keepdim=True)
    weights = exp(x - select(equal(row_max, -math.inf), 0.0, row_max))
    row_sum = reduce_sum(weights, axes=dim, keepdim=True)
    return reshaped(weights * select(equal(row_sum, 0), 0.0, 1 / row_sum), out.shape)
