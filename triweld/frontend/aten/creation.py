"""Lowerings of ops that make a tensor from numbers."""

from __future__ import annotations

from typing import Any

import torch

from triweld.frontend.aten.table import aten, lowers, prims
from triweld.graph.nodes import Value, as_value
from triweld.graph.ops import fills
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.views import expanded
from triweld.graph.types import TensorType


def filled(out: TensorType, number: Any) -> Value:
    if isinstance(number, Value):
        return expanded(converted(number, out.dtype), out.shape)
    return fill_constant(shape=out.shape, value=number, dtype=out.dtype)


@lowers(aten.empty.memory_format, aten.empty_like, aten.empty_strided, aten.empty_permuted)
@lowers(aten.new_empty, aten.new_empty_strided, prims.empty_strided, prims.empty_permuted)
@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor)
def zeros(out: TensorType, *args: Any, **kwargs: Any) -> Value:
    return filled(out, 0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(out: TensorType, *args: Any, **kwargs: Any) -> Value:
    return filled(out, 1)


@lowers(aten.full.default, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(out: TensorType, *args: Any, **kwargs: Any) -> Value:
    return filled(out, args[-1])


@lowers(aten.arange)
def arange(out: TensorType, *ends: Any, dtype: Any = None) -> Value:
    start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
    return prims_iota(out, None, start=start, step=step)


@lowers(prims.iota)
def prims_iota(out: TensorType, length: Any, *, start: Any, step: Any, **kwargs: Any) -> Value:
    ends = [as_value(start), as_value(step)]
    if not out.dtype.is_floating_point:
        ends = [converted(end, torch.int64) if end.dtype.is_floating_point else end for end in ends]
    return fills.ramp(iota(size=out.shape[0]), ends[0], ends[1], out.dtype)
