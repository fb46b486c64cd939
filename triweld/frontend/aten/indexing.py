"""Lowerings of ops that read or write at positions given by tensors."""

from __future__ import annotations

from typing import Any

import torch

from triweld.frontend.aten.creation import filled
from triweld.frontend.aten.scatters import reduce_at
from triweld.frontend.aten.table import Decline, aten, broadcastable, lowers, wide
from triweld.frontend.aten.views import reshape
from triweld.graph.nodes import Value, as_value, promoted_dtype
from triweld.graph.ops import shaping
from triweld.graph.ops.creation import fill_constant, filled_like, iota
from triweld.graph.ops.lookup import put, put_add, take
from triweld.graph.ops.pointwise import (
    converted,
    equal,
    fmod,
    maximum,
    minimum,
    quotient,
    select,
    widen,
)
from triweld.graph.ops.reductions import cumsum, positions, reduce_sum
from triweld.graph.ops.statistics import reduce_any
from triweld.graph.ops.views import concat, expanded, narrow, reshaped, with_an_axis
from triweld.graph.symbolic.expressions import Size, at_most, product
from triweld.graph.types import TensorType

_MASKS = (torch.bool, torch.uint8)
_MOST_COMPARISONS = 1024  # for each element of `isin`; beyond that, sorting is faster
_MOST_SEARCHES = 1024  # in `nonzero_static`; beyond that, torch's one pass is faster


@lowers(aten.embedding.default)
def embedding(out: TensorType, table: Value, ids: Value, *for_the_backward: Any) -> Value:
    return shaping.index_select(table, ids, axis=0)


@lowers(aten.index_select.default)
def index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    return reshape(out, shaping.index_select(with_an_axis(x), index, axis=dim))


@lowers(aten.gather.default)
def gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in out.shape:
        return filled_like(index, 0)
    return reshape(out, shaping.gather(with_an_axis(x), with_an_axis(index), axis=dim))


def _positions(x: Value, indices: list[Value | None]) -> tuple[list[Value], tuple[Size, ...]]:
    given = [index for index in indices if index is not None]
    if not given or any(index.dtype in _MASKS for index in given):
        raise Decline
    rank = max(index.rank for index in given)
    padded = [(1,) * (rank - index.rank) + index.shape for index in given]
    block = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))
    return shaping.advanced_indices(
        x, [i if i is None else broadcastable(i, block) for i in indices]
    )


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(out: TensorType, x: Value, indices: list[Value | None]) -> Value:
    return take(x, *_positions(x, indices)[0], wrap=True)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    out: TensorType, x: Value, indices: list[Value | None], new: Value, accumulate: bool
) -> Value:
    new = converted(new, x.dtype)
    *skipped, last = indices
    if last is not None and last.dtype in _MASKS and all(i is None for i in skipped):
        axis, after = len(skipped), x.rank - len(skipped) - last.rank
        sizes = ((1,) * (x.rank + 1) + new.shape)[-(axis + 1 + after) :]
        shape = sizes[:axis] + (1,) * last.rank + sizes[axis + 1 :]
        fits = all(n in (1, size) for n, size in zip(shape, x.shape))
        if not fits or product(shape) != new.type.numel:  # it differs among the mask's places
            raise Decline
        mask = reshaped(converted(last, torch.bool), last.shape + (1,) * after)
        mask, new = broadcastable(mask, x.shape), reshaped(new, shape)
        return select(mask, x + new if accumulate else new, x)
    places, shape = _positions(x, indices)
    new = expanded(
        broadcastable(reshaped(new, new.shape[max(new.rank - len(shape), 0) :]), shape), shape
    )
    return (put_add if accumulate else put)(x, new, *places, wrap=True)


def _slices(x: Value, dim: int, index: Value) -> tuple[Value, list[Value], tuple[Size, ...]]:
    """`x` with an axis, and the positions and the shape of the slices that `index` picks."""
    x, index = with_an_axis(x), with_an_axis(index)
    return x, *shaping.advanced_indices(x, [*[None] * (dim % x.rank), index])


# torch decomposes these two into `index_put`, which takes the negative indices that they refuse.
@lowers(aten.index_add.default)
def index_add(
    out: TensorType, x: Value, dim: int, index: Value, new: Value, alpha: Any = 1
) -> Value:
    x, places, shape = _slices(x, dim, index)
    new = reshape(TensorType(x.dtype, shape), new)
    new = new if alpha == 1 else widen(new) * wide(alpha, x.dtype)
    return reshape(out, put_add(x, new, *places))


@lowers(aten.index_copy.default)
def index_copy(out: TensorType, x: Value, dim: int, index: Value, new: Value) -> Value:
    x, places, shape = _slices(x, dim, index)
    return reshape(out, put(x, reshape(TensorType(x.dtype, shape), new), *places))


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(out: TensorType, x: Value, dim: int, index: Value, new: Any) -> Value:
    x, places, shape = _slices(x, dim, index)
    fills = expanded(converted(as_value(new), x.dtype), shape)
    return reshape(out, put(x, fills, *places, wrap=True))


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    out: TensorType, x: Value, dim: int, index: Value, new: Any, reduce: str | None = None
) -> Value:
    if reduce == "multiply":
        return scatter_reduce(out, x, dim, index, new, "prod")
    if 0 in index.shape:
        return x
    operands = map(with_an_axis, (x, index, as_value(new)))
    return reshape(out, shaping.scatter(*operands, axis=dim, add=reduce == "add"))


