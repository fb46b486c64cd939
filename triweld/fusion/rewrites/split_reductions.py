"""A reduction or a matmul that cannot fill the chip becomes partial ones and a finishing fold.

The partial results are ordinary values and no atomics add them, so each run gives the same bits.
"""

from __future__ import annotations

from typing import Any

from triweld.fusion.loops.axes import factor_keys, fold_extents, summand_key
from triweld.fusion.loops.nest import Nest
from triweld.fusion.schedule import cpu_tiles
from triweld.fusion.schedule.config import FEWEST_ADJACENT_ROWS, power_of_two_above
from triweld.fusion.schedule.gemm import Product, estimated_seconds, ranked_tiles
from triweld.fusion.schedule.specialisation import ALIGNMENT
from triweld.fusion.targets.target import Cpu
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.ops.reductions import Reduce, reduce_sum
from triweld.graph.ops.views import overlay, reshaped, transpose
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import ceil_divide, product
from triweld.graph.symbolic.indexing import other_axes, picked, replaced
from triweld.graph.types import widened

MOST_ELEMENTS_FOR_ONE_PROGRAM = 1 << 17  # below this, more launches cost more than they gain
FEWEST_ELEMENTS_IN_A_PART = 1 << 12
SHALLOWEST_PART = 256
DEPTH_PARTS = (2, 4, 8, 16, 32, 64, 128, 256)
SPLIT_MARGIN = 1.25  # the estimates are rough, and a split also costs the host a launch


@graph_pass(level=2, built_in=True)
def split_reductions(program: Program, context: PassContext) -> Program:
    """Sums that can ride in a matmul are left for it."""
    costs = CostModel.of(context.settings)
    wanted = {node: parts for node in program if (parts := _parts(node, costs)) > 1}
    if not wanted:
        return program
    riding = {key for node in program if node.op is matmul for key in factor_keys(node)}

    def visit(node: Node, original: Node) -> Value | None:
        is_split = original in wanted and summand_key(original) not in riding
        return _in_parts(node, wanted[original]) if is_split else None

    return program.rebuild_with_originals(visit)


@graph_pass(level=2, built_in=True)
def split_products(program: Program, context: PassContext) -> Program:
    """A deep product with too few tiles becomes a batch of shallower ones, and their sum."""
    costs = CostModel.of(context.settings)
    wanted = {node: parts for node in program if (parts := _depth_parts(node, costs)) > 1}
    summed = set(map(summand_key, program)) if wanted else set()

    def visit(node: Node, original: Node) -> Value | None:
        is_split = original in wanted and summed.isdisjoint(factor_keys(original))
        return _in_depth_parts(node, wanted[original]) if is_split else None

    return program.rebuild_with_originals(visit) if wanted else program


def _depth_parts(node: Node, costs: CostModel) -> int:
    if node.op is not matmul or len(node.operands) > 2:
        return 1
    extents, dtype = Nest.around(node).extents, node.operands[0].dtype
    depth, target = extents["k"], costs.target
    rows, columns = costs.guess(extents["m"]), costs.guess(extents["n"])
    fills_the_chip = rows * columns > target.multiprocessors * 64 * 128
    if not isinstance(depth, int) or extents["b"] != 1 or fills_the_chip or not rows * columns:
        return 1

    has_tma = target.has_tma and dtype.itemsize == 2

    def seconds(parts: int) -> float:
        sizes = {"b": parts, "m": rows, "n": columns, "k": depth // parts}
        part = Product(sizes, dtype.itemsize, dtype.itemsize == 2, has_windows=has_tma)
        if isinstance(target, Cpu):
            best = cpu_tiles.product_tiles(part, target)[0]
            fastest = cpu_tiles.estimated_seconds(best, part, target)
        else:
            fastest = estimated_seconds(ranked_tiles(part, target)[0], part, target)
        summing = target.launch_seconds + parts * rows * columns * 4 / target.bandwidth
        return fastest if parts == 1 else (fastest + summing) * SPLIT_MARGIN

    allowed = [
        n for n in DEPTH_PARTS if depth % (n * ALIGNMENT) == 0 and depth >= n * SHALLOWEST_PART
    ]
    return min([1, *allowed], key=seconds) if allowed else 1


def _in_depth_parts(node: Node, parts: int) -> Value:
    depth = contracted_size(node) // parts

    def batched(x: Value, depth_is_first: bool) -> Value:
        if depth_is_first:
            return reshaped(x, (parts, depth, x.shape[-1]))
        return transpose(reshaped(x, (product(x.shape[:-1]), parts, depth)), order=(1, 0, 2))

    x, y = node.operands
    attrs: dict[str, Any] = node.attrs | {"dtype": widened(x.dtype)}
    partial = matmul(
        batched(x, attrs["transpose_x"]), batched(y, not attrs["transpose_y"]), **attrs
    )
    return reshaped(converted(reduce_sum(partial, axes=0), node.result.dtype), node.result.shape)


def _reduces_the_last_axis(node: Node) -> bool:
    return node.operands[0].rank - 1 in node.attrs["axes"]


def _parts(node: Node, costs: CostModel) -> int:
    if not isinstance(node.op, Reduce):
        return 1
    rows, length = map(costs.guess, fold_extents(node))
    # A CPU's thread streams best through whole rows of the matrix whose columns it sums.
    adjacent = cpu_tiles.FEWEST_ELEMENTS if isinstance(costs.target, Cpu) else FEWEST_ADJACENT_ROWS
    programs = max(rows // (1 if _reduces_the_last_axis(node) else adjacent), 1)
    each, chip = rows * length // programs, costs.target.multiprocessors
    if programs >= chip or each <= MOST_ELEMENTS_FOR_ONE_PROGRAM:
        return 1
    return power_of_two_above(min(4 * chip // programs, each // FEWEST_ELEMENTS_IN_A_PART))


def _in_parts(node: Node, parts: int) -> Value:
    op = node.op
    assert isinstance(op, Reduce)
    x, axes, (_, length) = widen(node.operands[0]), node.attrs["axes"], fold_extents(node)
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
