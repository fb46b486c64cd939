"""Lowerings of matrix products, layer norm and pooling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from triweld.frontend.aten.table import Decline, aten, broadcastable, fitted, lowers, wide
from triweld.graph.autodiff import gradients
from triweld.graph.nodes import Value
from triweld.graph.ops import shaping
from triweld.graph.ops.creation import filled_like
from triweld.graph.ops.matmul import general_matmul, matmul
from triweld.graph.ops.norms import moments
from triweld.graph.ops.pointwise import converted, rsqrt, widen
from triweld.graph.ops.pooling import Sliding
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import reshaped
from triweld.graph.sizes import product
from triweld.graph.types import TensorType, widened

Types = list[TensorType]


def _product(x: Value, y: Value, dtype: torch.dtype) -> Value:
    y = fitted(y, (*x.shape[:-2], x.shape[-1], y.shape[-1]))
    return matmul(x, y, dtype=dtype) if x.dtype.is_floating_point else general_matmul(x, y)


@lowers(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
def mm(out: TensorType, x: Value, y: Value, *dtype: torch.dtype) -> Value:
    return _product(x, y, out.dtype)


def _scaled_sum(
    out: TensorType, bias: Value, product: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    """A bias that `beta` zeroes is not read, so a NaN in it does no harm."""
    product = (
        fitted(product, out.shape) * wide(alpha, out.dtype)
        if alpha != 1
        else fitted(product, out.shape)
    )
    bias = wide(broadcastable(bias, out.shape), out.dtype)
    return product if beta == 0 else product + (bias if beta == 1 else bias * wide(beta, out.dtype))


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(out: TensorType, bias: Value, x: Value, y: Value, **scales: Any) -> Value:
    return _scaled_sum(out, bias, _product(x, y, widened(out.dtype)), **scales)


@lowers(aten.addbmm.default)
def addbmm(out: TensorType, bias: Value, x: Value, y: Value, **scales: Any) -> Value:
    return _scaled_sum(out, bias, reduce_sum(_product(x, y, widened(out.dtype)), axes=0), **scales)


@lowers(aten.mv.default, aten.dot.default, aten.vdot.default)
def mv(out: TensorType, x: Value, vector: Value) -> Value:
    """Each element is read once, so tensor cores would gain nothing."""
    return reduce_sum(widen(x) * widen(fitted(vector, x.shape[-1:])), axes=-1)


@lowers(aten.addmv.default)
def addmv(out: TensorType, bias: Value, x: Value, vector: Value, **scales: Any) -> Value:
    return _scaled_sum(out, bias, mv(out, x, vector), **scales)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    outs: Types, x: Value, shape: Any, scale: Any, bias: Any, epsilon: float
) -> list[Value]:
    x = widen(x)
    mean, variance = moments(x, tuple(range(x.rank - len(shape), x.rank)))
    inverse_deviation = rsqrt(variance + epsilon)
    y = (x - mean) * inverse_deviation
    y = y if scale is None else y * converted(broadcastable(scale, x.shape), x.dtype)
    y = y if bias is None else y + converted(broadcastable(bias, x.shape), x.dtype)
    return [y, mean, inverse_deviation]


def _sliding(x: Value, rank: int, *geometry: Any) -> Sliding:
    """From ATen's (kernel, stride, padding, dilation, ceil_mode); one number serves every axis."""
    kernel, stride, padding, dilation, ceil_mode = geometry
    given = [
        [n] if isinstance(n, int) else list(n)
        for n in (kernel, stride or kernel, padding, dilation)
    ]
    if not all(isinstance(n, int) for amounts in given for n in amounts):
        raise Decline
    sizes, strides, paddings, dilations = (amounts * (rank // len(amounts)) for amounts in given)
    return Sliding(x.rank - rank, sizes, strides, paddings, dilations, ceil_mode)


def _register_pooling(rank: int) -> None:
    def lowers_named(name: str) -> Callable[..., Any]:
        return lowers(getattr(aten, name.format(rank)).default)

    @lowers_named("max_pool{}d_with_indices")
    def max_pool(outs: Types, x: Value, *geometry: Any) -> tuple[Value, Value]:
        return _sliding(x, rank, *geometry).maximum(x)

    @lowers_named("max_pool{}d_with_indices_backward")
    def max_pool_backward(out: TensorType, dout: Value, x: Value, *rest: Any) -> Value:
        planes = filled_like(x, 0), fitted(rest[-1], dout.shape), dout
        zeros, positions, dout = (
            reshaped(v, (*v.shape[:-rank], product(v.shape[-rank:]))) for v in planes
        )
        return reshaped(shaping.scatter(zeros, positions, dout, axis=-1, add=True), x.shape)

    @lowers_named("avg_pool{}d")
    def avg_pool(out: TensorType, x: Value, *rest: Any) -> Value:
        *geometry, ceil_mode, count_padding, divisor = rest
        if not x.dtype.is_floating_point:
            raise Decline
        return _sliding(x, rank, *geometry, 1, ceil_mode).average(widen(x), count_padding, divisor)

    @lowers_named("avg_pool{}d_backward")
    def avg_pool_backward(out: TensorType, dout: Value, x: Value, *rest: Any) -> Value:
        stand_in = filled_like(widen(x), 0)
        y = avg_pool(out, stand_in, *rest)
        return gradients([y], [stand_in], [fitted(widen(dout), y.shape)])[0]


_register_pooling(2)
_register_pooling(3)
