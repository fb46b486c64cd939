"""Real tensors: their devices, and making or copying them with their strides and ties kept."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triweld.support.errors import TriweldError, first_line


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a tensor's first element to its last."""
    return 0 if 0 in shape else sum(map(operator.mul, shape, strides)) - sum(strides) + 1


def distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements a tensor holds, if an axis that is broadcast counts once."""
    return math.prod(size for size, stride in zip(shape, strides) if stride or not size)


def bytes_of(x: torch.Tensor) -> memoryview:
    """A CPU tensor's storage from its first element to its last, for as long as the tensor lives.

    `Tensor.numpy` would leave the tensor unable to be resized.
    """
    size = span_of(x.shape, x.stride()) * x.itemsize
    window: Any = (ctypes.c_ubyte * size).from_address(x.data_ptr())
    window.owner = x
    return memoryview(window)


def copied(value: Any) -> Any:
    """A copy with the same strides, for a run that may write to its inputs."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty(0, dtype=value.dtype, device=value.device)
    copy.set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def as_device(spec: Any) -> torch.device:
    """`spec` as a device, or an error if this machine has no such one."""
    try:
        return torch.empty(0, device=spec).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise TriweldError(f"the device {spec!r} cannot be used: {first_line(error)}") from None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast narrows to on a device, if it is on."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = autocast_dtype(device) is not None
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def per_tensor(change: Callable[[Any], Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """`change` of each value. Names that are tied to one tensor stay tied."""

    def identity(x: Any) -> Any:
        has_memory = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.data_ptr()
        return (
            (x.device, x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_neg())
            if has_memory
            else id(x)
        )

    named = dict(named)  # a mapping may make its values anew each time
    changed = {key: change(x) for key, x in {identity(x): x for x in named.values()}.items()}
    return {name: changed[identity(x)] for name, x in named.items()}
