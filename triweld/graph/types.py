"""Tensor types, and the checks that turn what users type into dtypes, shapes and axes."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from triweld.graph import limits
from triweld.graph.symbolic.expressions import Expr, Size, product, symbol
from triweld.graph.symbolic.indexing import Axes, Shape
from triweld.support.errors import AS_PAIRS, DTypeError, ShapeError

DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
HALF_FLOATS = (torch.float16, torch.bfloat16)
QUARTER_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2)

_SPELLINGS = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {
    str(dtype).removeprefix("torch."): dtype for dtype in DTYPE_NAMES
}
_SPELLINGS |= {name: getattr(torch, name) for name in "short int long half float double".split()}
_NAME_IT = 'give a size that varies a name, as in ("batch", 8)'


class _TypeFields(NamedTuple):
    dtype: torch.dtype
    shape: Shape


class TensorType(_TypeFields):
    __slots__ = ()

    def __new__(cls, dtype: torch.dtype, shape: Shape) -> Self:
        limits.AXES.check(len(shape))
        return tuple.__new__(cls, (dtype, shape))

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"

    @property
    def numel(self) -> Size:
        return product(self.shape)


def Float(bits: int = 32) -> torch.dtype:
    return as_dtype(f"float{bits}")


def BFloat16() -> torch.dtype:
    return torch.bfloat16


def Int(bits: int = 32) -> torch.dtype:
    return as_dtype(f"int{bits}")


def UInt(bits: int = 8) -> torch.dtype:
    return as_dtype(f"uint{bits}")


def Bool() -> torch.dtype:
    return torch.bool


def as_dtype(spec: Any) -> torch.dtype:
    """A torch dtype from a torch, NumPy or Python type, or a name such as "float32" or "f32"."""
    is_type = isinstance(spec, type) and issubclass(spec, np.generic | int | float)
    name = np.dtype(spec).name if is_type else str(spec).removeprefix("torch.")
    if name not in _SPELLINGS:
        known = ", ".join(str(dtype).removeprefix("torch.") for dtype in DTYPE_NAMES)
        hint = AS_PAIRS if "complex" in name else None
        raise DTypeError(f"{spec!r} is not a supported dtype; use one of {known}", hint=hint)
    return _SPELLINGS[name]


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALF_FLOATS or dtype in QUARTER_FLOATS else dtype


def accumulated(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a GEMM of such operands sums in."""
    return widened(dtype) if dtype.is_floating_point else torch.int32


def is_integer(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def as_list(items: Any) -> list[Any]:
    """The items of a list, a tuple, a range or an array. Anything else is one item."""
    items = items.tolist() if isinstance(items, np.ndarray) else items
    is_several = isinstance(items, Sequence) and not isinstance(items, str | bytes)
    return list(items) if is_several else [items]


def as_size(size: Any) -> Size:
    if isinstance(size, str) and size:
        return symbol(size)
    if not isinstance(size, Expr) and not is_integer(size):
        hint = _NAME_IT if size is None else None
        raise ShapeError(f"a size is an integer or a name, not {size!r}", hint=hint)
    return size if isinstance(size, Expr) else int(size)


def as_sizes(sizes: Any) -> Shape:
    if isinstance(sizes, str) or not isinstance(sizes, Sequence | np.ndarray | numbers.Integral):
        raise ShapeError(f"expected a sequence of sizes, not {sizes!r}")
    return tuple(map(as_size, as_list(sizes)))


def as_shape(sizes: Any) -> Shape:
    shape = as_sizes(sizes)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ShapeError(f"the shape {list(shape)} has a negative size", hint=_NAME_IT)
    return shape


def as_axis(axis: Any, rank: int) -> int:
    if not is_integer(axis):
        raise ShapeError(f"an axis is an integer, not {axis!r}")
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a value with {rank} axes")
    return int(axis) % rank


def as_axes(axes: Any, rank: int) -> Axes:
    """Distinct axes in the order given. None is all of them."""
    if axes is None:
        return tuple(range(rank))
    given = as_list(axes)
    result = tuple(as_axis(axis, rank) for axis in given)
    if len(set(result)) != len(result):
        raise ShapeError(f"the axes {given} name an axis twice")
    return result
