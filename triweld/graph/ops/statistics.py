"""Composites over reductions. Variance sums deviations, so a large mean costs no accuracy."""

from __future__ import annotations

from typing import Any

import torch

from triweld.graph.nodes import Literal, Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.arithmetic import as_float, is_nan
from triweld.graph.ops.composite import Composite, composite, require_float
from triweld.graph.ops.creation import iota, number_in
from triweld.graph.ops.reductions import (
    Reduce,
    reduce_max,
    reduce_min,
    reduce_peak,
    reduce_sum,
    reduced_shape,
)
from triweld.graph.ops.views import reshape, reshaped
from triweld.graph.symbolic.expressions import product
from triweld.graph.symbolic.indexing import Axes, picked


@composite(promote=False, reference=torch.Tensor.clone, gradient=lambda dy, y, x: None)
def stop_gradient(x: Value) -> Value:
    return x


def count(x: Value, axes: Axes) -> Literal:
    return Literal(product(picked(x.shape, axes)))


def average(x: Value, axes: Axes, keepdim: bool = True) -> Value:
    return reduce_sum(x, axes=axes, keepdim=keepdim) / count(x, axes)


@composite()
def reduce_mean(x: Value, *, axes: Any = None, keepdim: bool = False) -> Value:
    require_float("reduce_mean", x)
    return average(x, axes, keepdim)


# These end a variance and a standard deviation, given the sum of the squared deviations and the
# degrees of freedom. They are ops of their own so that a CPU can compute all of that in fp64.
variance_of = p.Pointwise(
    "variance_of",
    p.Domain.FLOATS,
    triton=p.divide.spellings,
    reference=torch.div,
    gradient=lambda dy, y, squares, freedom: (dy / freedom, None),
)
deviation_of = p.Pointwise(
    "deviation_of",
    p.Domain.FLOATS,
    triton={kind: p.sqrt.spellings[kind].format(x) for kind, x in p.divide.spellings.items()},
    reference=lambda squares, freedom: torch.sqrt(squares / freedom),
    gradient=lambda dy, y, squares, freedom: (dy / (2 * y * freedom), None),
)


def squares_and_freedom(
    x: Value, axes: Axes, keepdim: bool, correction: float
) -> tuple[Value, Value]:
    """The operands of `variance_of` and `deviation_of`."""
    centred = x - average(x, axes)
    freedom = p.maximum(p.cast(count(x, axes), dtype=x.dtype) - correction, 0)
    return reduce_sum(centred * centred, axes=axes, keepdim=keepdim), freedom


@composite()
def reduce_var(
    x: Value, *, axes: Any = None, keepdim: bool = False, correction: float = 1
) -> Value:
    require_float("reduce_var", x)
    return variance_of(*squares_and_freedom(x, axes, keepdim, correction))


@composite(promote=False)
def reduce_any(x: Value, *, axes: Any = None, keepdim: bool = False) -> Value:
    return reduce_sum(p.converted(x, torch.bool), axes=axes, keepdim=keepdim) > 0


@composite(promote=False)
def reduce_all(x: Value, *, axes: Any = None, keepdim: bool = False) -> Value:
    return ~reduce_any(~p.converted(x, torch.bool), axes=axes, keepdim=keepdim)


def _position_of(name: str, extremum: Reduce) -> Composite:
    def define(x: Value, *, axes: Any = None, keepdim: bool = False) -> Value:
        """The first position, counted flat over `axes`, of the extreme value or of a NaN."""
        sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        position = reshaped(iota(size=product(sizes)), sizes)
        is_hit = p.equal(x, extremum(x, axes=axes, keepdim=True)) | is_nan(x)
        return reduce_min(p.select(is_hit, position, count(x, axes)), axes=axes, keepdim=keepdim)

    return Composite(name, define, promote=False)


def searched_for(node: Node) -> tuple[Value, Value] | None:
    """The elements and their extreme value, if `node` is the last op of an argmax or an argmin."""
    choice = node.operands[0].made_by(p.select) if node.op is reduce_min else None
    either = choice and choice.operands[0].made_by(p.bitwise_or)
    if choice is None or either is None:
        return None
    hit, nan = either.operands[0].made_by(p.equal), either.operands[1].made_by(p.not_equal)
    if hit is None or nan is None or nan.operands != (hit.operands[0],) * 2:
        return None
    (x, extreme), axes, (_, position, absent) = hit.operands, node.attrs["axes"], choice.operands
    sizes = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    steps = view.operands[0] if (view := position.made_by(reshape)) else position
    is_counted = (
        steps.made_by(iota) and position.shape == sizes and number_in(absent) == product(sizes)
    )
    return (x, extreme) if is_counted and x.shape == node.operands[0].shape else None


argmax = _position_of("argmax", reduce_max)
argmin = _position_of("argmin", reduce_min)


def _shift(x: Value, axes: Axes) -> Value:
    """The maximum that is subtracted before `exp`. It cancels, so it has no gradient."""
    return stop_gradient(reduce_peak(x, axes=axes, keepdim=True))


@composite()
def logsumexp(x: Value, *, axes: Any = None, keepdim: bool = False) -> Value:
    x = as_float(x)
    # Beside an infinity, finite elements must get no weight, or their gradients overflow.
    largest = torch.finfo(x.dtype).max
    shift = p.minimum(p.maximum(_shift(x, axes), -largest), largest)
    total = p.log(reduce_sum(p.exp(x - shift), axes=axes, keepdim=True)) + shift
    return reshaped(total, reduced_shape(x.shape, axes, keepdim))


@composite()
def softmax_grad(y: Value, dout: Value, *, axis: int = -1) -> Value:
    return y * (dout - reduce_sum(dout * y, axes=axis, keepdim=True))


@composite(
    reference=lambda x, *, axis: torch.softmax(x, axis),
    gradient=lambda dy, y, x, *, axis: softmax_grad(y, dy, axis=axis),
)
def softmax(x: Value, *, axis: int = -1) -> Value:
    require_float("softmax", x)
    # The maximum and the sum stay apart, also where a backward saves them. In one log-sum-exp, a
    # masked row's maximum of `finfo.min` would swallow the sum.
    weights = p.exp(x - _shift(x, (axis,)))
    return weights * (1 / reduce_sum(weights, axes=axis, keepdim=True))


@composite()
def log_softmax_grad(y: Value, dout: Value, *, axis: int = -1) -> Value:
    return dout - p.exp(y) * reduce_sum(dout, axes=axis, keepdim=True)


@composite(
    reference=lambda x, *, axis: torch.log_softmax(x, axis),
    gradient=lambda dy, y, x, *, axis: log_softmax_grad(y, dy, axis=axis),
)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    require_float("log_softmax", x)
    shifted = x - _shift(x, (axis,))
    return shifted - p.log(reduce_sum(p.exp(shifted), axes=axis, keepdim=True))
