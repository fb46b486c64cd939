"""Elementwise composites whose torch semantics differ from the hardware's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch

from triweld.graph.nodes import Literal, Value, promoted_dtype
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.composite import Composite, composite
from triweld.graph.ops.creation import filled_like
from triweld.support.errors import DTypeError


def common(*operands: Value) -> list[Value]:
    """The operands in their promoted dtype."""
    dtype = promoted_dtype(operands)
    return [p.converted(value, dtype) for value in operands]


def as_float(x: Value) -> Value:
    return x if x.dtype.is_floating_point else p.cast(x, dtype=torch.float32)


def _signs_differ(remainder: Value, divisor: Value) -> Value:
    return p.not_equal(remainder, 0) & p.not_equal(remainder < 0, divisor < 0)


@composite(reference=operator.floordiv, gradient=lambda dy, y, a, b: (None, None))
def floor_divide(a: Value, b: Value) -> Value:
    a, b = common(a, b)
    left_over = p.fmod(a, b)
    borrow = p.converted(_signs_differ(left_over, b), a.dtype)
    if not a.dtype.is_floating_point:
        return p.quotient(a, b) - borrow
    # floor(a / b) is one too high where the division rounds up to a whole number.
    whole = (a - left_over) / b - borrow
    whole = p.floor(whole) + p.converted(whole - p.floor(whole) > 0.5, a.dtype)
    return p.select(
        p.equal(b, 0), a / b, p.select(p.equal(whole, 0), p.copysign(0.0, a / b), whole)
    )


@composite(reference=torch.remainder, promote=False)
def remainder(a: Value, b: Value) -> Value:
    a, b = common(a, b)
    left_over = p.fmod(a, b)
    return p.select(_signs_differ(left_over, b), left_over + b, left_over)


_SMALL_POWERS: dict[object, Callable[[Value], Value]] = {
    0: lambda x: filled_like(x, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: p.sqrt,
    -0.5: p.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@composite("pow", reference=torch.pow)
def raised(x: Value, exponent: Value) -> Value:
    dtype = promoted_dtype([x, exponent])
    if isinstance(exponent, Literal) and isinstance(exponent.number, int | float):
        if exponent.number < 0 and not dtype.is_floating_point:
            raise DTypeError(f"integers have no negative powers, such as {exponent.number}")
        if exponent.number in _SMALL_POWERS:
            return _SMALL_POWERS[exponent.number](p.converted(x, dtype))
    return p.power(x, exponent)


def _shift_width(x: Value) -> int:
    if x.dtype.is_floating_point or x.dtype == torch.bool:
        raise DTypeError(f"only integers can be shifted, not {x.type}")
    return x.dtype.itemsize * 8


@composite(reference=torch.bitwise_left_shift, promote=False)
def left_shift(x: Value, count: Value) -> Value:
    x, count = common(x, count)
    fits = (count >= 0) & (count < _shift_width(x))
    return p.select(fits, p.shift_up(x, p.select(fits, count, 0)), 0)


@composite(reference=torch.bitwise_right_shift, promote=False)
def right_shift(x: Value, count: Value) -> Value:
    x, count = common(x, count)
    fits = (count >= 0) & (count < _shift_width(x))
    if x.dtype.is_signed:  # the longest shift leaves only the sign
        return p.shift_down(x, p.select(fits, count, _shift_width(x) - 1))
    return p.select(fits, p.shift_down(x, p.select(fits, count, 0)), 0)


@composite(reference=torch.clone, promote=False)
def identity(x: Value) -> Value:
    return p.converted(x, x.dtype)


@composite(reference=torch.reciprocal, promote=False)
def reciprocal(x: Value) -> Value:
    return 1 / x


@composite(reference=torch.square, promote=False)
def square(x: Value) -> Value:
    return raised(x, 2)


@composite(reference=torch.sign, promote=False)
def sign(x: Value) -> Value:
    if x.dtype == torch.bool:
        return x
    return p.converted(x > 0, x.dtype) - p.converted(x < 0, x.dtype)


@composite()
def scale(
    x: Value, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Value:
    if bias == 0:
        return x * scale
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@composite(promote=False)
def clip(x: Value, low: Value, high: Value | None = None) -> Value:
    """As `torch.clamp`: a NaN anywhere survives, and at a bound the gradient goes to `x`."""
    x = p.select((x < low) | is_nan(low), low, x)
    return x if high is None else p.select((x > high) | is_nan(high), high, x)


@composite(reference=torch.isnan, promote=False)
def is_nan(x: Value) -> Value:
    return p.not_equal(x, x)


@composite(reference=torch.isinf, promote=False)
def is_inf(x: Value) -> Value:
    return p.equal(abs(as_float(x)), math.inf)


@composite(reference=torch.isfinite, promote=False)
def is_finite(x: Value) -> Value:
    return abs(as_float(x)) < math.inf


@composite(promote=False)
def isclose(
    x: Value, y: Value, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    x, y = common(x, y)
    error = abs(as_float(x) - as_float(y))
    close = p.equal(x, y) | (is_finite(error) & (error <= atol + abs(rtol * y)))
    return close | (is_nan(x) & is_nan(y)) if equal_nan else close


def _logical(name: str, bitwise: p.Pointwise) -> Composite:
    def define(*operands: Value) -> Value:
        return bitwise(*(p.converted(value, torch.bool) for value in operands))

    return Composite(name, define, promote=False, commutative=bitwise.commutative)


logical_and = _logical("logical_and", p.bitwise_and)
logical_or = _logical("logical_or", p.bitwise_or)
logical_xor = _logical("logical_xor", p.bitwise_xor)
logical_not = _logical("logical_not", p.bitwise_not)
