"""Primitives that make a tensor from no tensor."""

from __future__ import annotations

from typing import Any

import torch

from triweld.graph.nodes import Literal, Number, Op, Value, as_number
from triweld.graph.symbolic.expressions import Expr, Size
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import DTYPE_NAMES, TensorType, as_dtype, as_shape
from triweld.support.errors import DTypeError, TriweldError


def number_tensor(number: Any, dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
    """A Python number, rounded or wrapped to `dtype`."""
    wide = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=wide, device=device).to(dtype)


def require_fit(number: Any, dtype: torch.dtype) -> None:
    """Refuse a number that an integer dtype would wrap."""
    if dtype.is_floating_point or dtype == torch.bool or isinstance(number, Expr):
        return
    if not torch.iinfo(dtype).min - 1 < number < torch.iinfo(dtype).max + 1:
        raise DTypeError(f"{number} does not fit in {DTYPE_NAMES[dtype]}")


def _round_fill(*, value: Any, dtype: Any, **_: Any) -> dict[str, Number]:
    value = as_number(value)
    is_static = isinstance(value, int | float)
    return {"value": number_tensor(value, as_dtype(dtype)).item() if is_static else value}


def _fill_type(*, shape: Shape, value: Number, dtype: torch.dtype = torch.float32) -> TensorType:
    return TensorType(dtype, shape)


def _iota_type(*, size: Size) -> TensorType:
    return TensorType(torch.int64, (size,))


def _own_copy(*, value: torch.Tensor) -> dict[str, torch.Tensor]:
    """A dense copy on the CPU. `contiguous()` would share storage and keep odd unit strides."""
    if value.is_meta:
        raise TriweldError("a constant needs values, and a meta tensor has none")
    return {"value": value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)}


def _constant_type(*, value: torch.Tensor) -> TensorType:
    return TensorType(as_dtype(value.dtype), tuple(value.shape))


def filled_like(x: Value, value: Number) -> Value:
    return fill_constant(shape=x.shape, value=value, dtype=x.dtype)


fill_constant = Op(
    "fill_constant",
    infer=_fill_type,
    reference=lambda *, shape, value, dtype: torch.full(shape, value, dtype=dtype),
    normalize=_round_fill,
)
iota = Op(
    "iota",
    infer=_iota_type,
    reference=lambda *, size: torch.arange(size),
    normalize=lambda *, size: {"size": as_shape([size])[0]},
)
constant = Op(
    "constant",
    infer=_constant_type,
    reference=lambda *, value: value.to(torch.get_default_device(), copy=True),
    normalize=_own_copy,
    library=True,
)


def number_in(value: Value) -> float | None:
    """The one fixed number that all elements hold, if there is one."""
    fill = value.made_by(fill_constant)
    number = fill.attrs["value"] if fill else value.number if isinstance(value, Literal) else None
    return None if isinstance(number, Expr) else number
