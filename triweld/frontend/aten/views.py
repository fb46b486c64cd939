"""Lowerings of ops that only move elements."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from triweld.frontend.aten.creation import filled
from triweld.frontend.aten.table import (
    Types,
    aten,
    axes_of,
    broadcastable,
    fitted,
    from_start,
    lowers,
    prims,
)
from triweld.graph.nodes import Value
from triweld.graph.ops import shaping
from triweld.graph.ops import views as v
from triweld.graph.ops.pointwise import converted, select
from triweld.graph.symbolic.expressions import Size, larger
from triweld.graph.symbolic.indexing import Axes, inverse_order, other_axes, picked, replaced
from triweld.graph.types import TensorType, as_axes, as_axis


@lowers(aten.view.default, aten.reshape, aten.squeeze, aten.unsqueeze)
@lowers(aten.alias, aten.detach, aten.lift_fresh, aten.view_copy.default, aten._reshape_copy)
@lowers(prims.squeeze, prims.split_dim, prims.collapse_view, prims.view_of, prims.reshape)
def reshape(out: TensorType, x: Value, *args: Any) -> Value:
    return v.reshaped(x, out.shape) if x.type.numel == out.numel else v.restate(x, shape=out.shape)


@lowers(aten.permute, aten.permute_copy, prims.transpose)
def permute(out: TensorType, x: Value, order: list[int]) -> Value:
    return v.transpose(x, order=list(order)) if x.rank else x


@lowers(aten.expand, aten.expand_copy)
def expand(out: TensorType, x: Value, *args: Any, **kwargs: Any) -> Value:
    return v.expanded(broadcastable(x, out.shape), out.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(out: TensorType, x: Value, shape: Any, axes: list[int]) -> Value:
    sizes = dict(zip(axes, x.shape))
    return expand(out, v.reshaped(x, tuple(sizes.get(axis, 1) for axis in range(len(shape)))))


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_axis(out: TensorType, x: Value, dim: int, start: Any, end: Any, step: Size) -> Value:
    # A slice that holds anything starts inside the axis, so only its lower end needs a bound.
    first = larger(from_start(start or 0, x.shape[dim]), 0)
    return v.narrow(x, axis=dim, start=first, length=out.shape[dim], step=step)


@lowers(aten.select.int, aten.select_copy.int)
def select_index(out: TensorType, x: Value, dim: int, index: Size) -> Value:
    return reshape(out, v.narrow(x, axis=dim, start=from_start(index, x.shape[dim]), length=1))


@lowers(aten.split_with_sizes, aten.split.Tensor)
def split(outs: Types, x: Value, sizes: Any, dim: int) -> list[Value]:
    lengths = [out.shape[dim] for out in outs]
    starts = itertools.accumulate(lengths, initial=0)
    return [v.narrow(x, axis=dim, start=start, length=n) for start, n in zip(starts, lengths)]


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(outs: Types, x: Value, dim: int) -> list[Value]:
    return [select_index(out, x, dim, index) for index, out in enumerate(outs)]


@lowers(aten.flip, prims.rev)
def flip(out: TensorType, x: Value, dims: list[int]) -> Value:
    return v.flip(x, axes=axes_of(x, dims)) if dims else x


@lowers(aten.unfold)
def unfold(out: TensorType, x: Value, dim: int, size: int, step: int) -> Value:
    if x.rank == 0 or size == 0:
        return filled(out, 0) if size == 0 else reshape(out, x)
    return v.windows(x, axis=dim, size=size, step=step)


@lowers(aten.cat.default, prims.cat)
def cat(out: TensorType, tensors: list[Value], dim: int) -> Value:
    axis = as_axis(dim, len(out.shape))
    parts = [
        fitted(converted(x, out.dtype), replaced(out.shape, axis, x.shape[axis]))
        for x in tensors
        if 0 not in x.shape
    ]
    return v.concat(*parts, axis=axis) if parts else filled(out, 0)


@lowers(aten.constant_pad_nd)
def pad(out: TensorType, x: Value, amounts: list[Size], value: Any) -> Value:
    if isinstance(value, Value):  # a number that changes from call to call
        inside = filled(TensorType(torch.bool, x.shape), True)
        fill = converted(value, x.dtype)
        return select(pad(out, inside, amounts, False), pad(out, x, amounts, 0), fill)
    pairs = [*zip(amounts[::2], amounts[1::2]), *[(0, 0)] * (x.rank - len(amounts) // 2)]
    return shaping.pad(
        x, paddings=[amount for pair in reversed(pairs) for amount in pair], value=value
    )


@lowers(aten.repeat)
def repeat(out: TensorType, x: Value, repeats: list[Size]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    spaced = v.reshaped(x, tuple(n for size in sizes for n in (1, size)))
    return reshape(out, v.expanded(spaced, tuple(n for pair in zip(repeats, sizes) for n in pair)))


@lowers(aten.slice_scatter)
def slice_scatter(
    out: TensorType, x: Value, patch: Value, dim: int, start: Any, end: Any, step: Size
) -> Value:
    axis = as_axis(dim, x.rank)
    patch = fitted(converted(patch, x.dtype), replaced(x.shape, axis, patch.shape[axis]))
    return v.overlay(
        x, patch, axis=axis, start=larger(from_start(start or 0, x.shape[axis]), 0), step=step
    )


@lowers(aten.select_scatter)
def select_scatter(out: TensorType, x: Value, patch: Value, dim: int, index: Size) -> Value:
    axis = as_axis(dim, x.rank)
    patch = reshape(TensorType(x.dtype, replaced(x.shape, axis, 1)), converted(patch, x.dtype))
    return v.overlay(x, patch, axis=axis, start=from_start(index, x.shape[axis]))


def _diagonal_slice(x: Value, offset: int, *dims: int) -> tuple[Value, Axes, dict[str, Size]]:
    """`x` with two axes moved last and flattened, that order, and the diagonal's slice there."""
    axes = as_axes(dims, x.rank)
    order, columns = other_axes(x.rank, axes) + axes, x.shape[axes[1]]
    flat_shape = (*picked(x.shape, order[:-2]), x.shape[axes[0]] * columns)
    span = {"axis": -1, "start": offset if offset >= 0 else -offset * columns, "step": columns + 1}
    return v.reshaped(v.transpose(x, order=order), flat_shape), order, span


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(out: TensorType, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    flat, _, span = _diagonal_slice(x, offset, dim1, dim2)
    return v.narrow(flat, length=out.shape[-1], **span)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    out: TensorType, x: Value, patch: Value, offset: int, dim1: int, dim2: int
) -> Value:
    flat, order, span = _diagonal_slice(x, offset, dim1, dim2)
    flat = v.overlay(
        flat, fitted(converted(patch, x.dtype), (*flat.shape[:-1], patch.shape[-1])), **span
    )
    return v.transpose(v.reshaped(flat, picked(x.shape, order)), order=inverse_order(order))
