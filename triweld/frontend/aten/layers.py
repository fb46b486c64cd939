"""Lowerings of matrix products and layer norm."""

from __future__ import annotations

from typing import Any

import torch

from triweld.frontend.aten.table import Decline, Types, aten, broadcastable, fitted, lowers, wide
from triweld.graph.nodes import Value
from triweld.graph.ops.matmul import general_matmul, matmul, transposed
from triweld.graph.ops.norms import moments
from triweld.graph.ops.pointwise import converted, rsqrt, widen
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import reshaped
from triweld.graph.types import TensorType, widened


def _product(x: Value, y: Value, dtype: torch.dtype) -> Value:
    y = fitted(y, (*x.shape[:-2], x.shape[-1], y.shape[-1]))
    return matmul(x, y, dtype=dtype) if x.dtype.is_floating_point else general_matmul(x, y)


@lowers(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)
def mm(out: TensorType, x: Value, y: Value, *dtype: torch.dtype) -> Value:
    return _product(x, y, out.dtype)


@lowers(aten._int_mm.default)
def int_mm(out: TensorType, x: Value, y: Value) -> Value:
    if x.dtype not in (torch.int8, torch.uint8) or y.dtype != torch.int8:
        raise Decline
    y = fitted(y, (x.shape[1], y.shape[1]))
    if x.dtype == torch.int8:
        return matmul(x, y, dtype=torch.int32)
    signed = converted(x + 128, torch.int8)  # which wraps around to `x - 128`
    sums = reduce_sum(converted(transposed(y), torch.int32), axes=1)
    return matmul(signed, y, dtype=torch.int32) + converted(sums, torch.int32) * 128


@lowers(aten._scaled_mm.default)
def scaled_mm(
    out: TensorType,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    bias: Value | None,
    result_scale: Value | None,
    *ignored: Any,
) -> Value:
    """An fp8 GEMM with one scale a tensor, or one for each row of `x` and column of `y`."""
    if result_scale is not None:  # torch's devices disagree about what it means
        raise Decline
    result = fitted(_product(x, y, torch.float32), out.shape)
    for scale, shape in ((x_scale, (out.shape[0], 1)), (y_scale, (1, out.shape[1]))):
        is_single = scale.type.numel == 1
        if not (is_single or scale.shape == shape) or scale.dtype != torch.float32:
            raise Decline
        result = result * (reshaped(scale, ()) if is_single else scale)
    return result if bias is None else result + widen(broadcastable(bias, out.shape))


def _scaled_sum(
    out: TensorType, bias: Value, product: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    """`beta * bias + alpha * product`. A bias that `beta` zeroes is not read, NaN or not."""
    product = fitted(product, out.shape)
    product = product if alpha == 1 else product * wide(alpha, out.dtype)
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
    """A product and a sum. Each element is read once, so tensor cores would gain nothing."""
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
