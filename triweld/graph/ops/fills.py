"""Ramps, random fills and dropout. Each random op owns a `stream` of the program's seed."""

from __future__ import annotations

import math
from typing import Any

import torch

from triweld.graph.nodes import Literal, Number, Value, as_number
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.composite import composite, require_float
from triweld.graph.ops.creation import iota, require_fit
from triweld.graph.ops.generator import largest_dropped, random
from triweld.graph.ops.views import narrow, reshaped
from triweld.graph.symbolic.expressions import Expr, ceil_divide, larger
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import is_integer, widened
from triweld.support.errors import DTypeError, ShapeError, TriweldError


@composite(promote=False)
def arange(*, start: Number, stop: Number, step: Number = 1, dtype: Any = None) -> Value:
    ends: list[Any] = [as_number(end) for end in (start, stop, step)]
    is_float = any(isinstance(end, float) for end in ends)
    is_finite = all(isinstance(end, int | float) and math.isfinite(end) for end in ends)
    if step == 0 or (is_float and not is_finite):
        raise ShapeError(f"arange cannot go from {start} to {stop} in steps of {step}")
    first, last, stride = ends
    if is_float:
        size = math.ceil((last - first) / stride)
    else:
        direction = -1 if isinstance(stride, int) and stride < 0 else 1
        size = ceil_divide((last - first) * direction, stride * direction)
    dtype = dtype or (torch.float32 if is_float else torch.int64)
    return ramp(iota(size=larger(size, 0)), Literal(first), Literal(stride), dtype)


def ramp(steps: Value, start: Value, step: Value, dtype: torch.dtype) -> Value:
    """`start + steps * step`, in 64 bits before it is rounded."""
    is_float = start.dtype.is_floating_point or step.dtype.is_floating_point
    wide = p.converted(steps, torch.float64 if is_float else torch.int64)
    return p.converted(wide * step + start, dtype)


def _float_dtype(dtype: torch.dtype) -> torch.dtype:
    if not dtype.is_floating_point:
        raise DTypeError(f"this random fill makes floats, not {dtype}")
    return widened(dtype)


def _real(number: Any) -> float:
    if isinstance(number := as_number(number), Expr):
        raise TriweldError(f"a distribution takes fixed numbers, not the size {number}")
    return number


def _random_pair(seed: Value, shape: Shape, stream: int, dtype: torch.dtype) -> list[Value]:
    both = p.converted(random(seed, shape=(2, *shape), stream=stream), dtype)
    return [reshaped(narrow(both, axis=0, start=k, length=1), shape) for k in (0, 1)]


@composite(promote=False)
def uniform_random(
    seed: Value,
    *,
    shape: Shape,
    stream: int,
    low: float = 0.0,
    high: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Value:
    """Uniform in [low, high)."""
    if not -math.inf < _real(low) <= _real(high) < math.inf:
        raise TriweldError(f"uniform_random cannot draw from [{low}, {high})")
    if _float_dtype(dtype) == torch.float64:
        coarse, fine = _random_pair(seed, shape, stream, dtype)
        unit = coarse + fine * 2.0**-24
    else:
        unit = random(seed, shape=shape, stream=stream)
    drawn = p.converted(unit * (high - low) + low, dtype)
    return p.select(p.equal(drawn, high), low, drawn)  # rounding can reach the open end


@composite(promote=False)
def gaussian_random(
    seed: Value,
    *,
    shape: Shape,
    stream: int,
    mean: float = 0.0,
    std: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Value:
    if _real(std) < 0:
        raise TriweldError(f"a standard deviation cannot be negative, as {std} is")
    radius, angle = _random_pair(seed, shape, stream, _float_dtype(dtype))
    normal = p.sqrt(-2 * p.log(1 - radius)) * p.cos(angle * (2 * math.pi))
    return p.converted(normal * std + mean, dtype)


@composite(promote=False)
def randint(
    seed: Value, *, shape: Shape, stream: int, low: int, high: int, dtype: torch.dtype = torch.int64
) -> Value:
    """Uniform over the integers in [low, high)."""
    if not (is_integer(low) and is_integer(high) and 0 < high - low <= 2**40):
        raise TriweldError(f"randint draws from 1 to 2**40 integers, not [{low}, {high})")
    for end in (low, high - 1):
        require_fit(end, dtype)
    coarse, fine = _random_pair(seed, shape, stream, torch.float64)
    drawn = p.converted((coarse + fine * 2.0**-24) * (high - low), torch.int64)
    return p.converted(drawn + low, dtype)


def _dropout_gradient(
    dy: Value, y: Value, x: Value, seed: Value, **attrs: Any
) -> list[Value | None]:
    """The same dropout of `dy`, so that inference mode turns both off."""
    return [dropout(dy, seed, **attrs), None]


@composite(gradient=_dropout_gradient)
def dropout(x: Value, seed: Value, *, probability: float, stream: int, bits: bool = False) -> Value:
    """Zero elements at random and rescale the rest. `bits` picks the quicker generator."""
    require_float("dropout", x)
    if not 0 <= _real(probability) <= 1:
        raise TriweldError(f"a dropout probability lies in [0, 1], not {probability}")
    if bits and probability > 0:
        kept = random(seed, shape=x.shape, stream=stream, bits=True) > largest_dropped(probability)
    else:  # programs that were saved without `bits` keep their numbers
        kept = random(seed, shape=x.shape, stream=stream) >= probability
    return x * p.converted(kept, x.dtype) * (1 / (1 - probability) if probability < 1 else 0.0)
