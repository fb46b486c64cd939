"""Convolution. It and its gradients are planned library calls, with all around them fused."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import grad

from triweld.graph.errors import DTypeError, ShapeError
from triweld.graph.indexing import picked
from triweld.graph.nodes import Input, Op, Value
from triweld.graph.ops.norms import channel_axis
from triweld.graph.ops.pooling import as_pair
from triweld.graph.sizes import at_most
from triweld.graph.types import TensorType, is_integer

_TO_NCHW = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 3, 1, 2)}
_FROM_NCHW = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)}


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
    batch, _, *plane = picked(x.shape, _TO_NCHW[data_format])
    for k in (0, 1):
        room = plane[k] + 2 * paddings[k] - dilations[k] * (w.shape[2 + k] - 1) - 1
        if at_most(room, -1):
            raise ShapeError(f"the conv2d window of {w.type} is larger than the padded {x.type}")
        plane[k] = room // strides[k] + 1
    return TensorType(x.dtype, picked((batch, w.shape[0], *plane), _FROM_NCHW[data_format]))


def _geometry(attrs: dict[str, Any]) -> list[Any]:
    return [attrs[name] for name in ("strides", "paddings", "dilations", "groups")]


def _conv(x: torch.Tensor, w: torch.Tensor, *, data_format: str, **attrs: Any) -> torch.Tensor:
    x = x.permute(_TO_NCHW[data_format])
    if w.shape[1] == 0:  # torch would give no channels either, where each is a sum of nothing
        x, w = F.pad(x, (0, 0, 0, 0, 0, attrs["groups"])), F.pad(w, (0, 0, 0, 0, 0, 1))
    return F.conv2d(x, w, None, *_geometry(attrs)).permute(_FROM_NCHW[data_format])


def _conv_by_input(
    dy: torch.Tensor, w: torch.Tensor, *, shape: Any, data_format: str, **attrs: Any
) -> torch.Tensor:
    if 0 in shape:
        return dy.new_empty(shape)
    order = _TO_NCHW[data_format]
    dx = grad.conv2d_input(picked(shape, order), w, dy.permute(order), *_geometry(attrs))
    return dx.permute(_FROM_NCHW[data_format])


def _conv_by_weight(
    dy: torch.Tensor, x: torch.Tensor, *, shape: Any, data_format: str, **attrs: Any
) -> torch.Tensor:
    if 0 in shape:
        return dy.new_empty(shape)
    order = _TO_NCHW[data_format]
    return grad.conv2d_weight(x.permute(order), shape, dy.permute(order), *_geometry(attrs))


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
    requires=lambda x, w, **attrs: [size - 1 for size in _conv_type(x, w, **attrs).shape[1:]],
    reference=_conv,
    gradient=lambda dy, y, x, w, **attrs: (
        conv2d_input_grad(dy, w, shape=x.shape, **attrs),
        conv2d_weight_grad(dy, x, shape=w.shape, **attrs),
    ),
    library=True,
)
conv2d_input_grad: Op = Op(
    "conv2d_input_grad",
    infer=lambda dy, w, *, shape, **attrs: _conv_gradient_type(dy, w, shape, 0, attrs),
    reference=_conv_by_input,
    gradient=lambda ddx, dx, dy, w, *, shape, **attrs: (
        conv2d(ddx, w, **attrs),
        conv2d_weight_grad(dy, ddx, shape=w.shape, **attrs),
    ),
    library=True,
)
conv2d_weight_grad: Op = Op(
    "conv2d_weight_grad",
    infer=lambda dy, x, *, shape, **attrs: _conv_gradient_type(dy, x, shape, 1, attrs),
    reference=_conv_by_weight,
    gradient=lambda ddw, dw, dy, x, *, shape, **attrs: (
        conv2d(x, ddw, **attrs),
        conv2d_input_grad(dy, ddw, shape=x.shape, **attrs),
    ),
    library=True,
)
