"""What an exported module needs besides its kernels. All below this line is copied into it."""

import contextlib
import threading
from pathlib import Path
from typing import Any

import torch
import triton


def _read_tensors(module_file: str, name: str, checksum: int) -> list[dict[str, torch.Tensor]]:
    file = Path(module_file).with_name(name)
    stored = torch.load(file, map_location="cpu", weights_only=True)
    if stored["checksum"] != checksum:
        raise ValueError(f"{file} was exported from another program than {module_file}")
    return [stored["parameters"], stored["constants"]]


def _tensor(name: str, x: Any, dtype: torch.dtype, rank: int) -> torch.Tensor:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        kind = x.layout if isinstance(x, torch.Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a dense tensor, not {kind}")
    if x.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {x.dtype}")
    if x.ndim != rank:
        raise ValueError(f"{name} must have {rank} axes, but its shape is {list(x.shape)}")
    has_no_data = x.numel() and not x.is_meta and not x.data_ptr()  # zeros from autograd
    return x.detach().clone() if has_no_data else x.detach().resolve_neg()


def _number(name: str, x: Any, dtype: torch.dtype) -> float:
    if not isinstance(x, int | float if dtype.is_floating_point else int):
        raise TypeError(f"{name} must be a number that fits {dtype}, not {x!r}")
    return torch.tensor(x, dtype=dtype, device="cpu").item()


def _size(name: str, size: int, allowed: range) -> int:
    if size not in allowed:
        raise ValueError(f"the size {name} is {size}, but this module was exported for {allowed}")
    return size


def _require(holds: bool, condition: str, sizes: dict[str, int]) -> None:
    if not holds:
        raise ValueError(f"{condition}, but the sizes are {sizes}")


def _device_of(inputs: list[torch.Tensor]) -> torch.device:
    """As in torch, a 0-d tensor on the CPU goes with any device."""
    devices = {x.device for x in inputs if x.ndim or not x.is_cpu}
    if len(devices) > 1:
        raise ValueError(f"the inputs are on different devices: {sorted(map(str, devices))}")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    device = devices.pop() if devices else torch.empty(0, device=default).device
    if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
        raise ValueError(f"this module runs on CUDA tensors, not on {device}")
    return device


def _current(device: torch.device) -> Any:
    """Triton launches on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _in_turn(function: Any) -> Any:
    """Calls that set parameters take turns, so that none loses another's update."""
    lock = threading.Lock()

    def locked(given: list[Any]) -> Any:
        with lock:
            return function(given)

    return locked


def _kept_on(device: torch.device, tensors: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    """The tensor is moved once, with those that are tied to it."""
    if (old := tensors[name]).device != device:
        new = old.to(device)
        tensors.update({key: new for key, x in tensors.items() if x is old})
    return tensors[name]


def _laid_out(name: str, x: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
    """`x`, or a copy if the kernels could not read it: they count on these strides and on an
    address that is a multiple of 16."""
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(x.shape)}")
    fits = all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides))
    if fits and x.data_ptr() % 16 == 0:
        return x
    copy = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once] = x[once]
    return copy


def _result(name: str, x: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    return _laid_out(name, _tensor(name, x, dtype, len(shape)), shape, strides)


def _alias(x: torch.Tensor, shape: Any, strides: Any, offset: int, of: Any) -> torch.Tensor:
    x = _laid_out("an alias's base", x, x.shape, of)
    return x.as_strided(shape, strides, int(x.storage_offset()) + offset)


def _flattened(results: Any) -> list[Any]:
    is_nested = isinstance(results, list | tuple)
    return [x for item in results for x in _flattened(item)] if is_nested else [results]
