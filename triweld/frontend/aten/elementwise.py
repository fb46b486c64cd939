"""Lowerings of elementwise ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from triweld.frontend.aten.table import Decline, Types, aten, broadcastable, lowers, prims, wide
from triweld.graph.nodes import OPS, Value
from triweld.graph.ops import activations as act
from triweld.graph.ops import arithmetic as a
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.views import expanded
from triweld.graph.types import TensorType

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    copysign cos cosh erf erfc erfinv exp exp2 expm1 floor floor_divide fmod hypot lgamma log log10
    log1p log2 logical_and logical_not logical_or logical_xor maximum minimum pow reciprocal relu
    remainder rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc
"""
_RENAMED = {
    aten.neg: p.negative,
    aten._neg_view: p.negative,
    aten.mul: p.multiply,
    aten.eq: p.equal,
    aten.ne: p.not_equal,
    aten.lt: p.less_than,
    aten.le: p.less_equal,
    aten.gt: p.greater_than,
    aten.ge: p.greater_equal,
    aten.isnan: a.is_nan,
    aten.isinf: a.is_inf,
    aten.sgn: a.sign,
    aten.round.default: p.nearest,
    aten.clamp_min: p.maximum,
    aten.clamp_max: p.minimum,
    aten.bitwise_left_shift: a.left_shift,
    aten.bitwise_right_shift: a.right_shift,
    aten.__lshift__: a.left_shift,
    aten.__rshift__: a.right_shift,
}


