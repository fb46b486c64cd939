"""Which tensors and arrays share memory, told from their addresses and strides alone."""

import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

MOST_CANDIDATES = 1 << 16  # whether two strided tensors meet is a search, so it needs an end


class _Elements(NamedTuple):
    """Where the elements of a tensor or an array lie, in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def overlapping_pairs(values: Sequence[Any], written: Collection[int]) -> Iterator[tuple[int, int]]:
    """The positions of each written value and another one that shares a byte with it.

    It takes one sweep over their ranges, since a flat buffer may hold hundreds of parameters.
    """
    ranges = sorted([(*reach, k) for k, reach in enumerate(map(_reach, values)) if reach])
    furthest, earlier = 0, list[tuple[int, int]]()
    for start, end, position in ranges:
        earlier = [x for x in earlier if x[0] > start] if start < furthest else []
        for _, other in earlier:
            pair = (other, position) if other in written else (position, other)
            if pair[0] in written and _meet(_elements(values[other]), _elements(values[position])):
                yield pair
        earlier.append((end, position))
        furthest = end if end > furthest else furthest


def overlaps_itself(x: Any) -> bool:
    """Whether two elements of a tensor or an array share a byte, as in a broadcast or a window."""
    if isinstance(x, torch.Tensor) and x.is_contiguous():
        return False
    _, shape, strides, itemsize = _elements(x)
    axes = sorted((abs(stride), size) for size, stride in zip(shape, strides) if size > 1)
    span, is_nested = itemsize, True
    for stride, size in axes:
        span, is_nested = span + (size - 1) * stride, is_nested and stride >= span
    if is_nested or 0 in shape:
        return False
    if axes[0][0] == 0:
        return True
    steps = [torch.arange(size, device="cpu") * stride for stride, size in axes]
    offsets = torch.cartesian_prod(*steps).reshape(-1, len(axes)).sum(1)
    return bool(offsets.sort().values.diff().min() < itemsize)


def _elements(x: Any) -> _Elements:
    if not isinstance(x, torch.Tensor):
        return _Elements(x.ctypes.data, x.shape, x.strides, x.itemsize)
    strides = tuple(stride * x.itemsize for stride in x.stride())
    return _Elements(x.data_ptr(), tuple(x.shape), strides, x.itemsize)


def _reach(x: Any) -> tuple[int, int] | None:
    """The range of addresses that holds its elements. A number has none."""
    if isinstance(x, torch.Tensor):
        if x.is_meta or not (address := x.data_ptr()):
            return None
        if x.is_contiguous():
            return (address, address + x.nbytes) if x.nbytes else None
    elif not hasattr(x, "ctypes"):
        return None
    address, shape, strides, itemsize = _elements(x)
    steps = [(size - 1) * stride for size, stride in zip(shape, strides)]
    below, above = sum(n for n in steps if n < 0), sum(n for n in steps if n > 0)
    return None if 0 in shape else (address + below, address + above + itemsize)


def _meet(a: _Elements, b: _Elements) -> bool:
    """Whether two whose ranges overlap share a byte. Where that cannot be told, they may."""
    try:
        import numpy as np  # noqa: PLC0415  (an exported module may have to do without)
    except ImportError:
        return True

    def as_array(x: _Elements) -> Any:
        """Its elements are never read, so they may be a GPU's."""
        layout = {"data": (x.address, True), "shape": x.shape, "strides": x.strides}
        interface = layout | {"typestr": f"|V{x.itemsize}"}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    try:
        return np.shares_memory(as_array(a), as_array(b), MOST_CANDIDATES)  # type: ignore[arg-type]
    except RuntimeError:  # the search was cut off
        return True
