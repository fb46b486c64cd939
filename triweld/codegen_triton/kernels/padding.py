"""Keeping a convolution's padding out of its sums, where it meets an infinity or a NaN.

An implicit GEMM reads the padding and the holes of a stride as zeros, and zero times an infinite
weight is NaN. So a tile that has met such a number is summed again, one product at a time and
without the padding. For any other tile, that loop has no steps.

This is for a CPU, whose library leaves the padding out. A GPU's multiplies by it.
"""

from __future__ import annotations

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.codegen_triton.emit.writer import COUNTER, Writer
from triweld.fusion.loops.gemm import GemmNest
from triweld.graph.nodes import Node
from triweld.graph.ops.matmul import matmul_steps
from triweld.graph.ops.parts import look_through_padding
from triweld.graph.ops.patches import is_windowed


def sum_again_without_padding(
    emitter: Emitter, nest: GemmNest, node: Node, accumulator: Term, start: str
) -> None:
    """Write that loop after the main loop of `node`, whose accumulator began at `start`."""
    writer = emitter.writer
    side = 0 if is_windowed(node.operands[0]) else 1
    if not (writer.schedule.specialisation.runs_on_a_cpu and is_windowed(node.operands[side])):
        return
    steps = matmul_steps(node, nest.index_map_of(node).at, "g")
    conditions = [look_through_padding(*reads[side][:2]).conditions for reads in steps]
    if not any(conditions):
        return
    is_finite, zero = _is_finite(writer, accumulator, side), constant(0, accumulator.dtype).code
    with writer.steps(f"tl.where({is_finite}, 0, {writer.end(writer.extents['k'])})"):
        total = f"tl.where(g == 0, {start}, {accumulator.code})"
        for reads, inside in zip(steps, conditions):
            x, y = (convert(emitter.value(*read[:2]), accumulator.dtype).code for read in reads)
            masks = list(map(writer.condition, inside)) or [constant(True, torch.bool)]
            total += f" + tl.where({writer.all_of(masks).code}, {x} * {y}, {zero})"
        writer.write(f"{accumulator.code} = {total}", COUNTER)


def _is_finite(writer: Writer, accumulator: Term, side: int) -> str:
    """Whether the operand that is not padded held only finite numbers.

    Each of them goes into every row, if the left operand is the padded one, or else into every
    column. So it is enough to look at the first.
    """
    loop, other = ("mn", "nm")[side]
    masks = [f"({loop} < {writer.starts[loop]} + 1)", *(x.code for x in writer.loop_masks(loop))]
    first = f"tl.where({' & '.join(masks)}, {accumulator.code}, 0.0)"
    first = f"tl.sum({first}, {side}, keep_dims=True)"
    for mask in writer.loop_masks(other):
        first = f"tl.where({mask.code}, {first}, 0.0)"
    return f'tl.abs(tl.sum(tl.sum({first}, {1 - side}), 0)) < float("inf")'
