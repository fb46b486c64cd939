"""Reductions that another kernel can begin. It stores partial results, and a small kernel finishes.

- A kernel that reduces rows also sums its own rows' columns, as in the backward of a layer norm.
- A GEMM reduces the rows of each tile, as for the logsumexp of logits.

Each saves a whole pass over the data, and adds no launch.
"""

from __future__ import annotations

from triweld.fusion.grouping.anchors import AnchorSweep, Cluster
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.loops.reduction import is_over_last_axes, reduction_extents
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.lookup import take
from triweld.graph.ops.parts import PARTIALS, spread_parts
from triweld.graph.ops.reductions import Reduce, ReduceOrScan, reduce_sum
from triweld.graph.ops.shifted_sums import shifted_exponential
from triweld.graph.ops.views import reshaped
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import cse
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import flatten, next_power_of_two


@graph_pass(level=2, built_in=True)
def reduce_in_parts(program: Program, context: PassContext) -> Program:
    """Begin column sums in a kernel that reduces the rows, and row statistics in a matmul."""
    reductions = [node for node in program if isinstance(node.op, Reduce)]
    if not reductions or not (settings := FusionSettings.of(context)).fuse:
        return program
    # The forward sweep shows which kernels there would be without these rewrites.
    sweep, target = AnchorSweep(program, fuse=True), settings.model.target
    column_sums = _column_sums_beside_rows(reductions, sweep, target)
    row_statistics = _row_statistics_of_gemms(program, sweep, target)

    def visit(node: Node, original: Node) -> Value | None:
        if original in column_sums:
            return _column_sum_in_parts(node, settings.model)
        return _row_statistic_in_parts(node, target) if original in row_statistics else None

    rewritten = program.rebuild_with_originals(visit)
    return cse(rewritten) if row_statistics else rewritten


def _column_sums_beside_rows(
    reductions: list[Node], sweep: AnchorSweep, target: Target
) -> set[Node]:
    reduced_by_rows = {
        (root, reduction_extents(node))
        for node in filter(is_over_last_axes, reductions)
        for root in sweep.roots_of(node)
    }

    def qualifies(node: Node) -> bool:
        (columns, rows), axes = reduction_extents(node), node.attrs["axes"]
        fits = isinstance(columns, int) and 1 < columns <= target.longest_resident_row
        is_column_sum = axes == tuple(range(len(axes))) and not is_over_last_axes(node)
        is_in_a_gemm = isinstance(sweep.cluster_of[node].nest, GemmNest)
        is_shared = any((x, (rows, columns)) in reduced_by_rows for x in sweep.roots_of(node))
        return fits and is_column_sum and is_shared and not is_in_a_gemm

    sums = (x for x in reductions if x.op is reduce_sum and x.result.dtype.is_floating_point)
    return set(filter(qualifies, sums))


def _column_sum_in_parts(node: Node, model: TimeModel) -> Value:
    (columns, rows), target = reduction_extents(node), model.target
    # A program takes one part. Parts are as long as still gives each multiprocessor two programs.
    longest = next_power_of_two(model.guess(rows) // (2 * target.multiprocessors) + 1) // 2
    matrix = reshaped(p.widen(node.operands[0]), (rows, columns))
    partial = PARTIALS[p.add](matrix, axis=0, size=max(longest, target.fewest_rows_in_a_part))
    return _as_result(reduce_sum(partial, axes=0), node)


def _row_statistics_of_gemms(program: Program, sweep: AnchorSweep, target: Target) -> set[Node]:
    """The reductions of each kernel that would read a GEMM's whole result only to reduce it."""
    members: dict[Cluster, list[Node]] = {}
    for node in program:
        if node.results and (cluster := sweep.owner.get(node.result)) is not None:
            members.setdefault(cluster, []).append(node)
    returned, found = set(program.outputs), set()
    for cluster, nodes in members.items():
        if (nest := cluster.nest) is None or nest.kind != "reduction":
            continue
        reductions = [node for node in nodes if isinstance(node.op, ReduceOrScan)]
        whole_rows = [node.result for node in nodes if nest.index_map_of(node).loops == nest.domain]
        stores_rows = any(
            x in returned or _is_read_elsewhere(x, nodes, program) for x in whole_rows
        )
        if not stores_rows and all(_can_begin_in_epilogue(x, sweep, target) for x in reductions):
            found.update(reductions)
    return found


def _is_read_elsewhere(value: Value, members: list[Node], program: Program) -> bool:
    """A gather does not count: it recomputes the few elements that it picks."""
    return any(user not in members and user.op is not take for user in program.users(value))


def _can_begin_in_epilogue(node: Node, sweep: AnchorSweep, target: Target) -> bool:
    if not isinstance(node.op, Reduce) or node.op.combine not in PARTIALS:
        return False
    x, _ = shifted_exponential(node) or (node.operands[0], None)
    cluster, (rows, columns) = sweep.owner.get(x), reduction_extents(node)
    if cluster is None or not isinstance(nest := cluster.nest, GemmNest):
        return False
    is_wider_than_a_tile = isinstance(columns, int) and columns > target.row_statistic_columns
    if not (is_wider_than_a_tile and x.dtype.is_floating_point and is_over_last_axes(node)):
        return False
    row_major = nest.loop("m") * columns + nest.loop("n")
    is_same_matrix = (nest.extents["m"], nest.extents["n"]) == (rows, columns)
    return is_same_matrix and flatten(nest.index_maps[x].at, x.shape) == row_major


def _row_statistic_in_parts(node: Node, target: Target) -> Value:
    assert isinstance(node.op, Reduce)
    (rows, columns), size = reduction_extents(node), target.row_statistic_columns
    x, shift = shifted_exponential(node) or (node.operands[0], None)
    matrix = reshaped(p.widen(x), (rows, columns))
    if shift is None:
        partial = PARTIALS[node.op.combine](matrix, axis=1, size=size)
        return _as_result(node.op(partial, axes=1), node)
    # As in an online softmax, each tile subtracts its own maximum, and the finish rescales.
    tile_max = PARTIALS[p.maximum](matrix, axis=1, size=size)
    finite_max = p.select(abs(tile_max) < float("inf"), tile_max, 0.0)
    shifted = matrix - spread_parts(finite_max, size=size, length=columns)
    sums = PARTIALS[p.add](p.exp(shifted), axis=1, size=size)
    rescaled = sums * p.exp(tile_max - reshaped(shift, (rows, 1)))
    return _as_result(reduce_sum(rescaled, axes=1), node)


def _as_result(total: Value, node: Node) -> Value:
    return reshaped(p.converted(total, node.result.dtype), node.result.shape)
