"""Lowerings of pooling, as reductions over windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from triweld.frontend.aten.creation import filled
from triweld.frontend.aten.table import Decline, Types, aten, fitted, lowers
from triweld.graph.autodiff import gradients
from triweld.graph.nodes import Value, as_value
from triweld.graph.ops import shaping
from triweld.graph.ops.creation import filled_like, iota
from triweld.graph.ops.lookup import take
from triweld.graph.ops.patches import Axis, covering_windows
from triweld.graph.ops.pointwise import equal, minimum, quotient, select, widen
from triweld.graph.ops.pooling import Sliding, winning_place
from triweld.graph.ops.reductions import reduce_max, reduce_sum
from triweld.graph.ops.views import along, narrow, reshaped
from triweld.graph.symbolic.expressions import Size, ceil_divide, product
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import TensorType

MOST_COVERING_WINDOWS = 9


def _sliding(x: Value, rank: int, *geometry: Any) -> Sliding:
    """The window for ATen's (kernel, stride, padding, dilation, ceil_mode)."""
    kernel, stride, padding, dilation, ceil_mode = geometry
    given = [
        [n] if isinstance(n, int) else list(n)
        for n in (kernel, stride or kernel, padding, dilation)
    ]
    if not all(isinstance(n, int) for amounts in given for n in amounts):
        raise Decline
    sizes, strides, paddings, dilations = (amounts * (rank // len(amounts)) for amounts in given)
    return Sliding(x.rank - rank, sizes, strides, paddings, dilations, ceil_mode)


def _gathered_from_windows(
    dout: Value, winners: Value, shape: Shape, sliding: Sliding
) -> Value | None:
    """Max pooling's gradient with no scatter, if few windows cover each element."""
    lists = sliding.sizes, sliding.strides, sliding.paddings, sliding.dilations
    attrs = dict(zip(("window", "strides", "paddings", "dilations"), map(tuple, lists)))
    taps, plane = [x.taps_in_a_phase for x in map(Axis, *lists)], shape[sliding.axes[0] :]
    if not isinstance(count := product(taps), int) or count > MOST_COVERING_WINDOWS:
        return None
    batch = (1,) * (len(plane) + 2 - len(shape))

    def by_tap(x: Value) -> list[Value]:
        windows = covering_windows(
            reshaped(x, batch + x.shape), shape=(*batch, *shape, *taps), **attrs
        )
        flat = reshaped(windows, (*shape, count))
        return [reshaped(narrow(flat, axis=-1, start=k, length=1), shape) for k in range(count)]

    own = reshaped(iota(size=product(plane)), plane)
    pairs = zip(by_tap(winners), by_tap(dout))
    return sum((select(equal(winner, own), widen(dy), 0) for winner, dy in pairs), as_value(0))


def _adaptive_windows(x: Value, plane: Shape) -> tuple[Value, Value, Value]:
    """The windows that take the last axes of `x` to the sizes `plane`, on new last axes.

    Windows differ in length, so short ones repeat their last element. Also gives which elements
    are no such repeats, and where each lies in the flattened plane of `x`.
    """
    first, rank = x.rank - len(plane), x.rank + len(plane)
    places = [along(iota(size=size), axis, rank) for axis, size in enumerate(x.shape[:first])]
    is_inside, flat = as_value(True), as_value(0)
    for axis, count in enumerate(plane, first):
        size = x.shape[axis]
        start, end = _window_ends(along(iota(size=count), axis, rank), size, count)
        place = start + along(iota(size=_longest_window(size, count)), axis + len(plane), rank)
        places.append(minimum(place, end - 1))
        is_inside, flat = is_inside & (place < end), flat * size + places[-1]
    return take(x, *places), is_inside, flat


def _window_ends(number: Value, size: Size, count: Size) -> tuple[Value, Value]:
    return quotient(number * size, count), quotient((number + 1) * size + (count - 1), count)


def _longest_window(size: Size, count: Size) -> Size:
    shared = math.gcd(size, count) if isinstance(size, int) and isinstance(count, int) else 1
    return ceil_divide(size + count - shared, count)


def _window_sums(x: Value, plane: Shape) -> Value:
    windows, is_inside, _ = _adaptive_windows(x, plane)
    return reduce_sum(select(is_inside, widen(windows), 0.0), axes=tuple(range(-len(plane), 0)))


def _window_volumes(source: Shape, plane: Shape) -> Value:
    volumes = as_value(1)
    for axis, (size, count) in enumerate(zip(source, plane, strict=True)):
        start, end = _window_ends(along(iota(size=count), axis, len(plane)), size, count)
        volumes = volumes * (end - start)
    return volumes


def _register_pooling(rank: int) -> None:
    def lowers_named(name: str) -> Callable[..., Any]:
        return lowers(getattr(aten, name.format(rank)).default)

    @lowers_named("max_pool{}d_with_indices")
    def max_pool(outs: Types, x: Value, *geometry: Any) -> tuple[Value, Value]:
        return _sliding(x, rank, *geometry).maximum(x)

    @lowers_named("adaptive_max_pool{}d")
    def adaptive_max_pool(outs: Types, x: Value, sizes: Any) -> list[Value]:
        if outs[0].numel == 0:
            return [filled(out, 0) for out in outs]
        windows, _, flat = _adaptive_windows(x, outs[0].shape[-rank:])
        axes = tuple(range(-rank, 0))
        largest = reduce_max(windows, axes=axes, keepdim=True)
        winner = winning_place(windows, flat, product(x.shape[-rank:]), axes, keepdim=False)
        return [reshaped(largest, outs[0].shape), winner]

    @lowers_named("max_pool{}d_with_indices_backward")
    def max_pool_backward(out: TensorType, dout: Value, x: Value, *rest: Any) -> Value:
        sliding, winners = _sliding(x, rank, *rest[:-1]), fitted(rest[-1], dout.shape)
        gathered = _gathered_from_windows(dout, winners, x.shape, sliding)
        return scattered_to_winners(out, dout, x, winners) if gathered is None else gathered

    @lowers_named("adaptive_max_pool{}d_backward")
    def scattered_to_winners(out: TensorType, dout: Value, x: Value, *rest: Any) -> Value:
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

    @lowers_named("_adaptive_avg_pool{}d")
    def adaptive_avg_pool(out: TensorType, x: Value, sizes: Any) -> Value:
        if out.numel == 0:
            return filled(out, 0)
        source, plane = x.shape[-rank:], out.shape[-rank:]
        return _window_sums(x, plane) / _window_volumes(source, plane)

    @lowers_named("_adaptive_avg_pool{}d_backward")
    def adaptive_avg_pool_backward(out: TensorType, dout: Value, x: Value) -> Value:
        """The gradient, as the pooling turned round: an element's windows form a window."""
        if dout.type.numel == 0:
            return filled(out, 0)
        source, plane = out.shape[-rank:], dout.shape[-rank:]
        return _window_sums(widen(dout) / _window_volumes(source, plane), source)


_register_pooling(2)
_register_pooling(3)
