"""Memory for what kernels write. Fresh pages cost more than most kernels do, so few are asked for.

A tensor that leaves the generated code comes from torch, and is never used again here. An
intermediate that only kernels see comes from a pool, and goes back to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import operator
from collections.abc import Sequence

import torch

from triweld.fusion.targets.cpu import CpuTarget
from triweld.support.compat.of_torch import empty_on_the_cpu

HUGE_PAGE = 2 << 20
SMALLEST_POOLED = 64 << 10  # bytes; malloc keeps smaller blocks by itself
MOST_IDLE_BYTES = 256 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Oldest first. Taking a block out is one atomic call, so threads and finalizers need no lock.
_idle: dict[int, torch.Tensor] = {}


class Temporary:
    """All that a launch needs of a tensor. Dropping it returns its block to the pool."""

    def __init__(self, block: torch.Tensor) -> None:
        self._block, self.data_ptr = block, block.data_ptr

    def __del__(self) -> None:
        _idle[id(self._block)] = self._block
        _free(idle_bytes() - MOST_IDLE_BYTES)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if _idle and (wanted := math.prod(shape) * dtype.itemsize) >= SMALLEST_POOLED:
        _free(
            wanted, CpuTarget.largest_recycled_bytes
        )  # so that idle blocks do not add to the peak
    tensor = empty_on_the_cpu(shape, strides, dtype)
    if (size := tensor.nbytes) >= 2 * HUGE_PAGE:
        start = tensor.data_ptr()
        first, end = -(-start // HUGE_PAGE) * HUGE_PAGE, (start + size) // HUGE_PAGE * HUGE_PAGE
        _madvise(first, end - first, mmap.MADV_HUGEPAGE)
    return tensor


def temporary(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Temporary | torch.Tensor:
    size = (sum(map(operator.mul, shape, strides)) - sum(strides) + 1) * dtype.itemsize
    if size < SMALLEST_POOLED or 0 in shape:
        return empty_on_the_cpu(shape, strides, dtype)
    newest_first = list(_idle.values())[::-1]
    fitting = [x for x in newest_first if size <= x.nbytes <= 2 * size]
    for block in sorted(fitting, key=torch.Tensor.numel):  # the warmest of the smallest
        if _idle.pop(id(block), None) is not None:
            return Temporary(block)
    return Temporary(empty((size,), (1,), torch.uint8))


def idle_bytes() -> int:
    return sum(block.nbytes for block in list(_idle.values()))


def release() -> None:
    """Free the blocks that no running call is using."""
    _idle.clear()


def _free(size: int, largest: float = math.inf) -> None:
    for key in [key for key, block in _idle.copy().items() if block.nbytes <= largest]:
        if size <= 0:
            return
        with contextlib.suppress(KeyError):
            size -= _idle.pop(key).nbytes
