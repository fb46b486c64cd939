"""Donation at run time: a result takes an operand's memory if nothing else can reach that."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from triweld.support.compat.of_eager import holders_of, is_for_this_process_alone
from triweld.support.tensors import span_of

_NO_OTHER_HOLDERS = holders_of(torch.empty(1, device="cpu"))


def is_unshared(x: torch.Tensor) -> bool:
    """Whether no other tensor reaches its memory, all of which it spans.

    That holds for a library's result, and for a saved activation unless the graph is retained.
    The caller has put a detached `x` in the place of its own, which lives on if anyone holds it.
    """
    if type(x) is not torch.Tensor or holders_of(x) != _NO_OTHER_HOLDERS:
        return False
    if hasattr(storage := x.untyped_storage(), "is_exposed"):
        return False
    is_whole = storage.nbytes() == span_of(x.shape, x.stride()) * x.itemsize
    return is_whole and is_for_this_process_alone(storage)


def expose(x: torch.Tensor) -> None:
    """Rule out a tensor that the user has had. Another stream may read it, with no reference."""
    x.untyped_storage().is_exposed = True  # type: ignore[attr-defined]


def over(donor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A tensor in the donor's memory that is no view."""
    if donor.shape == shape and donor.stride() == strides:
        return donor
    return donor.new_empty(0).set_(donor.untyped_storage(), 0, shape, strides)
