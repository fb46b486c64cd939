"""Zero channels for a convolution whose pixels a GPU could load only an element at a time.

An image with 3 channels is copied with 4, and the weights get zeros to match.
"""

from __future__ import annotations

from triweld.fusion.convolution.implicit_gemm import has_short_pixels
from triweld.fusion.convolution.layouts import images_of
from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.convolution import Geometry, geometry_of
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.parts import zero_extend
from triweld.graph.ops.views import narrow
from triweld.graph.symbolic.expressions import Size, ceil_divide, exact_quotient
from triweld.graph.symbolic.indexing import Shape, channels_last_strides

SHORTEST_RUN = ALIGNMENT // 2  # in bytes


def with_padded_channels(node: Node) -> Node | None:
    """The convolution with no bias, on copies of the images that need them. None if none does."""
    geometry, itemsize = geometry_of(node), node.result.dtype.itemsize
    roles = node.op.roles  # type: ignore[attr-defined]
    widths = {"input": geometry.input[1], "output": geometry.output[1]}
    for role in roles[: len(images_of(node))] if geometry.groups == 1 else ():
        if not (role == "input" and _has_whole_runs(geometry, itemsize)):
            widths[role] = _padded(widths[role], itemsize)

    def shape_of(role: str) -> Shape:
        if role == "weight":
            return widths["output"], widths["input"], *geometry.window
        batch, _, *plane = getattr(geometry, role)
        return batch, widths[role], *plane

    if list(widths.values()) == [geometry.input[1], geometry.output[1]]:
        return None
    operands = (_extended(x, shape_of(role)) for x, role in zip(node.operands[:2], roles))
    return node.op.apply(*operands, **node.attrs | {"shape": shape_of(roles[2]), "layout": None})


def without_the_padding(result: Value, original: Node) -> Value:
    """`result` cut back to the original's channels. Only a weight's gradient has more."""
    for axis, length in enumerate(original.result.shape[:2]):
        if result.shape[axis] != length:
            result = narrow(result, axis=axis, start=0, length=length)
    return result


def _padded(channels: Size, itemsize: int) -> Size:
    if not isinstance(channels, int):
        return channels
    unit = (SHORTEST_RUN if channels * itemsize <= SHORTEST_RUN else ALIGNMENT) // itemsize
    return ceil_divide(channels, unit) * unit


def _has_whole_runs(geometry: Geometry, itemsize: int) -> bool:
    """Whether each row of a window is already loaded well, as the patches of a ViT are."""
    lists = geometry.input, geometry.window, geometry.strides, geometry.paddings
    amounts = (each[-1] * geometry.input[1] * itemsize for each in lists)
    is_whole = all(exact_quotient(n, SHORTEST_RUN) is not None for n in amounts)
    return has_short_pixels(geometry) and is_whole


def _extended(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    for axis, length in enumerate(shape[:2]):
        x = x if x.shape[axis] == length else zero_extend(x, axis=axis, length=length)
    return materialize(x, strides=channels_last_strides(shape))
