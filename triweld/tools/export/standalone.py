"""What only an exported module needs. It holds a copy of this file."""

import threading
from pathlib import Path
from typing import Any

import torch


class TriweldError(ValueError):
    """These stand in for Triweld's own errors, in the checks that are copied from it."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(f"{message}; {hint}" if hint else message)


class ShapeError(TriweldError):
    pass


class DTypeError(TriweldError, TypeError):
    pass


def _read_tensors(module_file: str, name: str, checksum: int) -> list[dict[str, torch.Tensor]]:
    file = Path(module_file).with_name(name)
    stored = torch.load(file, map_location="cpu", weights_only=True)
    if stored["checksum"] != checksum:
        raise ValueError(f"{file} was exported from another program than {module_file}")
    return [stored["parameters"], stored["constants"]]


def _size(name: str, size: int, allowed: range) -> int:
    if size not in allowed:
        raise ValueError(f"the size {name} is {size}, but this module was exported for {allowed}")
    return size


def _require(holds: bool, condition: str, sizes: dict[str, int]) -> None:
    if not holds:
        raise ValueError(f"{condition}, but the sizes are {sizes}")


def _in_turn(function: Any) -> Any:
    """Calls that set parameters take turns, so that none loses another's update."""
    lock = threading.Lock()

    def locked(given: list[Any]) -> Any:
        with lock:
            return function(given)

    return locked


def _outside_dynamo(function: Any) -> Any:
    """A graph break under torch.compile. Dynamo is slow to import, so only that asks for it."""

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments)
        return function(*arguments)

    return call


def _kept_on(device: torch.device, tensors: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    """The tensor is moved once, with those that are tied to it."""
    if (old := tensors[name]).device != device:
        new = old.to(device)
        tensors.update({key: new for key, x in tensors.items() if x is old})
    return tensors[name]


def _flattened(results: Any) -> list[Any]:
    is_nested = isinstance(results, list | tuple)
    return [x for item in results for x in _flattened(item)] if is_nested else [results]
