"""Checks of the tensors and numbers that reach a kernel. `what` names one in a message.

An exported module holds a copy of this file, so it may need only `torch_calls` and the errors.
"""

from collections.abc import Mapping
from typing import Any

import torch

from triweld.support.errors import DTypeError, ShapeError, TriweldError
from triweld.support.torch_calls import with_strides


def checked_tensor(
    what: str, type_text: str, x: Any, dtype: torch.dtype, rank: int, needs: str = "a dense tensor"
) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        kind = x.layout if isinstance(x, torch.Tensor) else type(x).__name__
        raise DTypeError(f"{what} needs {needs}, not {kind}")
    if x.is_nested:
        raise DTypeError(f"{what} needs {needs}, not a nested tensor")
    if x.dtype != dtype:
        hint = f"convert it to {dtype}"
        raise DTypeError(f"{what} is {type_text}, but was given {x.dtype}", hint=hint)
    if x.ndim != rank:
        raise ShapeError(f"{what} is {type_text}, but was given the shape {list(x.shape)}")
    return x.detach().resolve_neg()


def checked_number(what: str, type_text: str, x: Any, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point and isinstance(x, int | float):
        return torch.tensor(float(x), dtype=torch.float64, device="cpu").to(dtype)
    limits = torch.iinfo(dtype) if dtype != torch.bool and isinstance(x, int) else None
    if not isinstance(x, int) or not (limits.min <= x <= limits.max if limits else x in (0, 1)):
        raise DTypeError(f"{what} is {type_text}, but was given {x!r}")
    return torch.tensor(x, dtype=dtype, device="cpu")


def common_device(
    tensors: Mapping[str, torch.Tensor], hint: str | None = None
) -> torch.device | None:
    """As in torch, a 0-d tensor on the CPU goes with any device."""
    devices = {x.device: name for name, x in tensors.items() if x.ndim or not x.is_cpu}
    if len(devices) > 1:
        listing = ", ".join(f"{name!r} on {device}" for device, name in devices.items())
        raise TriweldError(f"the inputs are on different devices: {listing}", hint=hint)
    return next(iter(devices), None)


def sent_to(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    """`x.to(device)`. A scalar goes to a GPU by a fill, which does not wait and can be recorded."""
    if x.ndim or not x.is_cpu or device.type != "cuda":
        return x.to(device)
    bits = x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
    return torch.full((), bits.item(), dtype=bits.dtype, device=device).view(x.dtype)


def as_planned(
    what: str, x: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any
) -> torch.Tensor:
    """`x`, or a copy if a kernel could not read it: that needs these strides, and alignment."""
    if (x.dtype, x.shape) != (dtype, shape):
        planned = f"{dtype} of shape {list(shape)}"
        raise ShapeError(f"{what} has to be {planned}, but is {x.dtype} of shape {list(x.shape)}")
    address = x.data_ptr()  # 0 for the zeros that autograd hands out without storage
    return with_strides(x.clone() if address % 16 or not address else x, strides)
