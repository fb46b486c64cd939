"""What AOTAutograd spells out in simpler ops: torch's own tables, where there is no lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from triweld.frontend.aten.randomness import RandomDecompositions
from triweld.frontend.aten.table import LOWERINGS, aten
from triweld.frontend.torch_internals import core_aten_decompositions, get_decompositions, schema_of

_BEYOND_THE_CORE = """
    _adaptive_avg_pool2d _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _euclidean_dist _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d as_strided_copy
    batch_norm_backward bucketize conj_physical dist elu grid_sampler_2d leaky_relu narrow_copy
    native_batch_norm native_group_norm rrelu_with_noise_backward upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""
_KEPT_WHOLE = (aten._scaled_dot_product_flash_attention_for_cpu.default,)
_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp
    expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow
    reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""
_FOR_ONE: dict[str, Callable[..., torch.Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for one compilation."""
    return _from_torch() | _foreach_loops() | RandomDecompositions().table()


@functools.cache
def _from_torch() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(aten, name) for name in _BEYOND_THE_CORE.split()])
    return {
        op: decomposition
        for op, decomposition in (dict(core_aten_decompositions().items()) | further).items()
        if op not in LOWERINGS and op not in _KEPT_WHOLE
    }


@functools.cache
def _foreach_loops() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name in _FOREACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            takes_packed_scalars = name.startswith("addc") and op is packet.Tensor
            if not schema_of(op).is_mutable and not takes_packed_scalars:
                table[op] = functools.partial(_for_each, _FOR_ONE.get(name) or getattr(torch, name))
    return table


def _for_each(
    function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]
