"""On a CPU a variance is summed in fp64, as in eager, so that no square overflows or vanishes.

One pass is then enough, which makes up for the wider arithmetic. It sums the differences from a
row's first element, and their squares. That element's own squared deviation is part of the
result, so the sum of squares is at most the row's length times the result, and fp64 has the digits
to spare for what cancels.
"""

from __future__ import annotations

import torch

from triweld.fusion.rewrites.merging import finite
from triweld.fusion.settings import FusionSettings
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.parts import zero_extend
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.shifted_sums import shifted_sum
from triweld.graph.ops.statistics import count, deviation_of, variance_of
from triweld.graph.ops.views import narrow, reshaped
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import cse, dce
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import at_most, smaller
from triweld.graph.symbolic.indexing import Axes


@graph_pass(built_in=True)
def widen_variances(program: Program, context: PassContext) -> Program:
    """On a CPU, take each variance or deviation of fp32, with its mean, in one pass in fp64."""
    if not FusionSettings.of(context).model.target.sums_variances_in_fp64:
        return program
    ends = (node for node in program if node.op in (variance_of, deviation_of))
    sums = {x: x.operands[0].node for x in ends if x.result.dtype == torch.float32}
    found = {x: each for x, total in sums.items() if total and (each := shifted_sum(total))}
    if not found:
        return program
    means = {each.shift.node: each.x for each in found.values()}
    latest: dict[Value, Value] = {}
    squares: dict[Value, Value] = {}  # around each mean

    def visit(node: Node, original: Node) -> Value | None:
        latest.update(zip(original.operands, node.operands))
        if original in means and (total := original.operands[0].node):
            mean, squares[original.result] = _moments(latest[means[original]], total.attrs["axes"])
            return converted(mean, torch.float32)
        if original in found:
            wide = reshaped(squares[found[original].shift], node.result.shape)
            return converted(node.op(wide, node.operands[1]), torch.float32)
        return None

    return cse(dce(program.rebuild_with_originals(visit)))


def _moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean, and the sum of the squared deviations from it."""
    first = x
    for axis in axes:
        first = narrow(first, axis=axis, start=0, length=smaller(1, x.shape[axis]))
        first = first if at_most(1, x.shape[axis]) else zero_extend(first, axis=axis, length=1)
    origin = converted(finite(first), torch.float64)
    differences = converted(x, torch.float64) - origin
    total = reduce_sum(differences, axes=axes, keepdim=True)
    squares = reduce_sum(differences * differences, axes=axes, keepdim=True)
    offset = total / count(x, axes)
    return origin + offset, squares - total * offset
