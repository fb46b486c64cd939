"""A reduction or a scan, written as one over the parts of each row and one across them."""

from __future__ import annotations

import math
from typing import NamedTuple

from triweld.fusion.loops.parts import as_result, unflattened
from triweld.fusion.loops.reduction import reduction_extents
from triweld.fusion.memory.order import Subloop
from triweld.fusion.rewrites.merging import Parts
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import filled_like, iota
from triweld.graph.ops.reductions import (
    Cumulative,
    Reduce,
    positions,
    reduce_prod,
    reduce_sum,
)
from triweld.graph.ops.shifted_sums import Shifted
from triweld.graph.ops.views import along, expanded, narrow, overlay, reshaped, transpose
from triweld.graph.scans import applied, associative_scan, combiner_of, scanned
from triweld.graph.symbolic.expressions import Size, product
from triweld.graph.symbolic.indexing import Shape, other_axes, replaced


class Split(NamedTuple):
    """How to cut rows. The first step sees `[outer, parts, size, inner]`, and reduces `size`.

    The three lists are positions in `subloops`, which has those of the rows and then of one row.
    """

    subloops: list[Subloop]
    outer: list[int]
    reduced: list[int]
    inner: list[int]  # these lie inside the reduced ones in memory
    parts: int = 1
    size: Size = 1
    is_interleaved: bool = False  # as `[outer, size, parts, inner]`, which widens a narrow `inner`

    def sizes(self, positions: list[int]) -> Shape:
        return tuple(self.subloops[k].size for k in positions)


def reduced_in_parts(node: Node, split: Split, shifted: Shifted | None) -> Value:
    """The reduction in two steps. A `shifted` sum begins around each part's maximum or mean."""
    op, steps = node.op, _Steps(node, split)
    assert isinstance(op, Reduce)
    if shifted is None:
        x = p.widen(node.operands[0])
        partial = steps.by_rows(steps.reduced(op, steps.parts_of(x, op.identity(x.dtype))))
    else:
        shift = reshaped(shifted.shift, (reduction_extents(node)[0], 1))
        if shifted.is_exponential:
            partial = steps.exponentials(steps.parts_of(shifted.x, -math.inf), shift)
        else:
            partial = steps.squares(steps.parts_of(shifted.x, 0), shift)
    return as_result(op(partial, axes=1), node)


def scanned_in_parts(node: Node, split: Split) -> Value:
    shape, axis = node.result.shape, node.attrs["axis"]
    parts = (_tuples_in_parts if node.op is associative_scan else _cumulative_parts)(node, split)
    flat = reshaped(parts, replaced(shape, axis, split.parts * split.size))
    return flat if flat.shape == shape else narrow(flat, axis=axis, start=0, length=shape[axis])


def _tuples_in_parts(node: Node, split: Split) -> Value:
    """A scan of tuples in two steps. A part's total is the last element of its own scan."""
    combine, axis, result = (node.attrs[name] for name in ("combine", "axis", "result"))
    parts = [unflattened(x, axis, (split.parts, split.size), 0) for x in node.operands]
    within = scanned(parts, combine, axis + 1)
    totals = [narrow(x, axis=axis + 1, start=split.size - 1, length=1) for x in within]
    before = [
        overlay(x, narrow(x, axis=axis, start=0, length=split.parts - 1), axis=axis, start=1)
        for x in scanned(totals, combine, axis)
    ]
    combined = applied(combiner_of(node), [*before, *within])[result]
    return p.select(positions(within[0], axis) > 0, combined, within[result])


def _cumulative_parts(node: Node, split: Split) -> Value:
    op, x, axis = node.op, p.widen(node.operands[0]), node.attrs["axis"]
    assert isinstance(op, Cumulative)
    identity, reduce = op.identity(x.dtype), reduce_sum if op.combine is p.add else reduce_prod
    parts = unflattened(x, axis, (split.parts, split.size), identity)
    through = op(reduce(parts, axes=axis + 1, keepdim=True), axis=axis)
    earlier = narrow(through, axis=axis, start=0, length=split.parts - 1)
    before = overlay(filled_like(through, identity), earlier, axis=axis, start=1)
    return p.converted(op.combine(before, op(parts, axis=axis + 1)), node.result.dtype)


class _Steps(Parts):
    """The parts of a `Split`, which are an axis of their own."""

    def __init__(self, node: Node, split: Split) -> None:
        self.axes, self.split = node.attrs["axes"], split
        self.shape = tuple(
            product(split.sizes(x)) for x in (split.outer, split.reduced, split.inner)
        )
        self.cut = (split.size, split.parts) if split.is_interleaved else (split.parts, split.size)

    def parts_of(self, x: Value, padding: float) -> Value:
        split = self.split
        rows = transpose(x, order=other_axes(x.rank, self.axes) + self.axes)
        nested = reshaped(rows, tuple(each.size for each in split.subloops))
        in_order = transpose(nested, order=(*split.outer, *split.reduced, *split.inner))
        return unflattened(reshaped(in_order, self.shape), 1, self.cut, padding)

    def reduced(self, op: Reduce, x: Value) -> Value:
        return op(x, axes=1 if self.split.is_interleaved else 2, keepdim=True)

    def counts(self, partial: Value) -> Value:
        split, length, part = self.split, self.shape[1], iota(size=self.split.parts)
        if split.is_interleaved:
            counts = p.quotient(length + split.parts - 1 - part, split.parts)
        else:
            counts = p.minimum(p.maximum(length - part * split.size, 0), split.size)
        counts = along(p.converted(counts, partial.dtype), 1 + split.is_interleaved, 4)
        return expanded(counts, partial.shape)

    def means(self, totals: Value, counts: Value) -> Value:
        return totals / p.maximum(counts, 1)  # a part may be only padding

    def without_padding(self, x: Value) -> Value:
        length, padded = self.shape[1], product(self.cut)
        if padded == length:
            return x
        return p.select(reshaped(iota(size=padded), (1, *self.cut, 1)) < length, x, 0.0)

    def by_rows(self, partial: Value) -> Value:
        split = self.split
        shape = (*split.sizes(split.outer), split.parts, *split.sizes(split.inner))
        axes = [*split.outer, -1, *split.inner]
        kept = sorted(k for k in axes if k >= 0 and split.subloops[k].loop == "x")
        order = [axes.index(k) for k in (*kept, *(k for k in axes if k not in kept))]
        moved = transpose(reshaped(partial, shape), order=order)
        sizes = moved.shape[: len(kept)], moved.shape[len(kept) :]
        return reshaped(moved, tuple(map(product, sizes)))
