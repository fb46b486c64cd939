"""Convolution. It and its gradients are planned library calls, with all around them fused."""

from __future__ import annotations

from typing import Any

from triweld.graph.nodes import Input, Op, Value
from triweld.graph.ops import torch_calls
from triweld.graph.ops.norms import channel_axis
from triweld.graph.ops.pooling import as_pair
from triweld.graph.symbolic.expressions import Size, at_most
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import TensorType, is_integer
from triweld.support.errors import DTypeError, ShapeError


def _conv_normalize(*operands: Value, **attrs: Any) -> dict[str, Any]:
    least = {"strides": 1, "paddings": 0, "dilations": 1}
    return {name: as_pair(name, attrs[name], least[name]) for name in least}


def _conv_type(
    x: Value,
    w: Value,
    *,
    strides: Any = (1, 1),
    paddings: Any = (0, 0),
    dilations: Any = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
) -> TensorType:
    if x.rank != 4 or w.rank != 4:
        raise ShapeError(f"conv2d needs four axes in both operands, not {x.type} and {w.type}")
    if x.dtype != w.dtype or not x.dtype.is_floating_point:
        raise DTypeError(f"conv2d needs one float dtype, not {x.type} and {w.type}")
    channels = x.shape[channel_axis(x, data_format)]
    if (
        not is_integer(groups)
        or groups < 1
        or channels != w.shape[1] * groups
        or w.shape[0] % groups
    ):
        raise ShapeError(
            f"conv2d cannot apply {w.type} to {channels} channels in {groups} group(s)"
        )
    if 0 in w.shape[2:]:
        raise ShapeError(f"the conv2d window of {w.type} is empty")
    geometry = {"strides": strides, "paddings": paddings, "dilations": dilations}
    shape = torch_calls.convolved_shape(x.shape, w.shape, data_format=data_format, **geometry)
    if any(at_most(size, 0) for size in _plane(shape, data_format)):
        raise ShapeError(f"the conv2d window of {w.type} is larger than the padded {x.type}")
    return TensorType(x.dtype, shape)


def _plane(shape: Shape, data_format: str) -> list[Size]:
    return [shape[data_format.index(axis)] for axis in "HW"]


def _conv_requires(x: Value, w: Value, **attrs: Any) -> list[Size]:
    plane = _plane(_conv_type(x, w, **attrs).shape, attrs["data_format"])
    return [size - 1 for size in (*plane, *w.shape[2:])]


def _conv_gradient_type(dy: Value, other: Value, shape: Any, side: int, attrs: Any) -> TensorType:
    """The type of the operand on `side` of a convolution that gives `dy`'s."""
    if attrs.keys() != {"strides", "paddings", "dilations", "groups", "data_format"}:
        raise ShapeError(f"a convolution's gradient takes its attributes, not {sorted(attrs)}")
    operand = Input("operand", TensorType(dy.dtype, shape))
    operands = (other, operand) if side else (operand, other)
    if (made := conv2d(*operands, **attrs).type) != dy.type:
        raise ShapeError(f"the convolution gives {made}, so its gradient cannot be {dy.type}")
    return operand.type


# A convolution and its two gradients are each other's gradients.
conv2d = Op(
    "conv2d",
    infer=_conv_type,
    normalize=_conv_normalize,
    requires=_conv_requires,
    reference=torch_calls.convolve,
    gradient=lambda dy, y, x, w, **attrs: (
        conv2d_input_grad(dy, w, shape=x.shape, **attrs),
        conv2d_weight_grad(dy, x, shape=w.shape, **attrs),
    ),
    library=True,
)
conv2d_input_grad: Op = Op(
    "conv2d_input_grad",
    infer=lambda dy, w, *, shape, **attrs: _conv_gradient_type(dy, w, shape, 0, attrs),
    reference=torch_calls.convolve_to_input,
    gradient=lambda ddx, dx, dy, w, *, shape, **attrs: (
        conv2d(ddx, w, **attrs),
        conv2d_weight_grad(dy, ddx, shape=w.shape, **attrs),
    ),
    library=True,
)
conv2d_weight_grad: Op = Op(
    "conv2d_weight_grad",
    infer=lambda dy, x, *, shape, **attrs: _conv_gradient_type(dy, x, shape, 1, attrs),
    reference=torch_calls.convolve_to_weight,
    gradient=lambda ddw, dw, dy, x, *, shape, **attrs: (
        conv2d(x, ddw, **attrs),
        conv2d_input_grad(dy, ddw, shape=x.shape, **attrs),
    ),
    library=True,
)
