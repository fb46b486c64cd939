"""Views: ops that only say where each element of the result comes from. None is a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from triweld.graph import limits
from triweld.graph.nodes import Node, Op, Read, Value
from triweld.graph.ops.creation import filled_like
from triweld.graph.symbolic.expressions import Size, at_most, exact_quotient, product
from triweld.graph.symbolic.indexing import (
    Axes,
    Index,
    Shape,
    broadcast_index,
    broadcast_shapes,
    inverse_order,
    picked,
    replaced,
    reshape_index,
)
from triweld.graph.types import TensorType, as_axes, as_shape, as_sizes
from triweld.support import torch_calls
from triweld.support.errors import DTypeError, ShapeError


class View(Op):
    """An index map: `source(at, x, **attrs)` is the index into `x` for the result's element `at`.

    A view that only rearranges elements also has the inverse map, `destination`.
    """

    def __init__(
        self,
        name: str,
        *,
        source: Callable[..., Any],
        destination: Callable[..., Index] | None = None,
        **rules: Any,
    ) -> None:
        super().__init__(name, **rules)
        self.source, self.destination = source, destination

    def reads(self, node: Node, at: Index) -> list[Read]:
        return [Read(node.operands[0], self.source(at, *node.operands, **node.attrs))]


class Patchwork(View):
    """A view of several operands. `source` lists reads; the first whose conditions hold wins."""

    def reads(self, node: Node, at: Index) -> list[Read]:
        possible = []
        for value, index, conditions in self.source(at, *node.operands, **node.attrs):
            if 0 in value.shape or any(at_most(condition, -1) for condition in conditions):
                continue
            open_conditions = tuple(c for c in conditions if not at_most(0, c))
            possible.append(Read(value, broadcast_index(index, value.shape), open_conditions))
            if not open_conditions:
                break
        return possible


def _with_shape(x: Value, *, shape: Shape) -> TensorType:
    return TensorType(x.dtype, shape)


def _assumed_type(x: Value, *, margins: Shape) -> TensorType:
    return x.type


def _resolve_reshape(x: Value, *, shape: Any) -> dict[str, Shape]:
    sizes = as_sizes(shape)
    if sizes.count(-1) > 1:
        raise ShapeError(f"cannot reshape {x.type} to {list(sizes)}: only one size can be -1")
    if -1 in sizes:
        missing = exact_quotient(x.type.numel, product(size for size in sizes if size != -1))
        if missing is None:
            raise ShapeError(f"cannot reshape {x.type} to {list(sizes)}: no size fits the -1")
        sizes = replaced(sizes, sizes.index(-1), missing)
    return {"shape": as_shape(sizes)}


def _reshape_type(x: Value, *, shape: Shape) -> TensorType:
    if product(shape) != x.type.numel:
        raise ShapeError(
            f"cannot reshape {x.type} to {list(shape)}: "
            f"{x.type.numel} elements would become {product(shape)}"
        )
    return TensorType(x.dtype, shape)


def _reshape_view(name: str, **rules: Any) -> View:
    return View(
        name,
        source=lambda at, x, *, shape: reshape_index(at, shape, x.shape),
        destination=lambda at, x, *, shape: reshape_index(at, x.shape, shape),
        reference=torch_calls.reshaped,
        gradient=lambda dy, y, x, *, shape: y.node.op(dy, shape=x.shape),
        **rules,
    )


def _transpose_type(x: Value, *, order: Axes) -> TensorType:
    if len(order) != x.rank:
        raise ShapeError(f"transpose needs an order of all {x.rank} axes, not {list(order)}")
    return TensorType(x.dtype, picked(x.shape, order))


def _broadcast_type(x: Value, *, shape: Shape) -> TensorType:
    if broadcast_shapes(x.shape, shape) != shape:
        raise ShapeError(f"cannot broadcast {x.type} to {list(shape)}")
    return TensorType(x.dtype, shape)


def _margins(x: Value, axis: int, start: Size, length: Size, step: Size) -> list[Size]:
    last = start + (length - 1) * step
    return [] if length == 0 else [start, length, step - 1, x.shape[axis] - 1 - last]


def _check_span(x: Value, axis: int, start: Size, length: Size, step: Size) -> None:
    if any(at_most(margin, -1) for margin in _margins(x, axis, start, length, step)):
        raise ShapeError(
            f"{length} elements from {start} in steps of {step} do not fit axis {axis} of {x.type}"
        )


def _narrow_type(x: Value, *, axis: int, start: Size, length: Size, step: Size = 1) -> TensorType:
    _check_span(x, axis, start, length, step)
    return TensorType(x.dtype, replaced(x.shape, axis, length))


def _flipped(at: Index, x: Value, *, axes: Axes) -> Index:
    return tuple(x.shape[axis] - 1 - i if axis in axes else i for axis, i in enumerate(at))


def _windows_type(x: Value, *, axis: int, size: int, step: int, dilation: int = 1) -> TensorType:
    room = x.shape[axis] - dilation * (size - 1) - 1
    if min(size, step, dilation) < 1 or at_most(room, -1):
        raise ShapeError(
            f"a window of {size} in steps of {step} does not fit axis {axis} of {x.type}"
        )
    return TensorType(x.dtype, (*replaced(x.shape, axis, room // step + 1), size))


def _windows_gradient(
    dy: Value, y: Value, x: Value, *, axis: int, size: int, step: int, dilation: int
) -> Value:
    limits.OPS.check(3 * size)
    zeros = filled_like(x, 0)
    taps = [narrow(dy, axis=x.rank, start=k, length=1) for k in range(size)]
    spread = [
        overlay(zeros, reshape(tap, shape=y.shape[:-1]), axis=axis, start=k * dilation, step=step)
        for k, tap in enumerate(taps)
    ]
    return sum(spread[1:], spread[0])


def _check_parts(name: str, parts: tuple[Value, ...], axis: int) -> None:
    for part in parts:
        if part.dtype != parts[0].dtype:
            raise DTypeError(f"{name} needs one dtype, not {parts[0].type} and {part.type}")
        if part.rank <= axis or replaced(part.shape, axis, 0) != replaced(parts[0].shape, axis, 0):
            raise ShapeError(
                f"{name} on axis {axis} needs the other axes equal, "
                f"not {parts[0].type} and {part.type}"
            )


def _concat_type(*parts: Value, axis: int) -> TensorType:
    _check_parts("concat", parts, axis)
    length = sum(part.shape[axis] for part in parts)
    return TensorType(parts[0].dtype, replaced(parts[0].shape, axis, length))


def _starts(parts: tuple[Value, ...], axis: int) -> Iterable[Size]:
    return itertools.accumulate((part.shape[axis] for part in parts), initial=0)


def _concat_source(at: Index, *parts: Value, axis: int) -> list[Read]:
    inside = [at[axis] - start for start in _starts(parts, axis)]
    return [
        Read(part, replaced(at, axis, i), (i, part.shape[axis] - 1 - i))
        for part, i in zip(parts, inside)
    ]


def _concat_gradient(dy: Value, y: Value, *parts: Value, axis: int) -> list[Value]:
    return [
        narrow(dy, axis=axis, start=start, length=part.shape[axis])
        for part, start in zip(parts, _starts(parts, axis))
    ]


def _overlay_type(x: Value, patch: Value, *, axis: int, start: Size, step: Size = 1) -> TensorType:
    _check_parts("overlay", (x, patch), axis)
    _check_span(x, axis, start, patch.shape[axis], step)
    return x.type


def _overlay_source(
    at: Index, x: Value, patch: Value, *, axis: int, start: Size, step: Size
) -> list[Read]:
    moved = at[axis] - start
    conditions = (moved, (patch.shape[axis] - 1) * step - moved, -(moved % step))
    return [Read(patch, replaced(at, axis, moved // step), conditions), Read(x, at)]


def _overlay(x: torch.Tensor, patch: torch.Tensor, **span: int) -> torch.Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    torch_calls.narrowed(result, length=patch.shape[span["axis"]], **span).copy_(patch)
    return result


reshape = _reshape_view("reshape", infer=_reshape_type, normalize=_resolve_reshape)
# A reshape between symbolic shapes that the caller knows to hold equally many elements.
restate = _reshape_view(
    "restate",
    infer=_with_shape,
    requires=lambda x, *, shape: [x.type.numel - product(shape), product(shape) - x.type.numel],
)
transpose: View = View(
    "transpose",
    infer=_transpose_type,
    normalize=lambda x, *, order: {"order": as_axes(order, x.rank)},
    source=lambda at, x, *, order: picked(at, inverse_order(order)),
    destination=lambda at, x, *, order: picked(at, order),
    reference=torch_calls.permuted,
    gradient=lambda dy, y, x, *, order: transpose(dy, order=inverse_order(order)),
)
broadcast_to = View(
    "broadcast_to",
    infer=_broadcast_type,
    source=lambda at, x, *, shape: broadcast_index(at, x.shape),
    reference=torch_calls.expanded,
    gradient=lambda dy, y, x, *, shape: dy,
)
narrow = View(
    "narrow",
    infer=_narrow_type,
    source=lambda at, x, *, axis, start, length, step: broadcast_index(
        replaced(at, axis, start + at[axis] * step), x.shape
    ),
    requires=_margins,
    reference=torch_calls.narrowed,
    gradient=lambda dy, y, x, *, length, **span: overlay(filled_like(x, 0), dy, **span),
)
flip: View = View(
    "flip",
    infer=lambda x, *, axes: x.type,
    source=_flipped,
    destination=_flipped,
    reference=lambda x, *, axes: x.flip(axes),
    gradient=lambda dy, y, x, *, axes: flip(dy, axes=axes),
)
# Sliding windows along `axis`; the position within a window becomes the last axis.
windows = View(
    "windows",
    infer=_windows_type,
    requires=lambda x, *, axis, size, step, dilation: [x.shape[axis] - dilation * (size - 1) - 1],
    source=lambda at, x, *, axis, size, step, dilation: replaced(
        at[:-1], axis, at[axis] * step + at[-1] * dilation
    ),
    reference=lambda x, *, axis, size, step, dilation: x.unfold(
        axis, dilation * (size - 1) + 1, step
    )[..., ::dilation],
    gradient=_windows_gradient,
)
concat = Patchwork(
    "concat",
    infer=_concat_type,
    source=_concat_source,
    reference=lambda *parts, axis: torch.cat(parts, axis),
    gradient=_concat_gradient,
)
# `x` with `patch` in place of the slice that `narrow` would take.
overlay: View = Patchwork(
    "overlay",
    infer=_overlay_type,
    source=_overlay_source,
    requires=lambda x, patch, **span: _margins(x, length=patch.shape[span["axis"]], **span),
    reference=_overlay,
    gradient=lambda dy, y, x, patch, **span: (
        overlay(dy, filled_like(patch, 0), **span),
        narrow(dy, length=patch.shape[span["axis"]], **span),
    ),
)
# The identity, in a program that holds only where none of these sizes is negative.
assume: View = View(
    "assume",
    infer=_assumed_type,
    source=lambda at, x, *, margins: at,
    destination=lambda at, x, *, margins: at,
    requires=lambda x, *, margins: margins,
    reference=torch_calls.unchanged,
    gradient=lambda dy, y, x, *, margins: dy,
)


def reshaped(x: Value, shape: Shape) -> Value:
    """`reshape`, unless there is nothing to do."""
    return x if x.shape == tuple(shape) else reshape(x, shape=shape)


def expanded(x: Value, shape: Shape) -> Value:
    """`broadcast_to`, unless there is nothing to do."""
    return x if x.shape == tuple(shape) else broadcast_to(x, shape=shape)


def with_an_axis(x: Value) -> Value:
    """`x`, or for a 0-d tensor a vector of one element, as torch takes it."""
    return x if x.weak else reshaped(x, x.shape or (1,))


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one of `rank` axes, ready to broadcast."""
    return reshaped(vector, replaced((1,) * rank, axis, vector.shape[0]))


def is_plain_view(value: Value) -> bool:
    """Whether `value` is a view of just one operand."""
    return value.node is not None and type(value.node.op) is View


def view_base(value: Value) -> Value:
    """The value that a chain of plain views starts from."""
    while value.node is not None and is_plain_view(value):
        value = value.node.operands[0]
    return value


def look_through_views(value: Value, at: Index) -> tuple[Value, Index]:
    """`view_base`, and the index into it."""
    while value.node is not None and isinstance(op := value.node.op, View) and is_plain_view(value):
        ((value, at, _),) = op.reads(value.node, at)
    return value, at
