"""Primitives that make a tensor from no tensor, and the counter-based random generator."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from triweld.graph.errors import DTypeError, TriweldError
from triweld.graph.indexing import Shape
from triweld.graph.nodes import Number, Op, Value, as_number
from triweld.graph.sizes import Expr, Size
from triweld.graph.types import DTYPE_NAMES, TensorType, as_dtype, as_shape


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


def _random_type(seed: Value, *, shape: Shape, stream: int) -> TensorType:
    if seed.type != _SEED:
        raise DTypeError(f"a seed is {_SEED}, not {seed.type}")
    return TensorType(torch.float32, shape)


def _philox_uniform(seed: torch.Tensor, *, shape: tuple[int, ...], stream: int) -> torch.Tensor:
    """Philox 4x32-10 of (element, stream), as Triton computes it; 24 bits make a float."""
    low = 0xFFFFFFFF
    element: Any = np.arange(np.prod(shape, dtype=np.int64), dtype=np.uint64)
    a, b, c, d = element & low, element >> 32, element * 0 + stream, element * 0
    key0, key1 = int(seed) & 0xFFFFFFFF, int(seed) >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ key0, second & low, (first >> 32) ^ d ^ key1, first & low
        key0, key1 = (key0 + 0x9E3779B9) & 0xFFFFFFFF, (key1 + 0xBB67AE85) & 0xFFFFFFFF
    return torch.from_numpy((a >> 8).astype(np.float32) / 2**24).reshape(shape).to(seed.device)


def _iota_type(*, size: Size) -> TensorType:
    return TensorType(torch.int64, (size,))


def _own_copy(*, value: torch.Tensor) -> dict[str, torch.Tensor]:
    """`contiguous()` would share the caller's storage, and keep odd strides on axes of size 1."""
    if value.is_meta:
        raise TriweldError("a constant needs values, and a meta tensor has none")
    return {"value": value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)}


def _constant_type(*, value: torch.Tensor) -> TensorType:
    return TensorType(as_dtype(value.dtype), tuple(value.shape))


def filled_like(x: Value, value: Number) -> Value:
    return fill_constant(shape=x.shape, value=value, dtype=x.dtype)


_SEED = TensorType(torch.int64, ())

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
# Drawing the seed is the only effect; `random` is pure, so a kernel may recompute it.
seed = Op(
    "seed", infer=lambda: _SEED, reference=lambda: torch.randint(2**62, ()), effect=True,
    library=True,
)  # fmt: skip
random = Op("random", infer=_random_type, reference=_philox_uniform)
