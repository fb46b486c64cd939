"""Inputs that were apart when traced may overlap on a later call, and no guard notices.

Kernels update an input in place, so they must not meet its elements under another name.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from triweld.support.errors import TriweldError
from triweld.support.tensors import span_of

MOST_CANDIDATES = 1 << 16  # whether two strided tensors meet is a search, so it needs an end


def lie_apart(tensors: Iterable[torch.Tensor], spans: Sequence[int]) -> bool:
    """A quick test for the usual case. `spans` are the bytes that each tensor reaches over."""
    end = 0
    for start, span in sorted(zip(map(torch.Tensor.data_ptr, tensors), spans)):
        if start < end:
            return False
        end = start + span
    return True


def detach_overlaps(arguments: list[Any], written: Collection[int]) -> None:
    """Replace each argument that is read where another is written by a copy."""
    by_storage: dict[int, list[int]] = defaultdict(list)
    for position, x in enumerate(arguments):
        if isinstance(x, torch.Tensor) and x.numel():
            by_storage[x.untyped_storage().data_ptr()].append(position)
    copied: set[int] = set()
    for positions in by_storage.values():
        for pair in _pairs_within_reach(arguments, positions) if positions[1:] else ():
            read = [position for position in pair if position not in written]
            if len(read) == 2 or not _overlap(*(arguments[position] for position in pair)):
                continue
            if not read:
                raise TriweldError(
                    "two inputs that are updated in place overlap, and did not when compiled",
                    hint="call torch.compiler.reset(), then make the first call with these inputs",
                )
            copied.update(read)
    for position in copied:
        arguments[position] = arguments[position].clone()


def _pairs_within_reach(
    arguments: Sequence[torch.Tensor], positions: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """One sweep over their byte ranges, since a flat buffer may hold hundreds of parameters."""
    ends: dict[int, int] = {}
    for start, position in sorted((arguments[k].data_ptr(), k) for k in positions):
        x = arguments[position]
        ends = {other: end for other, end in ends.items() if end > start}
        yield from ((other, position) for other in ends)
        ends[position] = start + span_of(x.shape, x.stride()) * x.itemsize


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        return np.shares_memory(_addresses(a), _addresses(b), MOST_CANDIDATES)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(x: torch.Tensor) -> np.ndarray:
    """An array at the tensor's addresses, which may be a GPU's. Its elements are never read."""
    layout = {
        "data": (x.data_ptr(), True),
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
        "typestr": f"|V{x.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=layout))
