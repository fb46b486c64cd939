"""The ops that attention adds to ATen's lowerings."""

from __future__ import annotations

import math

import torch

from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import aten, lowers
from triweld.graph.nodes import Value
from triweld.graph.ops.pointwise import converted, equal, exp, log, select, widen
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
# Over the last axis. It shares its work with a `_safe_softmax` of the same scores.
row_statistic = define(
    "row_statistic(Tensor scores, bool is_log_sum_exp) -> Tensor",
    lambda scores, is_log_sum_exp: scores.logsumexp(-1) if is_log_sum_exp else scores.amax(-1),
    lambda scores, is_log_sum_exp: scores.new_empty(scores.shape[:-1]),
)


def _exponentials(x: Value, axis: int) -> tuple[Value, Value, Value]:
    """The maximum, the weights and their sum. A row of nothing but `-inf` gets zeros."""
    row_max = reduce_peak(x, axes=axis, keepdim=True)
    weights = exp(x - select(equal(row_max, -math.inf), 0.0, row_max))
    return row_max, weights, reduce_sum(weights, axes=axis, keepdim=True)


@lowers(aten._safe_softmax.default)
def safe_softmax(out: TensorType, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    _, weights, row_sum = _exponentials(widen(with_an_axis(converted(x, out.dtype))), dim)
    return reshaped(weights * select(equal(row_sum, 0), 0.0, 1 / row_sum), out.shape)


@lowers(row_statistic)
def statistic(out: TensorType, scores: Value, is_log_sum_exp: bool) -> Value:
    row_max, _, row_sum = _exponentials(widen(scores), -1)
    return reshaped(row_max + log(row_sum) if is_log_sum_exp else row_max, out.shape)
