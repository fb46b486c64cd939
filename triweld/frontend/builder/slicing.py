"""Python's slices and subscripts as views. A symbolic bound counts from the end only if it is
negative at every size. Otherwise it is clamped at 0, and a run at a size where Python would count
it from the end is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from triweld.graph.nodes import Value
from triweld.graph.ops.lookup import take
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.shaping import advanced_indices, as_position
from triweld.graph.ops.views import assume, expanded, flip, narrow, overlay, reshaped
from triweld.graph.symbolic.expressions import Expr, Size, at_most, ceil_divide, larger, smaller
from triweld.graph.types import as_axes, as_list, as_size, is_integer
from triweld.support.errors import ShapeError, TriweldError

# Exporters write "to the end" as the largest integer, which a symbolic size cannot be shown under.
_ENDLESS = 2**63 - 1


class Span(NamedTuple):
    """A slice of one axis. If it runs `backwards`, `start` counts from the axis's end."""

    axis: int
    start: Size
    length: Size
    step: int
    backwards: bool
    margins: tuple[Size, ...]  # it is Python's slice only where none is negative

    def taken_from(self, x: Value) -> Value:
        x = self._turned(self._checked(x))
        if self._covers(x):
            return x
        return narrow(x, axis=self.axis, start=self.start, length=self.length, step=self.step)

    def placed_in(self, x: Value, patch: Value) -> Value:
        if not self._covers(x):
            patch = overlay(
                self._turned(x), patch, axis=self.axis, start=self.start, step=self.step
            )
        return self._checked(self._turned(patch))

    def _checked(self, x: Value) -> Value:
        return assume(x, margins=self.margins) if self.margins else x

    def _turned(self, x: Value) -> Value:
        return flip(x, axes=self.axis) if self.backwards else x

    def _covers(self, x: Value) -> bool:
        return self.length == x.shape[self.axis]


def spans(x: Value, axes: Any, starts: Any, ends: Any, strides: Any) -> list[Span]:
    axes, starts, ends = map(as_list, (axes, starts, ends))
    steps = [] if strides is None else as_list(strides)
    if not len(axes) == len(starts) == len(ends) == len(steps or axes):
        raise ShapeError(
            f"each of the axes {axes} needs a start, an end and a stride, "
            f"not {starts}, {ends} and {strides}"
        )
    bounds = zip(as_axes(axes, x.rank), starts, ends, steps or [1] * len(axes))
    return [_span(x, *each) for each in bounds]


def assigned(x: Value, patch: Value, spans: Sequence[Span]) -> Value:
    """`x` with `patch` where the spans, which are on distinct axes, meet."""
    if not spans:
        return expanded(converted(patch, x.dtype), x.shape)
    first, *others = spans
    return first.placed_in(x, assigned(first.taken_from(x), patch, others))


def subscripted(x: Value, items: Sequence[Any]) -> Value:
    """`x[items]`. As in torch, integers are applied before tensors of indices."""
    shape: list[Size] = []
    indices: list[Value | None] = []
    axes = iter(range(x.rank))
    for item in _without_ellipsis(x, items):
        if item is None:
            shape.append(1)
        elif isinstance(item, Value):
            shape.append(x.shape[next(axes)])
        elif isinstance(item, slice):
            span = _span(x, next(axes), item.start, item.stop, item.step)
            x = span.taken_from(x)
            shape.append(span.length)
        elif is_integer(item) or isinstance(item, Expr):
            x = narrow(x, axis=(axis := next(axes)), start=as_position(item, x, axis), length=1)
            continue
        else:
            hint = "index with integers, slices, None, ... or a variable, such as constant([0, 2])"
            raise TriweldError(f"cannot index with {item!r}", hint=hint)
        indices.append(item if isinstance(item, Value) else None)
    x = reshaped(x, tuple(shape))
    if all(index is None for index in indices):
        return x
    return take(x, *advanced_indices(x, indices)[0], wrap=True)


def _without_ellipsis(x: Value, items: Sequence[Any]) -> list[Any]:
    used = sum(item is not None and item is not ... for item in items)
    dots = [k for k, item in enumerate(items) if item is ...] or [len(items)]
    if len(dots) > 1:
        raise ShapeError("a subscript can have only one ...")
    if used > x.rank:
        raise ShapeError(f"{used} indices are too many for {x.type}")
    return [*items[: dots[0]], *[slice(None)] * (x.rank - used), *items[dots[0] + 1 :]]


def _span(x: Value, axis: int, start: Any, end: Any, step: Any) -> Span:
    step, size = 1 if step is None else step, x.shape[axis]
    if not is_integer(step) or step == 0:
        raise ShapeError(f"a slice's step is an integer other than 0, not {step!r}")

    def from_the_front(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        bound = as_size(bound)
        is_from_end = at_most(bound, -1)
        if step < 0:
            bound, is_from_end = -1 - bound, not is_from_end
        if isinstance(bound, int) and abs(bound) >= _ENDLESS:
            return 0 if is_from_end else size
        return size + bound if is_from_end else bound

    # Clamped no more than needed, x[2:], x[1:-1] and x[:-2] get the same symbolic length.
    first, last = larger(from_the_front(start, 0), 0), smaller(from_the_front(end, size), size)
    length = ceil_divide(larger(last - first, 0), abs(int(step)))
    bounds = [as_size(bound) for bound in (start, end) if bound is not None]
    unsigned = [bound for bound in bounds if not (at_most(0, bound) or at_most(bound, -1))]
    margins = tuple(larger(bound, -size - bound - int(step < 0)) for bound in unsigned)
    return Span(axis, smaller(first, size), length, abs(int(step)), bool(step < 0), margins)
