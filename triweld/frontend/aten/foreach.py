"""The `_foreach_*` ops as loops over their tensors, which fusion then sees one by one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triweld.frontend.aten.table import aten
from triweld.graph.types import widened
from triweld.support.compat.of_torch import schema_of

_AS_IN_TORCH = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""


def _sum_of_powers(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return x.abs().to(widened(dtype.to_real())).pow(ord).sum().to(dtype.to_real())


_FOR_ONE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": _sum_of_powers,
    "zero": torch.zeros_like,
}


@functools.cache
def foreach_loops() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in _FOR_ONE.items():
        packet = getattr(aten, f"_foreach_{name}", None)  # torch 2.11 lacks `clone` and `mm`
        for op in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            if not schema_of(op).is_mutable:
                table[op] = functools.partial(_for_each, function)
    return table


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]
