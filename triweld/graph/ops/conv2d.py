"""NetBuilder's convolution and its two gradients, with images in either order of axes."""

from __future__ import annotations

from typing import Any

from triweld.graph.nodes import Input, Value
from triweld.graph.ops.composite import composite
from triweld.graph.ops.convolution import (
    convolution,
    convolution_input_grad,
    convolution_weight_grad,
)
from triweld.graph.ops.norms import channel_axis
from triweld.graph.ops.pooling import as_pair
from triweld.graph.ops.views import transpose
from triweld.graph.symbolic.expressions import Size, at_most, exact_quotient
from triweld.graph.symbolic.indexing import picked
from triweld.graph.types import TensorType, is_integer
from triweld.support.errors import DTypeError, ShapeError

_LEAST = {"strides": 1, "paddings": 0, "dilations": 1}


def _normalize(*operands: Value, **attrs: Any) -> dict[str, Any]:
    return {name: as_pair(name, attrs[name], least) for name, least in _LEAST.items()}


def _reordered(x: Value, axes: str, wanted: str = "NCHW") -> Value:
    return x if axes == wanted else transpose(x, order=tuple(map(axes.index, wanted)))


def _plane(x: Value, w: Value, *, data_format: str, **attrs: Any) -> list[Size]:
    """The height and the width of the result."""
    lengths = (x.shape[data_format.index(axis)] for axis in "HW")
    axes = zip(lengths, w.shape[2:], *map(attrs.__getitem__, _LEAST))
    return [(n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes]


def _requires(x: Value, w: Value, **attrs: Any) -> list[Size]:
    return [size - 1 for size in (*_plane(x, w, **attrs), *w.shape[2:])]


@composite(promote=False, normalize=_normalize, requires=_requires)
def conv2d(
    x: Value,
    w: Value,
    *,
    strides: Any = (1, 1),
    paddings: Any = (0, 0),
    dilations: Any = (1, 1),
    groups: int = 1,
    data_format: str = "NCHW",
) -> Value:
    if x.rank != 4 or w.rank != 4:
        raise ShapeError(f"conv2d needs four axes in both operands, not {x.type} and {w.type}")
    if x.dtype != w.dtype or not x.dtype.is_floating_point:
        raise DTypeError(f"conv2d needs one float dtype, not {x.type} and {w.type}")
    channels = x.shape[channel_axis(x, data_format)]
    is_divided = (
        is_integer(groups) and groups > 0 and exact_quotient(w.shape[0], groups) is not None
    )
    if not is_divided or channels != w.shape[1] * groups:
        raise ShapeError(
            f"conv2d cannot apply {w.type} to {channels} channels in {groups} group(s)"
        )
    if 0 in w.shape[2:]:
        raise ShapeError(f"the conv2d window of {w.type} is empty")
    sliding = {"strides": strides, "paddings": paddings, "dilations": dilations}
    plane = _plane(x, w, data_format=data_format, **sliding)
    if any(at_most(size, 0) for size in plane):
        raise ShapeError(f"the conv2d window of {w.type} is larger than the padded {x.type}")
    shape = (x.shape[0], w.shape[0], *plane)
    y = convolution(_reordered(x, data_format), w, shape=shape, groups=groups, **sliding)
    return _reordered(y, "NCHW", data_format)


def _checked(dy: Value, other: Value, shape: Any, side: int, attrs: Any) -> dict[str, Any]:
    """The attributes in general form, if the operand on `side` can have that shape."""
    if attrs.keys() != {*_LEAST, "groups", "data_format"}:
        raise ShapeError(f"a convolution's gradient takes its attributes, not {sorted(attrs)}")
    operand = Input("operand", TensorType(dy.dtype, shape))
    forward = conv2d.apply(*((other, operand) if side else (operand, other)), **attrs)
    if (made := forward.result.type) != dy.type:
        raise ShapeError(f"the convolution gives {made}, so its gradient cannot be {dy.type}")
    return {name: forward.attrs[name] for name in (*_LEAST, "groups")}


@composite(promote=False)
def conv2d_input_grad(dy: Value, w: Value, *, shape: Any, **attrs: Any) -> Value:
    general, axes = _checked(dy, w, shape, 0, attrs), attrs["data_format"]
    shape = picked(shape, tuple(map(axes.index, "NCHW")))
    dx = convolution_input_grad(_reordered(dy, axes), w, shape=shape, **general)
    return _reordered(dx, "NCHW", axes)


@composite(promote=False)
def conv2d_weight_grad(dy: Value, x: Value, *, shape: Any, **attrs: Any) -> Value:
    general, axes = _checked(dy, x, shape, 1, attrs), attrs["data_format"]
    return convolution_weight_grad(
        _reordered(dy, axes), _reordered(x, axes), shape=shape, **general
    )
