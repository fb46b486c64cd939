"""Split-K: a deep GEMM with too few tiles becomes a batch of shallower ones, and their sum.

The partial results are ordinary values, which no atomics add, so each run gives the same bits.
"""

from __future__ import annotations

from typing import Any

from triweld.fusion.loops.gemm import GemmNest, operand_keys, summed_operand_key
from triweld.fusion.schedule.gemm_configs import GemmProblem, gemm_work, ranked_configs
from triweld.fusion.schedule.specialisation import ALIGNMENT
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import reshaped, transpose
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import product
from triweld.graph.types import widened

SPLITS = (2, 4, 8, 16, 32, 64, 128, 256)


@graph_pass(name="split_products", level=2, built_in=True)
def split_k(program: Program, context: PassContext) -> Program:
    """A GEMM that can also sum one of its operands stays whole."""
    model = FusionSettings.of(context).model
    gemms = (node for node in program if node.op is matmul and len(node.operands) == 2)
    wanted = {node: splits for node in gemms if (splits := _best_splits(node, model)) > 1}
    if not wanted:
        return program
    summed = set(map(summed_operand_key, program))

    def visit(node: Node, original: Node) -> Value | None:
        is_split = original in wanted and summed.isdisjoint(operand_keys(original))
        return _split(node, wanted[original]) if is_split else None

    return program.rebuild_with_originals(visit)


def _best_splits(node: Node, model: TimeModel) -> int:
    extents, dtype, target = GemmNest.around(node).extents, node.operands[0].dtype, model.target
    rows, columns, depth = model.guess(extents["m"]), model.guess(extents["n"]), extents["k"]
    is_starved = 0 < rows * columns <= target.multiprocessors * target.full_gemm_tile
    if not (is_starved and isinstance(depth, int) and extents["b"] == 1):
        return 1

    def gemm(splits: int) -> Work:
        sizes = {"b": splits, "m": rows, "n": columns, "k": depth // splits}
        problem = GemmProblem(sizes, dtype, has_descriptors=True)
        return gemm_work(problem, ranked_configs(problem, model)[0], model)

    options = {
        n: [gemm(n), Work(bytes=n * rows * columns * 4)]
        for n in SPLITS
        if depth % (n * ALIGNMENT) == 0 and depth // n >= target.shallowest_gemm_part
    }
    best = min(options, key=lambda n: sum(map(model.seconds, options[n])), default=1)
    return best if options and model.prefers_split(gemm(1), options[best]) else 1


def _split(node: Node, splits: int) -> Value:
    depth = contracted_size(node) // splits

    def batched(x: Value, depth_is_first: bool) -> Value:
        if depth_is_first:
            return reshaped(x, (splits, depth, x.shape[-1]))
        return transpose(reshaped(x, (product(x.shape[:-1]), splits, depth)), order=(1, 0, 2))

    x, y = node.operands
    attrs: dict[str, Any] = node.attrs | {"dtype": widened(x.dtype)}
    x, y = batched(x, attrs["transpose_x"]), batched(y, not attrs["transpose_y"])
    total = reduce_sum(matmul(x, y, **attrs), axes=0)
    return reshaped(converted(total, node.result.dtype), node.result.shape)
