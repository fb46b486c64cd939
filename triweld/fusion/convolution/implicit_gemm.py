"""A convolution, or one of its gradients, as a product of two views.

| Result | Batch | Rows | Depth | Columns |
|---|---|---|---|---|
| Output | groups | output pixels | taps, channels | filters |
| Input's gradient | phases, groups | pixels of a phase | its taps, filters | channels |
| Weight's gradient | groups | filters | output pixels | taps, channels |
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops.convolution import Geometry, convolution, convolution_input_grad, geometry_of
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.patches import Axis, patches, patches_by_phase, weights_by_phase
from triweld.graph.ops.views import narrow, reshaped, transpose
from triweld.graph.symbolic.expressions import ceil_divide, product
from triweld.graph.symbolic.indexing import Shape


class ImplicitGemm(NamedTuple):
    """Two views to multiply: `[phases, groups, rows, depth]`, `[phases, groups, depth, columns]`.

    `arranged` gives their product the shape of the convolution's result.
    """

    left: Value
    right: Value
    arranged: Callable[[Value], Value]


def as_a_gemm(node: Node) -> ImplicitGemm:
    return _form_of(node)(*node.operands[:2], geometry_of(node))


def outside_the_padding(node: Node) -> ImplicitGemm:
    """As `as_a_gemm`, with bools that are false where an operand is only padding."""
    shapes = (x.shape for x in node.operands[:2])
    trues = (fill_constant(shape=shape, value=True, dtype=torch.bool) for shape in shapes)
    return _form_of(node)(*trues, geometry_of(node))


def _form_of(node: Node) -> Callable[..., ImplicitGemm]:
    forms: dict[Op, Any] = {convolution: _output, convolution_input_grad: _input_gradient}
    return forms.get(node.op, _weight_gradient)


def _output(x: Value, w: Value, geometry: Geometry) -> ImplicitGemm:
    groups, (batch, filters, *plane) = geometry.groups, geometry.output
    each, channels, taps = filters // groups, w.shape[1], product(geometry.window)
    weights = moved(w, (groups, each, channels, taps), (0, 3, 2, 1))

    def arranged(y: Value) -> Value:
        y = moved(y, (groups, batch, *plane, each), (1, 0, len(plane) + 2, *range(2, x.rank)))
        return reshaped(y, geometry.output)

    right = reshaped(weights, (1, groups, taps * channels, each))
    return ImplicitGemm(_patch_matrix(x, geometry), right, arranged)


def _weight_gradient(dy: Value, x: Value, geometry: Geometry) -> ImplicitGemm:
    groups, (batch, filters, *plane) = geometry.groups, geometry.output
    by_filter = transpose(dy, order=(1, 0, *range(2, dy.rank)))
    left = reshaped(by_filter, (1, groups, filters // groups, batch * product(plane)))

    def arranged(dw: Value) -> Value:
        shape = filters, *geometry.window, geometry.weight[1]
        return moved(dw, shape, (0, x.rank - 1, *range(1, x.rank - 1)))

    return ImplicitGemm(left, _patch_matrix(x, geometry), arranged)


def _input_gradient(dy: Value, w: Value, geometry: Geometry) -> ImplicitGemm:
    groups, strides, (batch, channels, *plane) = geometry.groups, geometry.strides, geometry.input
    axes, attrs = len(plane), {"window": geometry.window, **geometry.sliding}
    taps = [x.taps_in_a_phase for x in map(Axis, geometry.window, *geometry.sliding.values())]
    counts, phases = list(map(ceil_divide, plane, strides)), product(strides)
    (filters, columns), each = w.shape[:2], w.shape[0] // groups
    left = patches_by_phase(dy, shape=(*strides, batch, *counts, *taps, filters), **attrs)
    weights = weights_by_phase(w, shape=(*strides, *taps, filters, columns), **attrs)
    weights = moved(weights, (phases, product(taps), groups, each, columns), (0, 2, 1, 3, 4))

    def arranged(dx: Value) -> Value:
        interleaved = (axis for k in range(axes) for axis in (axes + 2 + k, k))
        order = axes + 1, axes, 2 * axes + 2, *interleaved
        dx = moved(dx, (*strides, groups, batch, *counts, columns), order)
        dx = reshaped(dx, (batch, channels, *(n * step for n, step in zip(counts, strides))))
        for axis, length in enumerate(plane, 2):
            dx = dx if dx.shape[axis] == length else narrow(dx, axis=axis, start=0, length=length)
        return dx

    left = _by_groups(left, (phases, batch * product(counts), product(taps), groups, each))
    return ImplicitGemm(left, reshaped(weights, (phases, groups, left.shape[3], columns)), arranged)


def _patch_matrix(x: Value, geometry: Geometry) -> Value:
    (batch, _, *plane), attrs = geometry.output, {"window": geometry.window, **geometry.sliding}
    sizes = 1, batch * product(plane), product(geometry.window), geometry.groups, geometry.weight[1]
    if has_short_pixels(geometry):  # the taps along the last axis then make one long run
        channels, last = x.shape[1], transpose(x, order=(0, *range(2, x.rank), 1))
        x = reshaped(last, (batch, 1, *x.shape[2:-1], x.shape[-1] * channels))
        for name in ("window", "strides", "paddings"):
            attrs[name] = (*attrs[name][:-1], attrs[name][-1] * channels)
    shape = batch, *plane, *attrs["window"], x.shape[1]
    return _by_groups(patches(x, shape=shape, **attrs), sizes)


def has_short_pixels(geometry: Geometry) -> bool:
    channels, is_whole = geometry.input[1], geometry.groups == geometry.dilations[-1] == 1
    return is_whole and geometry.window[-1] != 1 and channels in range(2, ALIGNMENT // 2)


def _by_groups(x: Value, sizes: Shape) -> Value:
    phases, pixels, taps, groups, channels = sizes
    return reshaped(moved(x, sizes, (0, 3, 1, 2, 4)), (phases, groups, pixels, taps * channels))


def moved(x: Value, shape: Shape, order: tuple[int, ...]) -> Value:
    """`x` as `shape`, with those axes then put in `order`."""
    return transpose(reshaped(x, shape), order=order)
