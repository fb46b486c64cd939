"""Activations, each beside the op for its gradient. None overflows on large inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.approximations import (
    normal_pdf,
    quick_gelu_slope,
    quick_normal_cdf,
    quick_sigmoid,
)
from triweld.graph.ops.composite import Composite, composite, require_float
from triweld.support.errors import DTypeError, unknown

# The coefficients of the cubic in GELU's tanh form, doubled.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _refuse_bools(name: str, x: Value) -> None:
    if x.dtype == torch.bool:
        raise DTypeError(f"{name} takes integers or floats, not {x.type}", hint="cast it first")


@composite(promote=False)
def relu_grad(y: Value, dout: Value) -> Value:
    return p.select(y <= 0, 0.0, dout)


@composite(reference=torch.relu, gradient=lambda dy, y, x: relu_grad(y, dy), promote=False)
def relu(x: Value) -> Value:
    _refuse_bools("relu", x)
    return p.maximum(x, 0)


@composite(reference=F.relu6, promote=False)
def relu6(x: Value) -> Value:
    """`x` clamped to [0, 6]. The gradient is zero at both ends, as in torch."""
    _refuse_bools("relu6", x)
    return p.select(x >= 6, 6, p.select(x <= 0, 0, x))


@dataclass(frozen=True)
class _Gated:
    """GELU and SiLU, in terms of either exact or approximate functions."""

    sigmoid: Callable[[Value], Value]
    normal_cdf: Callable[[Value], Value]
    gelu_slope: Callable[[Value], Value]

    def gelu(self, x: Value, *, approximate: str = "none") -> Value:
        return x * self._gelu_gate(x, approximate)

    def gelu_grad(self, x: Value, dout: Value, *, approximate: str = "none") -> Value:
        gate = self._gelu_gate(x, approximate)
        if approximate == "none":
            return dout * self.gelu_slope(x)
        slope = gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * (x * x))
        return dout * (gate + x * slope)

    def silu(self, x: Value) -> Value:
        require_float("silu", x)
        return x * self.sigmoid(x)

    def silu_grad(self, x: Value, dout: Value) -> Value:
        gate = self.sigmoid(x)
        return dout * (gate + x * gate * (1 - gate))

    def _gelu_gate(self, x: Value, approximate: str) -> Value:
        require_float("gelu", x)
        if approximate == "none":
            return self.normal_cdf(x)
        if approximate == "tanh":
            # 0.5 * (1 + tanh(u)) is sigmoid(2u), which is cheaper and keeps the left tail.
            return self.sigmoid(x * (_LINEAR + _CUBIC * (x * x)))
        raise unknown("gelu approximation", approximate, ["none", "tanh"])


def _normal_cdf(x: Value) -> Value:
    return 0.5 * (1 + p.erf(x * math.sqrt(0.5)))


_EXACT = _Gated(p.sigmoid, _normal_cdf, lambda x: _normal_cdf(x) + x * normal_pdf(x))
_QUICK = _Gated(quick_sigmoid, quick_normal_cdf, quick_gelu_slope)


def _gated(name: str, **rules: Any) -> Composite:
    return Composite(name, getattr(_EXACT, name), True, getattr(_QUICK, name), **rules)


gelu_grad, silu_grad = _gated("gelu_grad"), _gated("silu_grad")
gelu = _gated("gelu", reference=F.gelu, gradient=lambda dy, y, x, **how: gelu_grad(x, dy, **how))
silu = _gated("silu", reference=F.silu, gradient=lambda dy, y, x: silu_grad(x, dy))


@composite()
def sigmoid_grad(y: Value, dout: Value) -> Value:
    return dout * (1 - y) * y


@composite()
def tanh_grad(y: Value, dout: Value) -> Value:
    return dout * (1 - y * y)


@composite(reference=F.leaky_relu)
def leaky_relu(x: Value, *, negative_slope: float = 0.01) -> Value:
    require_float("leaky_relu", x)
    return p.select(x > 0, x, x * negative_slope)


@composite(reference=F.softplus)
def softplus(x: Value, *, beta: float = 1.0, threshold: float = 20.0) -> Value:
    require_float("softplus", x)
    is_linear = x * beta > threshold
    # The unused branch is kept finite, or its gradient would be 0 * inf.
    return p.select(is_linear, x, p.log1p(p.exp(p.select(is_linear, 0.0, x * beta))) / beta)
