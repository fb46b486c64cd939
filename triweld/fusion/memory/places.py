"""Places: views of a tensor that can be written through, since they name no element twice.

A scatter into a place is a scatter into the whole tensor, at indices that the views have mapped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from triweld.fusion.limits import LONGEST_VIEW_CHAIN
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import iota
from triweld.graph.ops.lookup import put, take, walked_positions
from triweld.graph.ops.views import (
    along,
    expanded,
    flip,
    is_plain_view,
    look_through_views,
    narrow,
    reshape,
    reshaped,
    transpose,
    view_base,
)
from triweld.graph.symbolic.expressions import Size, at_most, substitute, variables_of
from triweld.graph.symbolic.indexing import Index, Shape, counters, flatten, offset_of, picked

WRITABLE_VIEWS = (narrow, reshape, transpose, flip)


def views_in(value: Value) -> list[Node]:
    """The plain views that lead from `view_base` to the value."""
    views = []
    while value.node is not None and is_plain_view(value):
        views.append(value.node)
        value = value.node.operands[0]
    return views[::-1]


def viewed(x: Value, views: Iterable[Node]) -> Value:
    """`x` through those views. Reshapes and transposes merge, so that a round trip leaves none."""
    for view in views:
        earlier = x.made_by(view.op)
        if view.op is reshape:
            x = reshaped(earlier.operands[0] if earlier else x, view.result.shape)
        elif view.op is transpose and earlier:
            order, x = picked(earlier.attrs["order"], view.attrs["order"]), earlier.operands[0]
            x = x if order == tuple(range(x.rank)) else transpose(x, order=order)
        else:
            x = view.op(x, **view.attrs)
    return x


def undone(x: Value, views: Sequence[Node]) -> Value:
    """What these reshapes, transposes and flips would make `x` from."""
    for view in reversed(views):
        assert view.op.gradient is not None  # which for them is their inverse
        x = viewed(x, [view.op.gradient(x, view.result, *view.operands, **view.attrs).node])
    return x


def slice_under(assignment: Node, x: Value) -> Value:
    """The slice of `x` that an overlay would cover."""
    length = assignment.operands[1].shape[assignment.attrs["axis"]]
    return narrow(x, length=length, **assignment.attrs)


def is_shallow(place: Value) -> bool:
    """Whether its chain of views has room for the three that turn it into an index."""
    return len(views_in(place)) + 3 <= LONGEST_VIEW_CHAIN


def are_the_same_place(a: Value, b: Value) -> bool:
    """Whether two views of one tensor name the same elements in the same order."""
    at, shape = counters(a.shape), view_base(a).shape
    offsets = (flatten(look_through_views(x, at)[1], shape) for x in (a, b))
    return a.shape == b.shape and len(set(offsets)) == 1


def start_of(view: Value, strides: Shape) -> Size | None:
    """Where a view begins in its base, if it has these strides when that is dense."""
    at = counters(view.shape)
    base, index = look_through_views(view, at)
    start = flatten(index, base.shape) - offset_of(at, strides)
    return None if variables_of([start]) else start


def assigned(x: Value, place: Value, new: Value) -> Value:
    """`x` with `new` in a place, which is a view of any tensor of its shape."""
    at = counters(place.shape)
    indices = []
    for axis, (i, size) in enumerate(zip(look_through_views(place, at)[1], x.shape)):
        index = _counted(i, size, at, place.shape)
        indices.append(_positions(place, axis) if index is None else index)
    return put(x, new, *indices)


def scattered(x: Value, place: Value, scatter: Node) -> Value:
    """`x` with a `put` done in a place. Its indices are still checked against that place."""
    _, updates, *given = scatter.operands
    if not is_plain_view(place):
        return scatter.with_operands([x, updates, *given]).result
    (at, walked), free = walked_positions(scatter), counters(place.shape, "loaded")
    loaded = {axis: free[axis] for axis, i in enumerate(walked) if i is None}
    inside = [loaded[axis] if i is None else i for axis, i in enumerate(walked)]
    indices: list[Value | None] = []
    for i, size in zip(look_through_views(place, tuple(inside))[1], x.shape):
        same = [k for k in loaded if (loaded[k], place.shape[k]) == (i, size)]
        indices.append(given[same[0]] if same else _counted(i, size, at, updates.shape))
        if same:
            del loaded[same[0]]
    if loaded and None not in indices:
        indices[0] = None  # a gather checks the indices that nothing else would read
    found = [
        take(_positions(place, axis), *given, wrap=scatter.attrs["wrap"]) if i is None else i
        for axis, i in enumerate(indices)
    ]
    return put(x, updates, *found, **scatter.attrs)


def _counted(position: Size, size: Size, at: Index, shape: Shape) -> Value | None:
    """An index tensor for a position that is fixed, or that rises evenly with one of `at`."""
    if 0 in shape or size == 0:
        return None  # an empty view may begin outside the tensor
    start = substitute(position, dict.fromkeys(variables_of([position]), 0))
    if position == start:
        return reshaped(narrow(iota(size=size), axis=0, start=start, length=1), ())
    step = substitute(position, dict.fromkeys(variables_of([position]), 1)) - start
    for axis, i in enumerate(at):
        if position == start + step * i and at_most(1, step):
            span = narrow(iota(size=size), axis=0, start=start, length=shape[axis], step=step)
            return along(span, axis, len(shape))
    return None


def _positions(place: Value, axis: int) -> Value:
    """For each element of a place, where it lies along an axis of the whole tensor."""
    shape = view_base(place).shape
    return viewed(expanded(along(iota(size=shape[axis]), axis, len(shape)), shape), views_in(place))
