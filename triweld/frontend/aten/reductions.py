"""Lowerings of reductions and scans."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import Decline, Types, aten, axes_of, broadcastable, lowers, prims
from triweld.frontend.aten.views import reshape
from triweld.graph.nodes import Op, Value
from triweld.graph.ops import reductions as r
from triweld.graph.ops import statistics as s
from triweld.graph.ops.arithmetic import is_inf, is_nan
from triweld.graph.ops.creation import filled_like
from triweld.graph.ops.norms import moments
from triweld.graph.ops.pointwise import converted, exp, log1p, select, widen
from triweld.graph.ops.views import expanded, reshaped, with_an_axis
from triweld.graph.scans import Values, combiner_text, scanned
from triweld.graph.symbolic.expressions import at_most
from triweld.graph.types import TensorType

LONG_ROW = 256  # along one, torch's `cummax` is three times as quick


def _over_dims(op: Op, in_result_dtype: bool = False) -> Callable[..., Value]:
    def lowering(
        out: TensorType, x: Value, dims: Any = None, keepdim: bool = False, **_: Any
    ) -> Value:
        return reshape(
            out, op(converted(x, out.dtype) if in_result_dtype else x, axes=axes_of(x, dims))
        )

    return lowering


lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum)(_over_dims(r.reduce_sum, True))
lowers(aten.prod.default, aten.prod.dim_int, prims.prod)(_over_dims(r.reduce_prod, True))
lowers(aten.mean.default, aten.mean.dim)(_over_dims(s.reduce_mean, True))
lowers(aten.amax, aten.max.default, prims.amax)(_over_dims(r.reduce_max))
lowers(aten.amin, aten.min.default, prims.amin)(_over_dims(r.reduce_min))
lowers(aten.argmax)(_over_dims(s.argmax))
lowers(aten.argmin)(_over_dims(s.argmin))
lowers(aten.logsumexp.default)(_over_dims(s.logsumexp, True))


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(
    out: TensorType, x: Value, dims: Any = None, keepdim: bool = False, op: Op = s.reduce_any
) -> Value:
    """`any`. Unlike in other reductions, an empty list of dims is no dims."""
    return reshape(out, op(x, axes=() if dims == [] else axes_of(x, dims)))


@lowers(aten.all.default, aten.all.dim, aten.all.dims)
def all_of(out: TensorType, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    return any_of(out, x, dims, keepdim, s.reduce_all)


@lowers(aten.max.dim)
def max_with_position(outs: Types, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [_over_dims(op)(out, x, dim) for op, out in zip((r.reduce_max, s.argmax), outs)]


@lowers(aten.min.dim)
def min_with_position(outs: Types, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [_over_dims(op)(out, x, dim) for op, out in zip((r.reduce_min, s.argmin), outs)]


def _spread(end: Op, with_mean: bool = False) -> Callable[..., Any]:
    def lowering(out: Any, x: Value, dims: Any, correction: Any = None, **_: Any) -> Any:
        x, axes = widen(x), axes_of(x, dims)
        spread = end(*s.squares_and_freedom(x, axes, True, 1 if correction is None else correction))
        if with_mean:
            return list(map(reshape, out, (spread, s.average(x, axes))))
        return reshape(out, spread)

    return lowering


lowers(aten.var.correction, prims.var)(_spread(s.variance_of))
lowers(aten.std.correction)(_spread(s.deviation_of))
lowers(aten.var_mean.correction)(_spread(s.variance_of, with_mean=True))
lowers(aten.std_mean.correction)(_spread(s.deviation_of, with_mean=True))
# In a norm. Eager sums those in fp32 on every device, and so they can start in a GEMM's epilogue.
norm_statistics = define(
    "norm_statistics(Tensor x, int[] dims) -> (Tensor, Tensor)",
    lambda x, dims: torch.var_mean(x, dims, correction=0, keepdim=True),
    lambda x, dims: torch.var_mean(x, dims, correction=0, keepdim=True),
)
lowers(norm_statistics)(lambda outs, x, dims: moments(x, axes_of(x, dims))[::-1])


def _along_dim(op: Op) -> Callable[..., Value]:
    def lowering(out: TensorType, x: Value, dim: int, *flags: Any, **_: Any) -> Value:
        return reshape(out, op(with_an_axis(converted(x, out.dtype)), axis=dim))

    return lowering


lowers(aten.cumsum.default)(_along_dim(r.cumsum))
lowers(aten.cumprod.default)(_along_dim(r.cumprod))
lowers(aten._softmax.default)(_along_dim(s.softmax))
# `_log_softmax` is decomposed instead, so that a backward can keep two numbers for each row.


def _scan(combine: Callable[[Values, Values], Values], dim: int, *xs: Value) -> list[Value]:
    xs = tuple(with_an_axis(widen(x)) for x in xs)
    return scanned(xs, combiner_text([x.dtype for x in xs], combine), dim)


def _running_best(wins: Callable[..., Value], outs: Types, x: Value, dim: int) -> list[Value]:
    """`cummax` or `cummin`. A NaN wins, and so does the later of two that tie."""

    def combine(a: Values, b: Values) -> Values:
        return [select(wins(b[0], a[0]) | is_nan(b[0]), *pair) for pair in zip(b, a)]

    x = with_an_axis(x)
    if dim % x.rank == x.rank - 1 and at_most(LONG_ROW, x.shape[-1]):
        raise Decline
    places = expanded(r.positions(x, dim % x.rank), x.shape)
    places = converted(places, torch.int32) if at_most(x.shape[dim], 2**31) else places
    return list(map(reshape, outs, (_scan(combine, dim, x)[0], _scan(combine, dim, x, places)[1])))


lowers(aten.cummax.default)(functools.partial(_running_best, operator.ge))
lowers(aten.cummin.default)(functools.partial(_running_best, operator.le))


@lowers(aten.logcumsumexp.default)
def logcumsumexp(out: TensorType, x: Value, dim: int) -> Value:
    """A scan of the largest term so far, and of the sum of the others relative to it."""

    def combine(a: Values, b: Values) -> Values:
        rises = (b[0] > a[0]) | is_nan(b[0])
        peak, rest, lower, lower_rest = (select(rises, *z) for z in zip([*b, *a], [*a, *b]))
        return peak, rest + (1 + lower_rest) * exp(select(is_inf(peak), -math.inf, lower - peak))

    x = converted(x, out.dtype)
    peak, rest = _scan(combine, dim, x, filled_like(x, 0))
    return reshape(out, peak + log1p(rest))


def _backward_along_dim(op: Op) -> Callable[..., Value]:
    def lowering(out: TensorType, dout: Value, y: Value, dim: int, dtype: torch.dtype) -> Value:
        operands = (
            reshaped(widen(broadcastable(x, out.shape)), out.shape or (1,)) for x in (y, dout)
        )
        return reshape(out, op(*operands, axis=dim))

    return lowering


lowers(aten._softmax_backward_data.default)(_backward_along_dim(s.softmax_grad))
lowers(aten._log_softmax_backward_data.default)(_backward_along_dim(s.log_softmax_grad))
