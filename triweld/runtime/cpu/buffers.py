"""Memory for what kernels write. Fresh pages cost more than most kernels do, so few are asked for.

A tensor that leaves the generated code comes from torch, and is not used again while it is held. An
intermediate that only kernels see comes from a pool, and goes back to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import mmap
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from triweld.runtime.plan import LARGEST_RECYCLED, Buffer
from triweld.support.compat.of_eager import empty_on_the_cpu
from triweld.support.tensors import span_of

LINE, HUGE_PAGE = 64, 2 << 20
SMALLEST_POOLED = 64 << 10  # bytes; malloc keeps smaller blocks by itself
MOST_IDLE_BYTES = 256 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Oldest first. Taking a block out is one atomic call, so threads and finalizers need no lock.
_idle: dict[int, _Block] = {}
_size_of = operator.attrgetter("size")


class _Block(NamedTuple):
    """Its size and address are plain numbers, since asking torch is slow after each kernel."""

    size: int
    address: int
    memory: torch.Tensor


class Temporary:
    """All that a launch needs of a tensor. Dropping it returns its block to the pool."""

    __slots__ = ("_block", "data_ptr")

    def __init__(self, block: _Block) -> None:
        self._block, self.data_ptr = block, block.address.__index__

    def __del__(self) -> None:
        _idle[id(self._block)] = self._block
        if (excess := idle_bytes() - MOST_IDLE_BYTES) > 0:
            _free(excess)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if _idle and (wanted := math.prod(shape) * dtype.itemsize) >= SMALLEST_POOLED:
        _free(wanted, LARGEST_RECYCLED)  # or idle blocks would add to the peak
    tensor = empty_on_the_cpu(shape, strides, dtype)
    if (size := tensor.nbytes) >= 2 * HUGE_PAGE:
        start = tensor.data_ptr()
        first, end = -(-start // HUGE_PAGE) * HUGE_PAGE, (start + size) // HUGE_PAGE * HUGE_PAGE
        _madvise(first, end - first, mmap.MADV_HUGEPAGE)
    return tensor


def side_by_side(wanted: Sequence[Buffer]) -> list[torch.Tensor]:
    """Tensors in one block, so that small ones have huge pages too. Each has its own storage."""
    layouts: list[Any] = [(x.shape, x.strides) for x in wanted]
    sizes = [span_of(*layout) * x.dtype.itemsize for x, layout in zip(wanted, layouts)]
    starts = [0, *itertools.accumulate(math.ceil(size / LINE) * LINE for size in sizes)]
    block = empty((starts[-1],), (1,), torch.uint8).untyped_storage()
    return [
        empty((0,), (1,), x.dtype).set_(block[start : start + size], 0, *layout)
        for x, layout, start, size in zip(wanted, layouts, starts, sizes)
    ]


def temporary(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Temporary | torch.Tensor:
    if (size := span_of(shape, strides) * dtype.itemsize) < SMALLEST_POOLED:
        return empty_on_the_cpu(shape, strides, dtype)
    fitting = [x for x in list(_idle.values())[::-1] if size <= x.size <= 2 * size]
    for block in sorted(fitting, key=_size_of):  # the warmest of the smallest
        if _idle.pop(id(block), None) is not None:
            return Temporary(block)
    memory = empty((size,), (1,), torch.uint8)
    return Temporary(_Block(size, memory.data_ptr(), memory))


def idle_bytes() -> int:
    return sum(map(_size_of, list(_idle.values())))


def release() -> None:
    """Free the blocks that no running call is using."""
    _idle.clear()


def _free(size: int, largest: float = math.inf) -> None:
    for key in [key for key, block in _idle.copy().items() if block.size <= largest]:
        if size <= 0:
            return
        with contextlib.suppress(KeyError):
            size -= _idle.pop(key).size
