"""Real tensors as runs of storage, for code that has to keep their strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a tensor's first element to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))


def copied(value: Any) -> Any:
    """A copy with the same strides, for a run that may write to its inputs."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty(0, dtype=value.dtype, device=value.device)
    copy.set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)
