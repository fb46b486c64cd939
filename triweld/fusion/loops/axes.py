"""Folds and matmuls as work on matrices: which axes count as rows, and which share a factor."""

from __future__ import annotations

from collections.abc import Hashable

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import contracted_size, matmul_reads
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import look_through_views
from triweld.graph.symbolic.expressions import Size, product, variable
from triweld.graph.symbolic.indexing import (
    Axes,
    Index,
    Shape,
    counter,
    flatten,
    inverse_order,
    other_axes,
    picked,
    unflatten,
)


def fold_axes(node: Node) -> Axes:
    return node.attrs["axes"] if "axes" in node.attrs else (node.attrs["axis"],)


def fold_extents(node: Node) -> tuple[Size, Size]:
    """The number of rows, and the length of each. Partial reductions visit a matrix by rows."""
    if isinstance(node.op, Partial):
        return node.operands[0].shape[0], node.operands[0].shape[1]
    shape, axes = node.operands[0].shape, fold_axes(node)
    return product(picked(shape, other_axes(len(shape), axes))), product(picked(shape, axes))


def is_over_last_axes(node: Node) -> bool:
    """Whether a fold's kernel visits the rows of its operand, as they lie if it is contiguous."""
    rank, axes = node.operands[0].rank, fold_axes(node)
    return isinstance(node.op, Partial) or axes == tuple(range(rank - len(axes), rank))


def share_a_factor(a: Node, b: Node) -> bool:
    is_alike = a.result.shape == b.result.shape and len(a.operands) == len(b.operands) == 2
    return is_alike and any(mine == other for mine, other in zip(factor_keys(a), factor_keys(b)))


def matrix_axes(node: Node) -> tuple[Shape, Shape, Shape]:
    """The sizes that `b`, `m` and `n` count. A batch with one right factor is just more rows."""
    *batch, rows, columns = node.result.shape
    if product(node.operands[1].shape[:-2]) == 1 and not node.attrs["transpose_x"]:
        return (), (*batch, rows), (columns,)
    return tuple(batch), (rows,), (columns,)


def summand_key(node: Node) -> Hashable | None:
    """Equal to one of `factor_keys` if `node` sums that factor over the contracted axis."""
    if node.op is not reduce_sum:
        return None
    rows, length = fold_extents(node)
    at = fold_index(node, variable("j", rows), variable("k", length))
    return _element_key(node.operands[0], at, rows, length)


def factor_keys(node: Node) -> list[Hashable]:
    """What identifies each factor as a matrix. A batch of products has no such keys."""
    batch, outer, inner = matrix_axes(node)
    rows, columns, length = product(outer), product(inner), contracted_size(node)
    if product(batch) != 1 or 0 in (rows, columns):
        return []
    at = (*[0] * len(batch), *unflatten(variable("j", rows), outer), counter("j", columns))
    left, right = matmul_reads(node, at, counter("k", length))
    return [_element_key(*left[:2], rows, length), _element_key(*right[:2], columns, length)]


def _element_key(value: Value, at: Index, *extents: Size) -> Hashable:
    base, index = look_through_views(value, at)
    return base, flatten(index, base.shape), extents


def fold_index(node: Node, row: Size, position: Size) -> Index:
    shape, axes = node.operands[0].shape, fold_axes(node)
    kept = other_axes(len(shape), axes)
    parts = unflatten(row, picked(shape, kept)) + unflatten(position, picked(shape, axes))
    return picked(parts, inverse_order(kept + axes))


def reduced_index(node: Node, at: Index) -> Index:
    axes = node.attrs["axes"]
    if node.attrs["keepdim"]:
        return tuple(0 if axis in axes else i for axis, i in enumerate(at))
    return picked(at, other_axes(len(at), axes))
