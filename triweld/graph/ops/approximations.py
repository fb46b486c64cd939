"""Cheaper functions of fp32, for use inside one op whose result has 16 bits.

They keep such a result within one unit in its last place. Eager evaluates them exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from triweld.graph.nodes import Value
from triweld.graph.ops.pointwise import Domain, Pointwise, exp, sigmoid

_ROOT_OF_A_HALF, _PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def _approximation(
    name: str, exact: str, reference: Callable[..., Any], gradient: Any
) -> Pointwise:
    """An op that calls the kernel helper `name`, or in fp64 takes the template `exact`."""
    triton = {"float": f"{name}({{0}})", "f64": exact}
    return Pointwise(name, Domain.FLOATS, triton=triton, reference=reference, gradient=gradient)


def _normal_cdf(x: torch.Tensor) -> torch.Tensor:
    return torch.erfc(x * -_ROOT_OF_A_HALF) / 2


def normal_pdf(x: Value) -> Value:
    return exp(-0.5 * x * x) * _PEAK


_EXACT_CDF = f"libdevice.erfc({{0}} * {-_ROOT_OF_A_HALF}) / 2"
quick_sigmoid = _approximation(
    "quick_sigmoid", sigmoid.spelling(torch.float64), torch.sigmoid, sigmoid.gradient
)
quick_normal_cdf = _approximation(
    "quick_normal_cdf", _EXACT_CDF, _normal_cdf, lambda dy, y, x: dy * normal_pdf(x)
)
quick_gelu_slope = _approximation(
    "quick_gelu_slope",
    f"{_EXACT_CDF} + {{0}} * libdevice.exp({{0}} * {{0}} * -0.5) * {_PEAK}",
    lambda x: _normal_cdf(x) + x * torch.exp(-0.5 * x * x) * _PEAK,
    lambda dy, y, x: dy * normal_pdf(x) * (2 - x * x),
)
