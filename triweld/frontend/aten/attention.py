"""The ops that attention adds to ATen's lowerings."""

from __future__ import annotations

import torch

from triweld.frontend.aten.layers import mm
from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import aten, lowers
from triweld.graph.nodes import Value
from triweld.graph.ops import attention
from triweld.graph.ops.pointwise import converted, log, widen
from triweld.graph.ops.views import reshaped, with_an_axis
from triweld.graph.types import TensorType

# `bmm` with `out_dtype=torch.float32`, which torch has only for CUDA. `out` keeps autocast away.
bmm_in_fp32 = define(
    "bmm_in_fp32(Tensor x, Tensor y) -> Tensor",
    lambda x, y: torch.bmm(x.float(), y.float(), out=x.new_empty(0, dtype=torch.float32)),
    lambda x, y: x.new_empty(*x.shape[:2], y.size(2), dtype=torch.float32),
)
lowers(bmm_in_fp32)(mm)
# Over the last axis. It shares its work with a `_safe_softmax` of the same scores.
row_statistic = define(
    "row_statistic(Tensor scores, bool is_log_sum_exp) -> Tensor",
    lambda scores, is_log_sum_exp: scores.logsumexp(-1) if is_log_sum_exp else scores.amax(-1),
    lambda scores, is_log_sum_exp: scores.new_empty(scores.shape[:-1]),
)


@lowers(aten._safe_softmax.default)
def safe_softmax(out: TensorType, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    scores = widen(with_an_axis(converted(x, out.dtype)))
    return reshaped(attention.safe_softmax(scores, axis=dim), out.shape)


@lowers(row_statistic)
def statistic(out: TensorType, scores: Value, is_log_sum_exp: bool) -> Value:
    row_max, _, row_sum = attention.exponentials(widen(scores), -1)
    return reshaped(row_max + log(row_sum) if is_log_sum_exp else row_max, out.shape)
