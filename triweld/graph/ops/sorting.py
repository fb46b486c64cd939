"""Sorting and top-k. They are planned library calls, and everything around them is fused."""

from __future__ import annotations

from typing import Any

import torch

from triweld.graph.nodes import Op, Value
from triweld.graph.ops.creation import filled_like
from triweld.graph.ops.shaping import scatter
from triweld.graph.symbolic.expressions import Size, at_most
from triweld.graph.symbolic.indexing import replaced
from triweld.graph.types import TensorType, as_size
from triweld.support import torch_calls
from triweld.support.errors import DTypeError, ShapeError


def _sort_types(x: Value, *, axis: int = -1, descending: bool = False) -> list[TensorType]:
    return [x.type, TensorType(torch.int64, x.shape)]


def _top_k_types(x: Value, *, k: Size, axis: int = -1, largest: bool = True) -> list[TensorType]:
    if at_most(k, -1) or at_most(x.shape[axis] + 1, k):
        raise ShapeError(f"top_k cannot take {k!r} from axis {axis} of {x.type}")
    if x.dtype == torch.bool:
        raise DTypeError(f"top_k takes integers or floats, not {x.type}", hint="cast it first")
    return [TensorType(dtype, replaced(x.shape, axis, k)) for dtype in (x.dtype, torch.int64)]


def _unsort(dy: list[Value], y: list[Value], x: Value, *, axis: int, **_: Any) -> Value:
    return scatter(filled_like(x, 0), y[1], dy[0], axis=axis)


sort = Op(
    "sort",
    infer=_sort_types,
    reference=torch_calls.sorted_along,
    gradient=_unsort,
    library=True,
)
top_k = Op(
    "top_k",
    infer=_top_k_types,
    normalize=lambda x, *, k, **_: {"k": as_size(k)},
    requires=lambda x, *, k, axis, largest: [x.shape[axis] - k],
    reference=torch_calls.top_along,
    gradient=_unsort,
    library=True,
)
