"""Memory for what kernels write. Fresh pages cost more than most kernels do, so few are asked for.

A tensor that leaves the generated code comes from torch, and is not used again while it is held. An
intermediate that only kernels see comes from a pool, and goes back to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import operator
import sys
import weakref
from collections.abc import Sequence

import torch

from triweld.fusion.targets.cpu import CpuTarget
from triweld.support.compat.of_torch import empty_on_the_cpu, holders_of

HUGE_PAGE = 2 << 20
SMALLEST_POOLED = 64 << 10  # bytes; malloc keeps smaller blocks by itself
MOST_IDLE_BYTES = 256 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Oldest first. Taking a block out is one atomic call, so threads and finalizers need no lock.
_idle: dict[int, torch.Tensor] = {}
_NO_OTHER_HOLDERS = holders_of(empty_on_the_cpu((1,), (1,), torch.uint8))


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


def is_unshared(x: Temporary | torch.Tensor, lone: object) -> bool:
    """Whether the caller's variable is the only way to reach this memory.

    That holds for a library's result, and for a saved activation unless the graph is retained.
    How many references a call itself takes varies, so `lone` is an object with just one variable.
    """
    if isinstance(x, Temporary):
        return True
    if sys.getrefcount(x) != sys.getrefcount(lone) or weakref.getweakrefcount(x):
        return False
    if type(x) is not torch.Tensor or x.requires_grad or holders_of(x) != _NO_OTHER_HOLDERS:
        return False
    storage = x.untyped_storage()  # NumPy's memory, for one, is not resizable
    return storage.resizable() and not storage.is_shared() and storage.nbytes() == x.nbytes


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
