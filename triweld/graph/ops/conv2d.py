"""NetBuilder's convolution, of images in NCHW or NHWC."""

from __future__ import annotations

from typing import Any

from triweld.graph.nodes import Value
from triweld.graph.ops.composite import composite
from triweld.graph.ops.convolution import (
    convolution,
)
from triweld.graph.ops.norms import channel_axis
from triweld.graph.ops.pooling import as_pair
from triweld.graph.ops.views import transpose
from triweld.graph.symbolic.expressions import at_most, exact_quotient
from triweld.graph.types import is_integer
from triweld.support.errors import DTypeError, ShapeError

_LEAST = {"strides": 1, "paddings": 0, "dilations": 1}


def _normalize(*operands: Value, **attrs: Any) -> dict[str, Any]:
    return {name: as_pair(name, attrs[name], least) for name, least in _LEAST.items()}


def _reordered(x: Value, axes: str, wanted: str = "NCHW") -> Value:
    return x if axes == wanted else transpose(x, order=tuple(map(axes.index, wanted)))


@composite(promote=False, normalize=_normalize)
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
    image = _reordered(x, data_format)
    axes = zip(image.shape[2:], w.shape[2:], strides, paddings, dilations)
    plane = [(n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes]
    if any(at_most(size, 0) for size in plane):
        raise ShapeError(f"the conv2d window of {w.type} is larger than the padded {x.type}")
    shape = (x.shape[0], w.shape[0], *plane)
    sliding = {"strides": strides, "paddings": paddings, "dilations": dilations}
    y = convolution(image, w, shape=shape, groups=groups, **sliding)
    return _reordered(y, "NCHW", data_format)