@lowers(aten.scatter_add.default)
def scatter_add(out: TensorType, x: Value, dim: int, index: Value, new: Value) -> Value:
    return scatter(out, x, dim, index, new, "add")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    out: TensorType,
    x: Value,
    dim: int,
    index: Value,
    new: Any,
    reduce: str,
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    x, index, new = map(with_an_axis, (x, index, as_value(new)))
    new, places = shaping.aligned_updates(x, index, new, dim % x.rank)
    return reshape(out, reduce_at(x, new, places, reduce, include_self))


@lowers(aten.index_reduce.default)
def index_reduce(
    out: TensorType, x: Value, dim: int, index: Value, new: Value, reduce: str, **options: bool
) -> Value:
    x, places, shape = _slices(x, dim, index)
    new = reshape(TensorType(x.dtype, shape), new)
    return reshape(out, reduce_at(x, new, places, reduce, **options))


@lowers(aten.put.default)
def put_flat(out: TensorType, x: Value, index: Value, new: Value, accumulate: bool) -> Value:
    flat, new = reshaped(x, (x.type.numel,)), reshape(TensorType(x.dtype, index.shape), new)
    return reshaped((put_add if accumulate else put)(flat, new, index, wrap=True), x.shape)


def _places_in_source(mask: Value) -> Value:
    """Each true element's rank among the true ones, from 1, and 0 for the others."""
    rows = reshaped(mask, (product(mask.shape[:-1]), product(mask.shape[-1:])))
    totals = reduce_sum(rows, axes=1, keepdim=True)
    counts = cumsum(totals, axis=0) - totals + cumsum(rows, axis=1)
    return select(mask, reshaped(counts, mask.shape), 0)


@lowers(aten.masked_scatter.default)
def masked_scatter(out: TensorType, x: Value, mask: Value, source: Value) -> Value:
    mask = expanded(broadcastable(mask, out.shape), out.shape)
    # A spare element in front serves the places that take nothing, even from an empty source.
    padded = shaping.pad(reshaped(source, (source.type.numel,)), paddings=(1, 0))
    return select(mask, take(padded, _places_in_source(mask)), broadcastable(x, out.shape))


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(out: TensorType, dout: Value, mask: Value, shape: Any) -> Value:
    mask = expanded(broadcastable(mask, dout.shape), dout.shape)
    zeros = fill_constant(shape=(out.numel + 1,), value=0, dtype=dout.dtype)
    # The places that took nothing meet in a spare element, so they all write the same.
    padded = put(zeros, select(mask, dout, 0), _places_in_source(mask))
    return reshaped(narrow(padded, axis=0, start=1, length=out.numel), out.shape)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward)
@lowers(aten.replication_pad3d_backward)
def replication_pad_backward(out: TensorType, dout: Value, x: Value, amounts: list[Size]) -> Value:
    places = [positions(dout, axis) for axis in range(dout.rank)]
    for k, before in enumerate(amounts[::2]):
        places[~k] = minimum(maximum(places[~k] - before, 0), x.shape[~k] - 1)
    return put_add(filled_like(x, 0), dout, *places)


@lowers(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(out: TensorType, x: Any, members: Any, invert: bool = False, **_: Any) -> Value:
    x, members = as_value(x), as_value(members)
    if not at_most(members.type.numel, _MOST_COMPARISONS):
        raise Decline
    dtype = promoted_dtype([x, members])
    x, members = converted(x, dtype), converted(members, dtype)
    hits = equal(reshaped(x, (*x.shape, 1)), reshaped(members, (members.type.numel,)))
    return ~reduce_any(hits, axes=-1) if invert else reduce_any(hits, axes=-1)


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(out: TensorType, rows: Value, x: Any, sorter: Any = None, **options: Any) -> Value:
    """Eager's bisection, unrolled. So it needs a fixed length."""
    x, length, side = as_value(x), rows.shape[-1], options.get("side")
    if not isinstance(length, int) or side not in (None, "left", "right"):
        raise Decline
    dtype, is_right = promoted_dtype([rows, x]), options.get("right") or side == "right"
    rows = rows if sorter is None else shaping.gather(rows, sorter, axis=-1)
    x, batch = converted(x, dtype), [positions(x, axis) for axis in range(rows.rank - 1)]
    low, high = (fill_constant(shape=out.shape, value=n, dtype=torch.int64) for n in (0, length))
    for _ in range(length.bit_length()):
        middle = (low + high) >> 1
        pivot = converted(take(rows, *batch, minimum(middle, length - 1)), dtype)
        is_left = (pivot > x if is_right else pivot >= x) | equal(low, high)
        low, high = select(is_left, low, middle + 1), select(is_left, middle, high)
    return low


@lowers(aten.nonzero_static.default)
def nonzero_static(out: TensorType, x: Value, size: Size, fill_value: int = -1) -> Value:
    """Each place is found by a search in the running count of nonzero elements."""
    if 0 in (out.numel, length := x.type.numel):
        return filled(out, fill_value)
    if not at_most(size, _MOST_SEARCHES):
        raise Decline
    counts = cumsum(reshaped(converted(x, torch.bool), (length,)), axis=0)
    ranks = reshaped(iota(size=size), (size, 1))
    found = searchsorted(ranks.type, counts, ranks, right=True)
    places = (fmod(quotient(found, product(x.shape[k + 1 :])), n) for k, n in enumerate(x.shape))
    return select(found < length, concat(*places, axis=1), fill_value)
