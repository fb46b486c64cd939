"""Pooling, as a reduction over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from triweld.graph.nodes import Number, Value
from triweld.graph.ops.arithmetic import is_nan
from triweld.graph.ops.composite import composite, require_float
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.norms import channel_axis
from triweld.graph.ops.pointwise import converted, equal, maximum, select
from triweld.graph.ops.reductions import (
    positions,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduced_shape,
)
from triweld.graph.ops.shaping import pad
from triweld.graph.ops.statistics import reduce_mean
from triweld.graph.ops.views import narrow, reshaped, transpose, windows
from triweld.graph.symbolic.expressions import Size, at_most, ceil_divide, larger, product, smaller
from triweld.graph.symbolic.indexing import Axes, Shape
from triweld.graph.types import as_list, is_integer
from triweld.support.errors import ShapeError, unknown


def as_pair(name: str, amounts: Any, least: int) -> tuple[int, int]:
    pair = as_list(amounts)
    pair = pair * 2 if len(pair) == 1 else pair
    if len(pair) != 2 or not all(is_integer(amount) and amount >= least for amount in pair):
        raise ShapeError(f"{name} is one or two integers of at least {least}, not {amounts!r}")
    return int(pair[0]), int(pair[1])


class Sliding:
    """A window that slides over consecutive axes, starting at `first_axis`."""

    def __init__(
        self,
        first_axis: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        paddings: Sequence[int],
        dilations: Sequence[int] | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.sizes, self.strides, self.paddings = sizes, strides, paddings
        self.dilations = dilations or [1] * len(sizes)
        self.axes = range(first_axis, first_axis + len(sizes))
        self.ceil_mode = ceil_mode
        self.window_axes = tuple(range(-len(sizes), 0))

    def over(self, x: Value, outside: Number, beyond: Number | None = None) -> Value:
        """Each window on new last axes. `ceil_mode` may reach `beyond` the padding."""
        # All the padding comes first, so that a corner beyond it on one axis is beyond it.
        for axis, edge in zip(self.axes, self.paddings):
            x = _pad_axis(x, axis, edge, edge, outside)
        for k, axis in enumerate(self.axes):
            size, step, edge = self.sizes[k], self.strides[k], self.paddings[k]
            span, length = self.dilations[k] * (size - 1) + 1, x.shape[axis] - 2 * edge
            if self.ceil_mode:
                # The last window may hang over the end, but has to start before the padding.
                last = smaller(ceil_divide(x.shape[axis] - span, step), (length + edge - 1) // step)
                overhang = larger(last * step + span - x.shape[axis], 0)
                x = _pad_axis(x, axis, 0, overhang, outside if beyond is None else beyond)
            x = windows(x, axis=axis, size=size, step=step, dilation=self.dilations[k])
            x = narrow(x, axis=axis, start=0, length=last + 1) if self.ceil_mode else x
        return x

    def maximum(self, x: Value) -> tuple[Value, Value]:
        """Each window's maximum, and its winner's position within the flattened pooled axes."""
        patches = self.over(x, reduce_max.identity(x.dtype))
        largest = first_maximum(patches, count=len(self.sizes))
        within = _winner(patches, len(self.sizes), keepdim=False)
        position: Any = 0
        for k, axis in enumerate(self.axes):
            tap = within // math.prod(self.sizes[k + 1 :]) % self.sizes[k]
            start = positions(largest, axis) * self.strides[k] - self.paddings[k]
            # A window of nothing but the lowest value ties with the padding; torch skips that.
            place = start + tap * self.dilations[k]
            position = position * x.shape[axis] + select(
                place < 0, place % self.dilations[k], place
            )
        return largest, position

    def average(self, x: Value, count_padding: bool, divisor: int | None = None) -> Value:
        total = reduce_sum(self.over(x, 0), axes=self.window_axes)
        if divisor or not (self.ceil_mode or (any(self.paddings) and not count_padding)):
            return total / (divisor or math.prod(self.sizes))
        plane = tuple(size if axis in self.axes else 1 for axis, size in enumerate(x.shape))
        ones = fill_constant(shape=plane, value=1, dtype=x.dtype)
        counted = self.over(ones, int(count_padding), beyond=0)
        return total / reduce_sum(counted, axes=self.window_axes)


def _pad_axis(x: Value, axis: int, before: Size, after: Size, value: Number) -> Value:
    paddings = [0, 0] * axis + [before, after] + [0, 0] * (x.rank - axis - 1)
    return pad(x, paddings=paddings, value=value) if (before, after) != (0, 0) else x


def _normalize(
    x: Value, *, kernel_size: Any, strides: Any, paddings: Any, **_: Any
) -> dict[str, Any]:
    return {
        "kernel_size": as_pair("kernel_size", kernel_size, 1),
        "strides": as_pair("strides", kernel_size if strides is None else strides, 1),
        "paddings": as_pair("paddings", paddings, 0),
    }


def _sliding(x: Value, data_format: str, kernel_size: Any, **attrs: Any) -> Sliding:
    if x.rank != 4:
        raise ShapeError(f"pool2d needs four axes, not {x.type}")
    if any(2 * edge > size for edge, size in zip(attrs["paddings"], kernel_size)):
        raise ShapeError(f"the paddings {attrs['paddings']} exceed half the window {kernel_size}")
    first_axis = 2 if channel_axis(x, data_format) == 1 else 1
    return Sliding(first_axis, kernel_size, **attrs)


@composite(normalize=_normalize)
def pool2d(
    x: Value,
    *,
    pooling_type: str,
    kernel_size: Any,
    strides: Any = None,
    paddings: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Value:
    """A "max" or "avg" pool. An `exclusive` average does not count the padding."""
    sliding = _sliding(
        x, data_format, kernel_size, strides=strides, paddings=paddings, ceil_mode=ceil_mode
    )
    if pooling_type == "avg":
        require_float("an average pool", x)
        return sliding.average(x, count_padding=not exclusive)
    if pooling_type != "max":
        raise unknown("pooling_type", pooling_type, ["avg", "max"])
    return first_maximum(sliding.over(x, reduce_max.identity(x.dtype)))


def global_pool2d(x: Value, pooling_type: str, data_format: str) -> Value:
    """A pool with one window over the whole plane, whose sizes may be symbolic."""
    axes = tuple(_sliding(x, data_format, (1, 1), strides=(1, 1), paddings=(0, 0)).axes)
    if pooling_type == "avg":
        return reduce_mean(x, axes=axes, keepdim=True)
    if pooling_type != "max":
        raise unknown("pooling_type", pooling_type, ["avg", "max"])
    planes = x if axes == (2, 3) else transpose(x, order=(0, 3, 1, 2))
    return reshaped(first_maximum(planes), reduced_shape(x.shape, axes, True))


def winning_place(patches: Value, places: Value, beyond: Size, axes: Axes, keepdim: bool) -> Value:
    """The place of each window's last NaN, or else of its first maximum, as in torch's pooling.

    `places` numbers the elements of a window from 0, and all are less than `beyond`.
    """
    is_largest = equal(patches, reduce_max(patches, axes=axes, keepdim=True))
    ranks = select(is_nan(patches), ~places, select(is_largest, places, beyond))
    best = reduce_min(ranks, axes=axes, keepdim=keepdim)
    return maximum(best, ~best)


def _taps(window: Shape) -> Value:
    return reshaped(iota(size=product(window)), window)


def _winner(patches: Value, count: int, keepdim: bool) -> Value:
    window, axes = patches.shape[-count:], tuple(range(-count, 0))
    places = converted(
        _taps(window), torch.int32 if at_most(product(window), 2**30) else torch.int64
    )
    return converted(winning_place(patches, places, product(window), axes, keepdim), torch.int64)


def _first_maximum_gradient(dy: Value, y: Value, patches: Value, *, count: int) -> Value:
    winner = _winner(patches, count, keepdim=True)
    return select(equal(_taps(patches.shape[-count:]), winner), reshaped(dy, winner.shape), 0.0)


@composite(promote=False, gradient=_first_maximum_gradient)
def first_maximum(patches: Value, *, count: int = 2) -> Value:
    """The maximum over so many last axes. As in torch's pooling, a tie's gradient is not shared."""
    if not 0 < count <= patches.rank:
        raise ShapeError(f"{patches.type} has no {count} last axes")
    return reduce_max(patches, axes=tuple(range(-count, 0)))
