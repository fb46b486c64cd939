"""Activations, each beside the op for its gradient. None overflows on large inputs."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.composite import composite, require_float
from triweld.support.errors import DTypeError, unknown

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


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
    """The gradient is zero at both ends, as in torch."""
    _refuse_bools("relu6", x)
    return p.select(x >= 6, 6, p.select(x <= 0, 0, x))


def _gelu_gate(x: Value, approximate: str) -> Value:
    require_float("gelu", x)
    if approximate == "none":
        return 0.5 * (1 + p.erf(x * math.sqrt(0.5)))
    if approximate == "tanh":
        # 0.5 * (1 + tanh(u)) is sigmoid(2u), which is cheaper and keeps the left tail.
        return p.sigmoid(2 * _TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
    raise unknown("gelu approximation", approximate, ["none", "tanh"])


@composite()
def gelu_grad(x: Value, dout: Value, *, approximate: str = "none") -> Value:
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        slope = p.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    else:
        slope = gate * (1 - gate) * (2 * _TANH_SCALE) * (1 + 3 * _TANH_CUBIC * x * x)
    return dout * (gate + x * slope)


@composite(reference=F.gelu, gradient=lambda dy, y, x, **attrs: gelu_grad(x, dy, **attrs))
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return x * _gelu_gate(x, approximate)


@composite()
def silu_grad(x: Value, dout: Value) -> Value:
    gate = p.sigmoid(x)
    return dout * gate * (1 + x * (1 - gate))


@composite(reference=F.silu, gradient=lambda dy, y, x: silu_grad(x, dy))
def silu(x: Value) -> Value:
    require_float("silu", x)
    return x * p.sigmoid(x)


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
