"""Gradient ops of ops with several operands, for backward passes written out by hand."""

from __future__ import annotations

from typing import Any

from triweld.graph.autodiff import checked_upstream, operand_gradients
from triweld.graph.nodes import Op, Value
from triweld.graph.ops import conv2d, matmul, norms, pointwise, pooling
from triweld.graph.ops.composite import Composite, composite, require_float
from triweld.graph.ops.creation import fill_constant, filled_like
from triweld.graph.ops.views import reshaped


def _gradient_op(forward: Op) -> Composite:
    """An op of the forward's operands and `dout` that gives each tensor operand's gradient."""

    def define(*operands: Value, **attrs: Any) -> list[Value]:
        *primals, dout = operands
        require_float(f"{forward.name}_grad", dout)
        node = forward.apply(*primals, **attrs)
        upstream = [checked_upstream(node.result, dout), *[None] * (len(node.results) - 1)]
        return [
            filled_like(x, 0) if gradient is None else gradient
            for x, gradient in zip(primals, operand_gradients(node, upstream), strict=True)
            if not x.weak
        ]

    return Composite(f"{forward.name}_grad", define, promote=False)


add_grad = _gradient_op(pointwise.add)
subtract_grad = _gradient_op(pointwise.subtract)
multiply_grad = _gradient_op(pointwise.multiply)
divide_grad = _gradient_op(pointwise.divide)
conv2d_grad = _gradient_op(conv2d.conv2d)
pool2d_grad = _gradient_op(pooling.pool2d)
layer_norm_grad = _gradient_op(norms.layer_norm)


# Nothing makes these two, but files of format 1 name them.
@composite(promote=False)
def conv2d_input_grad(dy: Value, w: Value, *, shape: Any, **attrs: Any) -> Value:
    return conv2d_grad(fill_constant(shape=shape, value=0, dtype=dy.dtype), w, dy, **attrs)


@composite(promote=False)
def conv2d_weight_grad(dy: Value, x: Value, *, shape: Any, **attrs: Any) -> Value:
    w = fill_constant(shape=shape, value=0, dtype=dy.dtype)
    return conv2d_grad.apply(x, w, dy, **attrs).results[1]


@composite(promote=False)
def matmul_grad(
    x: Value,
    y: Value,
    dout: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> list[Value]:
    dout = checked_upstream(matmul.general_matmul(x, y, transpose_x, transpose_y, alpha), dout)
    left, right, transposes = matmul.as_matrices(x, y, transpose_x, transpose_y)
    node = matmul.matmul.apply(left, right, alpha=alpha, **transposes)
    found: Any = operand_gradients(node, [reshaped(dout, node.result.shape)])
    return [reshaped(found[0], x.shape), reshaped(found[1], y.shape)]


@composite(promote=False)
def batch_norm_grad(x: Value, scale: Value, dout: Value, **attrs: Any) -> list[Value | None]:
    """The gradients of `x`, scale and bias in training. They need no bias or running statistics."""
    node = norms.batch_norm.apply(x, scale, scale, scale, scale, **attrs)
    return operand_gradients(node, [checked_upstream(node.result, dout), None, None])[:3]
