"""Reductions that another kernel can begin: it makes partial results, and a small one finishes.

Both rewrites spare a whole pass over the data and add no launch.
"""

from __future__ import annotations

from triweld.fusion.grouping.anchors import Stage, Stages
from triweld.fusion.loops.axes import fold_extents, is_over_last_axes
from triweld.fusion.schedule.config import LONGEST_ROW_IN_REGISTERS, power_of_two_above
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.lookup import take
from triweld.graph.ops.parts import PARTIALS, spread_parts
from triweld.graph.ops.reductions import Fold, Reduce, reduce_sum, shifted_exponential
from triweld.graph.ops.views import reshaped
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import cse
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import flatten

TILE_COLUMNS = 128
FEWEST_ROWS_IN_A_PART = 8


@graph_pass(level=2, built_in=True)
def reduce_in_parts(program: Program, context: PassContext) -> Program:
    """Begin column sums in a kernel that reduces the rows, and row statistics in a matmul."""
    folds = [node for node in program if isinstance(node.op, Reduce)]
    if not folds or not context.settings.get("fuse", True):
        return program
    costs, stages = CostModel.of(context.settings), Stages(program, fuse=True)
    beside_rows = _column_sums_beside_rows(folds, stages)
    in_epilogues = _row_statistics_of_products(program, stages)

    def visit(node: Node, original: Node) -> Value | None:
        if original in beside_rows:
            return _column_sum_in_parts(node, costs)
        return _row_statistic_in_parts(node) if original in in_epilogues else None

    rewritten = program.rebuild_with_originals(visit)
    return cse(rewritten) if in_epilogues else rewritten


def _column_sums_beside_rows(folds: list[Node], stages: Stages) -> set[Node]:
    rows_read = {
        (root, fold_extents(node))
        for node in filter(is_over_last_axes, folds)
        for root in stages.roots_of(node)
    }

    def qualifies(node: Node) -> bool:
        columns, rows = fold_extents(node)
        axes, nest = node.attrs["axes"], stages.of_anchor[node].nest
        fits = isinstance(columns, int) and 1 < columns <= LONGEST_ROW_IN_REGISTERS
        is_column_sum = axes == tuple(range(len(axes))) and not is_over_last_axes(node)
        is_free = nest is not None and node in nest.operand_sums
        is_shared = any((root, (rows, columns)) in rows_read for root in stages.roots_of(node))
        return fits and is_column_sum and is_shared and not is_free

    sums = (node for node in folds if node.op is reduce_sum and node.result.dtype.is_floating_point)
    return set(filter(qualifies, sums))


def _column_sum_in_parts(node: Node, costs: CostModel) -> Value:
    columns, rows = fold_extents(node)
    # A program for each part: as few as still give every multiprocessor two.
    most = power_of_two_above(costs.guess(rows) // (2 * costs.target.multiprocessors) + 1) // 2
    matrix = reshaped(p.widen(node.operands[0]), (rows, columns))
    partial = PARTIALS[p.add](matrix, axis=0, size=max(most, FEWEST_ROWS_IN_A_PART))
    return _as_result(reduce_sum(partial, axes=0), node)


def _row_statistics_of_products(program: Program, stages: Stages) -> set[Node]:
    """The folds of each kernel that would read a whole product only to reduce its rows."""
    members: dict[Stage, list[Node]] = {}
    for node in program:
        if node.results and (stage := stages.home.get(node.result)) is not None:
            members.setdefault(stage, []).append(node)
    returned, found = set(program.outputs), set()
    for stage, nodes in members.items():
        if (nest := stage.nest) is None or nest.kind != "reduction":
            continue
        folds = [node for node in nodes if isinstance(node.op, Fold)]
        whole_rows = [n.result for n in nodes if nest.places[n.result].loops == nest.everywhere]
        is_read_whole = any(_is_read_elsewhere(x, nodes, program) for x in whole_rows)
        is_wanted_whole = is_read_whole or not returned.isdisjoint(whole_rows)
        if not is_wanted_whole and all(_can_begin_in_epilogue(node, stages) for node in folds):
            found.update(folds)
    return found


def _is_read_elsewhere(value: Value, members: list[Node], program: Program) -> bool:
    """A gather does not count: it computes the few elements that it picks."""
    return any(user not in members and user.op is not take for user in program.users(value))


def _can_begin_in_epilogue(node: Node, stages: Stages) -> bool:
    if not isinstance(node.op, Reduce) or node.op.combine not in PARTIALS:
        return False
    x, _ = shifted_exponential(node) or (node.operands[0], None)
    stage, (rows, columns) = stages.home.get(x), fold_extents(node)
    if stage is None or (nest := stage.nest) is None or not nest.products:
        return False
    if not (isinstance(columns, int) and columns > TILE_COLUMNS and x.dtype.is_floating_point):
        return False
    if (nest.extents["m"], nest.extents["n"]) != (rows, columns) or not is_over_last_axes(node):
        return False
    return flatten(nest.places[x].at, x.shape) == nest.loop("m") * columns + nest.loop("n")


def _row_statistic_in_parts(node: Node) -> Value:
    assert isinstance(node.op, Reduce)
    (rows, columns), parts = fold_extents(node), {"axis": 1, "size": TILE_COLUMNS}
    x, shift = shifted_exponential(node) or (node.operands[0], None)
    matrix = reshaped(p.widen(x), (rows, columns))
    if shift is None:
        return _as_result(node.op(PARTIALS[node.op.combine](matrix, **parts), axes=1), node)
    # Each tile sums its exponentials below its own maximum; the finish brings them to one scale.
    peaks = PARTIALS[p.maximum](matrix, **parts)
    finite = p.select(abs(peaks) < float("inf"), peaks, 0.0)
    below = matrix - spread_parts(finite, size=TILE_COLUMNS, length=columns)
    sums = PARTIALS[p.add](p.exp(below), **parts)
    return _as_result(reduce_sum(sums * p.exp(peaks - reshaped(shift, (rows, 1))), axes=1), node)


def _as_result(total: Value, node: Node) -> Value:
    return reshaped(p.converted(total, node.result.dtype), node.result.shape)
