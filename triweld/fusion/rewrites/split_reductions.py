"""A reduction with too few rows to fill the chip becomes two: over parts of rows, then rows.

The partial results are ordinary values, which no atomics add, so each run gives the same bits.
"""

from __future__ import annotations

from triweld.fusion.loops.gemm import operand_keys, summed_operand_key
from triweld.fusion.loops.reduction import reduction_extents
from triweld.fusion.schedule.specialisation import ALIGNMENT
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.ops.reductions import Reduce
from triweld.graph.ops.views import overlay, reshaped, transpose
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import ceil_divide
from triweld.graph.symbolic.indexing import next_power_of_two, other_axes, picked, replaced


@graph_pass(level=2, built_in=True)
def split_reductions(program: Program, context: PassContext) -> Program:
    """The sum of a GEMM's operand stays whole, since that GEMM's kernel can compute it."""
    model = FusionSettings.of(context).model
    reductions = (node for node in program if isinstance(node.op, Reduce))
    wanted = {node: parts for node in reductions if (parts := _best_parts(node, model)) > 1}
    if not wanted:
        return program
    gemm_operands = {key for node in program for key in operand_keys(node)}

    def visit(node: Node, original: Node) -> Value | None:
        is_split = original in wanted and summed_operand_key(original) not in gemm_operands
        return _split(node, wanted[original]) if is_split else None

    return program.rebuild_with_originals(visit)


def _reduces_the_last_axis(node: Node) -> bool:
    return node.operands[0].rank - 1 in node.attrs["axes"]


def _best_parts(node: Node, model: TimeModel) -> int:
    (rows, length), target = map(model.guess, reduction_extents(node)), model.target
    programs = max(rows // (1 if _reduces_the_last_axis(node) else target.coalesced_columns), 1)
    elements = rows * length // programs
    if programs >= target.multiprocessors or elements <= target.longest_unsplit_reduction:
        return 1
    to_fill = target.balancing_programs * target.multiprocessors // programs
    parts = next_power_of_two(min(to_fill, elements // target.shortest_reduction_part))
    whole = Work(bytes=model.bytes(node.operands[0]), programs=programs)
    steps = [whole._replace(programs=programs * parts), Work(bytes=rows * parts * 4)]
    return parts if model.prefers_split(whole, steps) else 1


def _split(node: Node, parts: int) -> Value:
    op = node.op
    assert isinstance(op, Reduce)
    x, axes, (_, length) = widen(node.operands[0]), node.attrs["axes"], reduction_extents(node)
    kept = other_axes(x.rank, axes)
    # Whichever axes were innermost stay innermost.
    before, after = (kept, ()) if _reduces_the_last_axis(node) else ((), kept)
    axis, outer, inner = len(before), picked(x.shape, before), picked(x.shape, after)
    flat = reshaped(transpose(x, order=before + axes + after), (*outer, length, *inner))
    part = ceil_divide(length, parts * ALIGNMENT) * ALIGNMENT
    if parts * part != length:
        shape = replaced(flat.shape, axis, parts * part)
        padding = fill_constant(shape=shape, value=op.identity(x.dtype), dtype=x.dtype)
        flat = overlay(padding, flat, axis=axis, start=0)
    partial = op(reshaped(flat, (*outer, parts, part, *inner)), axes=axis + 1)
    return reshaped(converted(op(partial, axes=axis), node.result.dtype), node.result.shape)
