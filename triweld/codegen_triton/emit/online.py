"""Sums around a row's maximum or mean, in the same loop that finds it.

A loop sums around what it has seen so far, and moves the sum afterwards. For the parts of a row
that different programs take, `fusion/rewrites/merging.py` does the same.
"""

from __future__ import annotations

import math

import torch

from triweld.codegen_triton.emit.reducer import Reducer, combined
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.codegen_triton.emit.writer import loops_of
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.pointwise import add, exp, maximum
from triweld.graph.ops.shifted_sums import Shifted
from triweld.graph.symbolic.indexing import broadcast_index


class OnlineSoftmax:
    """The running maximum of each row, and the exponentials around it."""

    def __init__(self, reducer: Reducer, node: Node, dtype: torch.dtype) -> None:
        self.reducer, self.lowest = reducer, constant(-math.inf, dtype)
        self.row_max = reducer.carried((node, "max"), self.lowest, reducer.rows)

    def step(self, x: Term) -> tuple[Term, Term]:
        """Take in a tile. Gives its weights, and the factor that rescales all earlier ones."""
        reducer, assign, dtype = self.reducer, self.reducer.writer.assign, self.lowest.dtype
        tile = reducer.padded(x, self.lowest, 1)
        raised = combined(maximum, self.row_max, reducer.reduced(maximum, tile, 1))
        new_max = assign(raised, dtype, reducer.tile, "row_max").code
        # An infinite maximum would give `inf - inf`.
        finite = f'tl.where(tl.abs({new_max}) < float("inf"), {new_max}, 0)'
        shift = assign(finite, dtype, reducer.tile, "shift")
        weights, rescaling = self._exp(tile, shift), self.rescaling(shift)
        reducer.update(self.row_max, new_max)
        return weights, rescaling

    def rescaling(self, shift: Term) -> Term:
        """The factor that moves the weights so far to around `shift`."""
        return self._exp(self.row_max, convert(shift, self.lowest.dtype))

    def _exp(self, x: Term, shift: Term) -> Term:
        code = self.reducer.spelling(exp, x.dtype, True).format(f"({x.code} - {shift.code})")
        return self.reducer.writer.assign(code, x.dtype, loops_of([x, shift]))


def accumulate_online(reducer: Reducer, node: Node, shifted: Shifted) -> None:
    """Write one step of a shifted sum."""
    x = convert(reducer.value(shifted.x, reducer.reads[node]), shifted.x.dtype)
    if not shifted.is_exponential:
        _welford_step(reducer, node, x, shifted.mask)
        return
    # Each lane has its own sum. They share the row's maximum, so an element takes one `exp`.
    softmax = OnlineSoftmax(reducer, node, x.dtype)
    total = reducer.carried(node, constant(0, x.dtype), reducer.tile)
    weights, rescaling = softmax.step(x)
    # After an infinity the factor is infinite too, and would make NaN of a lane's zero.
    reducer.update(total, f"{total.code} * tl.minimum({rescaling.code}, 1.0) + {weights.code}")


def finish_online(reducer: Reducer, node: Node, shifted: Shifted) -> None:
    """After the loop, move the sum to around its true shift."""
    assign, total = reducer.writer.assign, reducer.accumulators[node]
    dtype, tile = total.dtype, reducer.tile
    shift = reducer.value(shifted.shift, broadcast_index(reducer.reads[node], shifted.shift.shape))
    if shifted.is_exponential:
        rescaling = OnlineSoftmax(reducer, node, dtype).rescaling(shift)
        code = f"{reducer.reduced(add, total, 1).code} * {rescaling.code}"
        reducer.define(node, assign(code, dtype, reducer.rows))
        return
    # Chan's formula merges the lanes.
    count, mean = (reducer.accumulators[node, name].code for name in ("count", "mean"))
    gap = assign(f"tl.where({count} > 0, {mean} - {shift.code}, 0)", dtype, tile).code
    reducer.finish(node, assign(f"{total.code} + {count} * {gap} * {gap}", dtype, tile))


def _welford_step(reducer: Reducer, node: Node, x: Term, mask: Value | None) -> None:
    """Welford's method: each lane keeps a count, a mean, and squared deviations from that mean."""
    writer, zero, tile = reducer.writer, constant(0, x.dtype), reducer.tile
    masks = writer.loop_masks("r")
    if mask is not None:
        masks.append(reducer.value(mask, broadcast_index(reducer.reads[node], mask.shape)))
    lanes = loops_of(masks) | frozenset("r" if writer.schedule.config.peeled else "")
    count = reducer.carried((node, "count"), zero, lanes)
    mean, squares = reducer.carried((node, "mean"), zero, tile), reducer.carried(node, zero, tile)
    counts = writer.all_of(masks) if masks else None
    reducer.update(count, f"{count.code} + {convert(counts, x.dtype).code if counts else 1}")
    element = f"tl.where({counts.code}, {x.code}, {mean.code})" if counts else x.code
    deviation = writer.assign(f"{element} - {mean.code}", x.dtype, tile).code
    move = writer.assign(f"{deviation} * (1 / tl.maximum({count.code}, 1))", x.dtype, tile).code
    reducer.update(mean, f"{mean.code} + {move}")
    reducer.update(squares, f"{squares.code} + {deviation} * ({deviation} - {move})")