def _directly(op: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(out: TensorType, *operands: Any) -> Value:
        values = [broadcastable(x, out.shape) for x in operands]
        if out.dtype == torch.float64 or (len(values) == 1 and out.dtype.is_floating_point):
            # Integers become floats of torch's default dtype, which need not be fp32.
            values = [x if x.weak else p.converted(x, out.dtype) for x in values]
        return op(*values)

    return lowering


for _target, _op in (
    {getattr(aten, name): OPS[name] for name in _SAME_NAME.split()} | _RENAMED
).items():
    lowers(_target)(_directly(_op))


@lowers(aten.add)
def add(out: TensorType, x: Any, y: Any, alpha: Any = 1, op: p.Pointwise = p.add) -> Value:
    x, y = broadcastable(x, out.shape), broadcastable(y, out.shape)
    if not isinstance(alpha, Value) and alpha == 1:
        return _directly(op)(out, x, y)
    return op(wide(x, out.dtype), wide(y, out.dtype) * wide(alpha, out.dtype))


@lowers(aten.sub)
def subtract(out: TensorType, x: Any, y: Any, alpha: Any = 1) -> Value:
    return add(out, x, y, alpha, p.subtract)


@lowers("prims.fma.default")
def multiply_add(out: TensorType, *operands: Any) -> Value:
    x, y, z = (wide(broadcastable(operand, out.shape), out.dtype) for operand in operands)
    return x * y + z


@lowers(aten.div, aten.true_divide)
def divide(out: TensorType, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode != "trunc":
        return _directly(p.divide if rounding_mode is None else a.floor_divide)(out, x, y)
    quotient = _directly(p.divide if out.dtype.is_floating_point else p.quotient)(out, x, y)
    return p.trunc(quotient)


@lowers(aten.where.self)
def where(out: TensorType, condition: Value, x: Value, y: Value) -> Value:
    condition = p.converted(condition, torch.bool)
    return p.select(*(broadcastable(operand, out.shape) for operand in (condition, x, y)))


@lowers(aten.clamp, aten.hardtanh)
def clamp(out: TensorType, x: Value, low: Any, high: Any) -> Value:
    x = p.converted(broadcastable(x, out.shape), out.dtype)
    for bound, limit in ((low, p.maximum), (high, p.minimum)):
        if bound is not None:
            x = limit(x, p.converted(broadcastable(bound, out.shape), out.dtype))
    return x


@lowers(aten.fmax, prims.fmax)
def fmax(out: TensorType, x: Value, y: Value, op: p.Pointwise = p.maximum) -> Value:
    x, y = broadcastable(x, out.shape), broadcastable(y, out.shape)
    return p.select(a.is_nan(x), y, p.select(a.is_nan(y), x, op(x, y)))


@lowers(aten.fmin, prims.fmin)
def fmin(out: TensorType, x: Value, y: Value) -> Value:
    return fmax(out, x, y, p.minimum)


@lowers(aten.signbit, prims.signbit)
def signbit(out: TensorType, x: Value) -> Value:
    return (p.copysign(1.0, x) if x.dtype.is_floating_point else x) < 0


@lowers(aten.angle.default)
def angle(out: TensorType, x: Value) -> Value:
    x = wide(x, out.dtype)
    return p.select(x < 0, math.pi, p.select(a.is_nan(x), x, 0.0))


@lowers(aten.frexp.Tensor)
def frexp(outs: Types, x: Value) -> list[Value]:
    if x.dtype == torch.float64:
        raise Decline
    bits = p.bitcast(p.converted(x, torch.float64))  # where none is subnormal
    exponent = p.select(a.is_finite(x) & p.not_equal(x, 0), ((bits >> 52) & 2047) - 1022, 0)
    return [p.bitcast(bits - (exponent << 52)), exponent]


@lowers(aten.ldexp.Tensor)
def ldexp(out: TensorType, x: Value, exponent: Value) -> Value:
    """An integer exponent scales a float exactly, even where its power of two would overflow."""
    x, exponent = broadcastable(x, out.shape), broadcastable(exponent, out.shape)
    if exponent.dtype == out.dtype:
        return x * p.exp2(exponent)
    if exponent.dtype.is_floating_point or x.dtype != out.dtype or x.dtype == torch.float64:
        raise Decline
    biased = a.clip(p.converted(exponent, torch.int64), -512, 512) + 1023
    return p.converted(p.converted(x, torch.float64) * p.bitcast(biased << 52), torch.float32)


@lowers(aten.nextafter.default)
def nextafter(out: TensorType, x: Value, goal: Value) -> Value:
    if out.dtype not in (torch.float32, torch.float64):
        raise Decline
    x, goal = (p.converted(broadcastable(y, out.shape), out.dtype) for y in (x, goal))
    bits = p.bitcast(p.select(p.equal(x, 0), p.copysign(x, goal), x))
    stepped = p.bitcast(p.select(p.equal(goal > x, bits >= 0), bits + 1, bits - 1))
    return p.select((x < goal) | (x > goal), stepped, p.select(a.is_nan(x), x, goal))


@lowers(aten.round.decimals)
def round_decimals(out: TensorType, x: Value, decimals: int) -> Value:
    x, scale = p.widen(x), 10.0 ** abs(decimals)
    return p.nearest(x * scale) / scale if decimals >= 0 else p.nearest(x / scale) * scale


@lowers(aten._to_copy, aten.clone, aten.lift_fresh_copy, prims.convert_element_type, prims.clone)
def copy_as_traced(out: TensorType, x: Value, dtype: Any = None) -> Value:
    return x


@lowers(aten.copy.default)
def copy(out: TensorType, target: Value, source: Any, non_blocking: bool) -> Value:
    return expanded(p.converted(broadcastable(source, out.shape), out.dtype), out.shape)


@lowers(aten.gelu)
def gelu(out: TensorType, x: Value, approximate: str = "none") -> Value:
    return act.gelu(x, approximate=approximate)


@lowers(aten.gelu_backward)
def gelu_backward(out: TensorType, dout: Value, x: Value, approximate: str = "none") -> Value:
    return act.gelu_grad(
        broadcastable(x, out.shape), broadcastable(dout, out.shape), approximate=approximate
    )


@lowers(aten.silu_backward)
def silu_backward(out: TensorType, dout: Value, x: Value) -> Value:
    return act.silu_grad(broadcastable(x, out.shape), broadcastable(dout, out.shape))
