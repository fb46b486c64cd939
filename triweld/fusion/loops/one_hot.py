"""Sums over rows in which all elements but one are equal, as in the backward of cross-entropy.

Such a sum needs two evaluations of its operand, and no loop.
"""

from __future__ import annotations

from typing import NamedTuple

from triweld.fusion.loops.nest import LoopNest
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.pointwise import Pointwise, equal
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import look_through_views
from triweld.graph.symbolic.expressions import Size, variables_of
from triweld.graph.symbolic.indexing import Index


class OneHot(NamedTuple):
    """`mask` holds where the position in the row equals `position`."""

    mask: tuple[Value, Index]
    position: Read


def one_hot_sum(node: Node, nest: LoopNest) -> OneHot | None:
    """The mask, if `node` sums floats that vary along the row only by way of that one."""
    if node.op is not reduce_sum or not node.result.dtype.is_floating_point:
        return None
    found: set[OneHot] = set()
    pending, seen = [(node.operands[0], nest.reduction_reads[node].at)], set()
    while pending:
        value, at = read = look_through_views(*pending.pop())
        if read in seen or value.made_by(fill_constant) or "r" not in variables_of(at):
            continue
        seen.add(read)
        if one_hot := _as_one_hot(value, at, nest.loop("r")):
            found.add(one_hot)
        elif value.node is not None and isinstance(op := value.node.op, Pointwise):
            pending += [each[:2] for each in op.reads(value.node, at)]
        else:
            return None
    return found.pop() if len(found) == 1 else None


def _as_one_hot(value: Value, at: Index, r: Size) -> OneHot | None:
    if (node := value.made_by(equal)) is None:
        return None
    reads = equal.reads(node, at)
    for steps, position in (reads, reads[::-1]):
        base, index = look_through_views(*steps[:2])
        is_fixed = "r" not in variables_of(position.at)
        if base.made_by(iota) and index == (r,) and is_fixed:
            return None if position.value.dtype.is_floating_point else OneHot((value, at), position)
    return None
