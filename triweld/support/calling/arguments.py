"""Checking what a caller passes to a program, and finding the sizes and the device in it."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triweld.support.calling.specs import InputSpec, SizeConditions, SizeSpec, names_in, value_of
from triweld.support.errors import AS_PAIRS, DTypeError, ShapeError, TriweldError, unknown

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Call(NamedTuple):
    arguments: list[Any]  # checked, and on the device
    sizes: dict[str, int]
    device: torch.device
    given: Sequence[Any]  # what the arguments were made from


def by_name(names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TriweldError(f"{len(args)} inputs were given, but the inputs are {names}")
    given = dict(zip(names, args))
    for name in kwargs:
        if name not in names:
            raise unknown("input", name, names)
        if name in given:
            raise TriweldError(f"the input {name!r} was given both by position and by name")
    return given | dict(kwargs)


def checked_call(
    inputs: Sequence[InputSpec],
    conditions: SizeConditions,
    given: Sequence[Any],
    default_device: torch.device | str | None,
) -> Call:
    """Check one value for each input. `default_device` serves if none of them names a device."""
    arguments = [as_argument(spec, x) for spec, x in zip(inputs, given, strict=True)]
    sizes = find_sizes(inputs, arguments)
    check_all_known(conditions, sizes)
    for size, need in conditions.never_negative:
        if value_of(size, sizes) < 0:
            raise ShapeError(f"{need}, but {_listed([size], sizes)}")
    device = find_device(inputs, arguments) or torch.empty(0, device=default_device).device
    arguments = [x if spec.is_number else sent_to(device, x) for spec, x in zip(inputs, arguments)]
    return Call(arguments, sizes, device, given)


def as_argument(spec: InputSpec, x: Any) -> Any:
    """A tensor of the input's dtype and rank, or a number if the input is one."""
    if isinstance(x, torch.Tensor):
        if x.layout != torch.strided or x.is_nested:
            raise _wrong_kind(spec, x.layout if x.layout != torch.strided else "a nested tensor")
    elif is_array(x):
        x = _from_array(spec, x)
    elif isinstance(x, int | float) and not spec.shape:
        x = _from_number(spec, x)
    else:
        raise _wrong_kind(spec, type(x).__name__)
    if x.dtype != spec.dtype:
        raise _wrong_dtype(spec, x.dtype)
    if x.ndim != len(spec.shape):
        raise _wrong_shape(spec, x, {})
    if spec.is_number:
        return x.item()
    # A plain tensor keeps its identity, by which the work on frozen weights is found.
    return (x if type(x) is torch.Tensor and not x.requires_grad else x.detach()).resolve_neg()


def is_array(x: Any) -> bool:
    """Whether it is NumPy's. NumPy is never imported for that, since an export may lack it."""
    np = sys.modules.get("numpy")
    return np is not None and isinstance(x, (np.ndarray, np.generic))


def find_sizes(inputs: Sequence[InputSpec], arguments: Sequence[Any]) -> dict[str, int]:
    """The value of each named size that is an axis. All other axes are checked against those."""
    tensors = [(spec, x) for spec, x in zip(inputs, arguments, strict=True) if not spec.is_number]
    sizes: dict[str, int] = {}
    for spec, x in tensors:
        for size, length in zip(spec.shape, x.shape):
            if isinstance(size, str):
                sizes.setdefault(size, length)
    for spec, x in tensors:
        for size, length in zip(spec.shape, x.shape):
            # An axis such as `2 * n` says nothing until `n` is known; `check_all_known` asks that.
            is_known = isinstance(size, int | str) or names_in(size) <= sizes.keys()
            if is_known and value_of(size, sizes) != length:
                raise _wrong_shape(spec, x, sizes)
    return sizes


def check_all_known(conditions: SizeConditions, known: Collection[Any]) -> None:
    for name in conditions.names:
        if name not in known:
            raise ShapeError(f"no input has the size {name!r} as an axis, so it has no value")


def find_device(inputs: Sequence[InputSpec], arguments: Sequence[Any]) -> torch.device | None:
    """The one device of the tensors. As in torch, a 0-d tensor on the CPU goes with any device."""
    devices = {
        x.device: spec.name
        for spec, x in zip(inputs, arguments, strict=True)
        if isinstance(x, torch.Tensor) and not spec.is_number and (x.ndim or not x.is_cpu)
    }
    if len(devices) > 1:
        listing = ", ".join(f"{name!r} on {device}" for device, name in devices.items())
        hint = "move them to one device; program.to(device) moves the parameters"
        raise TriweldError(f"the inputs are on different devices: {listing}", hint=hint)
    return next(iter(devices), None)


def sent_to(device: torch.device, x: torch.Tensor) -> torch.Tensor:
    """`x.to(device)`. A scalar goes to a GPU by a fill, which does not wait and can be recorded."""
    if x.ndim or not x.is_cpu or device.type != "cuda":
        return x.to(device)
    bits = x.view(INTEGER_OF_SIZE[x.itemsize])
    return torch.full((), bits.item(), dtype=bits.dtype, device=device).view(x.dtype)


def _from_array(spec: InputSpec, x: Any) -> torch.Tensor:
    np = sys.modules["numpy"]
    if np.ma.is_masked(x):
        raise DTypeError(f"{spec.label} cannot have masked elements", hint="fill them in")
    if x.dtype.name != str(spec.dtype).removeprefix("torch."):
        raise _wrong_dtype(spec, f"NumPy's {x.dtype}")
    # torch takes no negative strides, foreign byte order, or read-only or misaligned memory.
    return torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), ["C", "W", "A"]))


def _from_number(spec: InputSpec, x: float) -> torch.Tensor:
    dtype = spec.dtype
    if dtype.is_floating_point:
        return torch.tensor(float(x), dtype=torch.float64, device="cpu").to(dtype)
    limits = None if dtype == torch.bool else torch.iinfo(dtype)
    if not isinstance(x, int) or not (limits.min <= x <= limits.max if limits else x in (0, 1)):
        raise DTypeError(f"{spec.label} is {spec.type}, but was given {x!r}")
    return torch.tensor(x, dtype=dtype, device="cpu")


def _wrong_kind(spec: InputSpec, kind: object) -> DTypeError:
    return DTypeError(f"{spec.label} needs a dense tensor or an array, not {kind}")


def _wrong_dtype(spec: InputSpec, dtype: object) -> DTypeError:
    message = f"{spec.label} is {spec.type}, but was given {dtype}"
    hint = AS_PAIRS if "complex" in str(dtype) else f"convert it to {spec.dtype}"
    return DTypeError(message, hint=hint)


def _wrong_shape(spec: InputSpec, x: torch.Tensor, sizes: Mapping[str, int]) -> ShapeError:
    known = _listed(spec.shape, sizes)
    expected = f"{spec.label} is {spec.type}{f' where {known}' if known else ''}"
    return ShapeError(f"{expected}, but was given the shape {list(x.shape)}")


def _listed(of: Sequence[SizeSpec], sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} is {sizes[name]}" for name in sorted(names_in(*of) & sizes.keys()))
