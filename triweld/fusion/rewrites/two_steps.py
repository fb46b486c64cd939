"""A reduction or a scan, written as one over the parts of each row and one across them."""

from __future__ import annotations

import math
from typing import NamedTuple

from triweld.fusion.loops.parts import unflattened
from triweld.fusion.loops.reduction import reduction_extents
from triweld.fusion.memory.order import Digit
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import filled_like, iota
from triweld.graph.ops.reductions import (
    Cumulative,
    Reduce,
    positions,
    reduce_peak,
    reduce_prod,
    reduce_sum,
)
from triweld.graph.ops.shifted_sums import Shifted
from triweld.graph.ops.views import along, expanded, narrow, overlay, reshaped, transpose
from triweld.graph.scans import applied, associative_scan, combiner_of, scanned
from triweld.graph.symbolic.expressions import Size, product
from triweld.graph.symbolic.indexing import Shape, other_axes, replaced


class Split(NamedTuple):
    """The first step sees its operand as `[outer, parts, size, inner]`, and reduces `size`.

    The three lists are positions in `digits`, which has those of the rows and then of one row.
    """

    digits: list[Digit]
    outer: list[int]
    reduced: list[int]
    inner: list[int]  # these lie inside the reduced ones in memory
    parts: int = 1
    size: Size = 1
    is_interleaved: bool = False  # as `[outer, size, parts, inner]`, which widens a narrow `inner`

    def sizes(self, positions: list[int]) -> Shape:
        return tuple(self.digits[k].size for k in positions)


def reduced_in_parts(node: Node, split: Split, shifted: Shifted | None) -> Value:
    """A `shifted` sum is taken around each part's own maximum or mean, and moved afterwards."""
    op, steps = node.op, _Steps(node, split)
    assert isinstance(op, Reduce)
    if shifted is None:
        x = p.widen(node.operands[0])
        partial = steps.by_rows(steps.first(op, steps.parts_of(x, op.identity(x.dtype))))
    else:
        shift = reshaped(shifted.shift, (reduction_extents(node)[0], 1))
        partial = (_exponentials if shifted.is_exponential else _squares)(steps, shifted.x, shift)
    return reshaped(p.converted(op(partial, axes=1), node.result.dtype), node.result.shape)


def scanned_in_parts(node: Node, split: Split) -> Value:
    shape, axis = node.result.shape, node.attrs["axis"]
    parts = (_tuples_in_parts if node.op is associative_scan else _cumulative_parts)(node, split)
    flat = reshaped(parts, replaced(shape, axis, split.parts * split.size))
    return flat if flat.shape == shape else narrow(flat, axis=axis, start=0, length=shape[axis])


def _tuples_in_parts(node: Node, split: Split) -> Value:
    """With no reduction to give a part's total, that is the last element of its scan."""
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


class _Steps:
    def __init__(self, node: Node, split: Split) -> None:
        self.axes, self.split = node.attrs["axes"], split
        self.shape = tuple(
            product(split.sizes(x)) for x in (split.outer, split.reduced, split.inner)
        )
        self.cut = (split.size, split.parts) if split.is_interleaved else (split.parts, split.size)

    def parts_of(self, x: Value, padding: float) -> Value:
        split = self.split
        rows = transpose(x, order=other_axes(x.rank, self.axes) + self.axes)
        digits = reshaped(rows, tuple(digit.size for digit in split.digits))
        in_order = transpose(digits, order=(*split.outer, *split.reduced, *split.inner))
        return unflattened(reshaped(in_order, self.shape), 1, self.cut, padding)

    def first(self, op: Reduce, parts: Value) -> Value:
        return op(parts, axes=1 if self.split.is_interleaved else 2, keepdim=True)

    def by_rows(self, partial: Value) -> Value:
        """The first step's results as a matrix, with all those of one row side by side."""
        split = self.split
        shape = (*split.sizes(split.outer), split.parts, *split.sizes(split.inner))
        axes = [*split.outer, -1, *split.inner]
        kept = sorted(k for k in axes if k >= 0 and split.digits[k].loop == "x")
        order = [axes.index(k) for k in (*kept, *(k for k in axes if k not in kept))]
        moved = transpose(reshaped(partial, shape), order=order)
        sizes = moved.shape[: len(kept)], moved.shape[len(kept) :]
        return reshaped(moved, tuple(map(product, sizes)))


def _exponentials(steps: _Steps, x: Value, shift: Value) -> Value:
    parts = steps.parts_of(x, -math.inf)
    part_max = steps.first(reduce_peak, parts)
    finite_max = p.select(abs(part_max) < math.inf, part_max, 0.0)
    sums = steps.first(reduce_sum, p.exp(parts - finite_max))
    return steps.by_rows(sums) * p.exp(steps.by_rows(part_max) - shift)


def _squares(steps: _Steps, x: Value, mean: Value) -> Value:
    """Chan's formula: a part adds its own squared deviations, and those of its mean."""
    parts, length, split = steps.parts_of(x, 0), steps.shape[1], steps.split
    totals = steps.first(reduce_sum, parts)
    is_padded, part = product(steps.cut) != length, iota(size=split.parts)
    if split.is_interleaved:
        counts = p.quotient(length + split.parts - 1 - part, split.parts)
    else:
        counts = p.minimum(p.maximum(length - part * split.size, 0), split.size)
    counts = expanded(
        along(p.converted(counts, x.dtype), 1 + split.is_interleaved, 4), totals.shape
    )
    deviations = parts - totals / p.maximum(counts, 1)
    if is_padded:
        is_real = reshaped(iota(size=product(steps.cut)), (1, *steps.cut, 1)) < length
        deviations = p.select(is_real, deviations, 0.0)
    squares = steps.by_rows(steps.first(reduce_sum, deviations * deviations))
    counts = steps.by_rows(counts)
    gap = steps.by_rows(totals) / p.maximum(counts, 1) - mean
    return squares + counts * gap * gap
