"""Lowerings of what a mixture of experts needs: grouped GEMMs, and counting each group's rows."""

from __future__ import annotations

from typing import Any

import torch

from triweld.frontend.aten.table import Decline, Types, aten, fitted, lowers
from triweld.graph.nodes import Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.grouped_matmul import general_grouped_matmul
from triweld.graph.ops.lookup import put_add
from triweld.graph.ops.matmul import matmul, transposed
from triweld.graph.ops.pointwise import converted, minimum, quotient, select
from triweld.graph.types import TensorType

# torch traces `_grouped_mm` only in 16 bits, so Hugging Face has these two for other dtypes.
_HUGGING_FACES = "transformers.grouped_mm_fallback{}.default"


@lowers(aten._grouped_mm.default, _HUGGING_FACES.format(""))
def grouped_mm(out: TensorType, x: Value, y: Value, ends: Value | None, *options: Any) -> Value:
    has_a_bias = bool(options) and options[0] is not None
    if has_a_bias or x.dtype != y.dtype or not x.dtype.is_floating_point or x.dtype.itemsize == 1:
        raise Decline
    if ends is None:
        return matmul(x, fitted(y, (x.shape[0], x.shape[-1], y.shape[-1])))
    if ends.shape == (0,):
        raise Decline
    x = fitted(x, (*ends.shape[: x.rank - 2], *x.shape[-2:]))
    y = fitted(y, (*ends.shape[: y.rank - 2], x.shape[-1], y.shape[-1]))
    return general_grouped_matmul(x, y, ends)


@lowers(_HUGGING_FACES.format("_backward"))
def grouped_mm_backward(outs: Types, x: Value, y: Value, ends: Value, dout: Value) -> list[Value]:
    x, y = transposed(x), transposed(y)
    return [grouped_mm(outs[0], dout, y, ends), grouped_mm(outs[1], x, dout, ends)]


@lowers(aten.histc.default)
def histc(out: TensorType, x: Value, bins: int, low: Any, high: Any) -> Value:
    """A histogram as a scatter-add. With no range given, it is left to torch."""
    is_fixed = all(isinstance(number, int | float) for number in (bins, low, high))
    if not (is_fixed and bins > 0 and 0 < high - low < float("inf")) or x.dtype.itemsize < 4:
        raise Decline
    if x.dtype.is_floating_point:
        start, stop = (fill_constant(shape=(), value=n, dtype=x.dtype) for n in (low, high))
        position = (x - start) * bins / (stop - start)
    else:
        position = quotient((converted(x, torch.int64) - int(low)) * bins, int(high) - int(low))
    is_inside = (x >= low) & (x <= high)
    position = minimum(converted(select(is_inside, position, 0), torch.int64), bins - 1)
    zeros = fill_constant(shape=(bins,), value=0, dtype=torch.int64)
    return put_add(zeros, is_inside, position)
