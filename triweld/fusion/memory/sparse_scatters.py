"""Scatters that are spelt as ops on a whole tensor, as puts that touch only a few elements of it.

One with a single place in each row is a select. One that adds in a dtype with no atomic addition
widens the tensor and rounds it again.
"""

from __future__ import annotations

from collections.abc import Collection

from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import iota
from triweld.graph.ops.lookup import put, take, walked_position, walked_positions
from triweld.graph.ops.pointwise import add, cast, converted, equal, select
from triweld.graph.ops.reductions import positions, reduce_sum
from triweld.graph.ops.views import expanded, is_plain_view, overlay, reshaped, transpose
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, product
from triweld.graph.symbolic.indexing import (
    broadcast_index,
    counters,
    inverse_order,
    other_axes,
    picked,
)
from triweld.graph.types import TensorType

SHORTEST_ROW = 16  # a shorter one shares its cache lines with the element that is written


def scatters_as_puts(program: Program, inputs: Collection[Value], model: TimeModel) -> Program:
    """Make puts of the scatters into those inputs, or into views and updates of them."""
    versions = set(inputs)

    def visit(node: Node) -> Value | None:
        result = None
        if node.op is cast and (found := _widened_addition(node)) and found[0] in versions:
            result = _added(*found, model)
        elif node.op is select and node.operands[2] in versions:
            result = _chosen(node, model)
        elif node.op in (put, overlay) or (node.results and is_plain_view(node.result)):
            versions.update(node.results if node.operands[0] in versions else ())
        versions.update(() if result is None else [result])
        return result

    return program.rebuild(visit) if inputs else program


def _chosen(choice: Node, model: TimeModel) -> Value | None:
    """The put for what `scatter` makes of one place in each row."""
    mask, new, x = choice.operands
    if (test := mask.made_by(equal)) is None or mask.shape != x.shape:
        return None
    counted, index = test.operands
    check = index.made_by(take)  # which makes an index out of range an error
    axes = [k for k, (a, b) in enumerate(zip(index.shape, x.shape)) if a != b]
    if check is None or not check.operands[0].made_by(iota) or index.rank != x.rank or not axes:
        return None
    at, size = counters(x.shape), x.shape[axes[0]]
    position = walked_position(counted, broadcast_index(at, counted.shape), size)
    is_a_scatter = not axes[1:] and position == at[axes[0]] and check.operands[0].shape == (size,)
    if not is_a_scatter or model.guess(size) < SHORTEST_ROW:
        return None
    indices = [index if k in axes else positions(index, k) for k in range(x.rank)]
    if (total := new.made_by(add)) is not None and total.operands[0] is x:
        new = take(x, *indices) + total.operands[1]
    return put(x, new, *indices) if new.type == TensorType(x.dtype, index.shape) else None


def _widened_addition(rounding: Node) -> tuple[Value, Node] | None:
    """The tensor and the put of what `put_add` makes."""
    scatter = rounding.operands[0].made_by(put)
    widening = scatter.operands[0].made_by(cast) if scatter and scatter.attrs["add"] else None
    if scatter is None or widening is None or widening.operands[0].type != rounding.result.type:
        return None
    return widening.operands[0], scatter


def _added(x: Value, scatter: Node, model: TimeModel) -> Value | None:
    """The put with no atomics. Updates that meet are found pairwise, and write the same total."""
    (_, updates, *indices), wrap = scatter.operands, scatter.attrs["wrap"]
    at, walked = walked_positions(scatter)
    apart = tuple(axis for axis, i in enumerate(at) if i in walked)
    order = apart + other_axes(updates.rank, apart)
    outer, count = picked(updates.shape, apart), product(picked(updates.shape, order[len(apart) :]))
    if model.guess(count * updates.type.numel) > model.guess(x.type.numel):
        return None

    def in_rows(value: Value, *last: Size) -> Value:
        return reshaped(transpose(expanded(value, updates.shape), order=order), (*outer, *last))

    shared = in_rows(updates, 1, count)
    for index, size in zip(indices, x.shape):
        index = select(index < 0, index + size, index) if wrap else index
        shared = select(equal(in_rows(index, count, 1), in_rows(index, 1, count)), shared, 0)
    totals = reshaped(reduce_sum(shared, axes=-1), picked(updates.shape, order))
    old = converted(take(x, *indices, wrap=wrap), updates.dtype)
    new = old + converted(transpose(totals, order=inverse_order(order)), updates.dtype)
    return put(x, converted(new, x.dtype), *indices, wrap=wrap)
