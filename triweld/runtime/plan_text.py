"""A plan as JSON, and back. It holds code, so read only what you would run."""

from __future__ import annotations

import base64
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from triweld.runtime import plan as records
from triweld.runtime.plan import Plan
from triweld.support.errors import TriweldError
from triweld.support.tensors import bytes_of


def dumps(plan: Plan) -> str:
    return json.dumps(_encoded(plan))


def loads(text: str) -> Plan:
    return _decoded(json.loads(text))


def _encoded(x: Any) -> Any:
    """A sequence is a list. Anything else but a scalar is an object, whose one key is its type."""
    if x is None or isinstance(x, str | int | float):
        return x
    if dataclasses.is_dataclass(x):
        return {type(x).__name__: [_encoded(getattr(x, f.name)) for f in dataclasses.fields(x)]}
    if isinstance(x, tuple | list):
        items = list(map(_encoded, x))
        return {type(x).__name__: items} if hasattr(x, "_fields") else items
    if isinstance(x, Mapping):
        return {"dict": _encoded(list(x.items()))}
    if isinstance(x, torch.dtype):
        return {"dtype": [str(x).removeprefix("torch.")]}
    if isinstance(x, torch.Tensor):
        data = base64.b64encode(bytes_of(x.cpu().contiguous()).data).decode()
        return {"tensor": _encoded([x.dtype, x.shape, data])}
    raise TriweldError("a plan cannot be written if it calls an op that is only Python code")


def _decoded(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(_decoded, x))
    if not isinstance(x, dict):
        return x
    ((kind, items),) = x.items()
    return (_MAKERS.get(kind) or getattr(records, kind))(*map(_decoded, items))


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: str) -> torch.Tensor:
    x = torch.empty(shape, dtype=dtype, device="cpu")
    bytes_of(x).data[:] = base64.b64decode(data)
    return x


_MAKERS: dict[str, Any] = {
    "dict": lambda *items: dict(items),
    "dtype": lambda name: getattr(torch, name),
    "tensor": _tensor,
}
