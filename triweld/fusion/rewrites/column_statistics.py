"""Sums down the columns of a GEMM's result begin in its epilogue, as for batch norm's statistics.

Each tile stores its own sums, and a small kernel adds those of each column. A direct convolution
has the same tiles, and does likewise.
"""

from __future__ import annotations

from collections.abc import Mapping

from triweld.fusion.grouping.anchors import AnchorSweep, Cluster
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.operands import Prologue
from triweld.fusion.loops.parts import as_result
from triweld.fusion.loops.reduction import reduction_extents
from triweld.fusion.loops.tiled import PixelNest
from triweld.fusion.rewrites.merging import Tiles
from triweld.fusion.schedule.gemm_configs import best_work
from triweld.fusion.schedule.gemm_work import GemmProblem
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.shifted_sums import shifted_sum
from triweld.graph.ops.views import reshaped, transpose
from triweld.graph.program import producers
from triweld.graph.symbolic.indexing import flatten, other_axes, picked


class ColumnStatistics:
    """Finds the `reductions` that can begin in a GEMM, and so spare a pass over its result."""

    def __init__(
        self, candidates: list[Node], taken: set[Node], sweep: AnchorSweep, model: TimeModel
    ) -> None:
        """`taken` are the reductions that another rewrite begins elsewhere."""
        self.sweep, self.model, self.size = sweep, model, model.target.column_statistic_rows
        busy = {sweep.owner.get(x) for node in taken for x in sweep.roots_of(node)}
        apart = (x for x in candidates if not isinstance(sweep.cluster_of[x].nest, GemmNest))
        self.reductions = {x for x in apart if self._can_begin_in_epilogue(x, busy)} - taken

    def rewritten(self, node: Node, original: Node, latest: Mapping[Value, Value]) -> Value:
        """`node` by way of the tiles' sums. `latest` has the new form of each earlier value."""
        x, axes = latest[_elements(original)], node.attrs["axes"]
        columns, rows = reduction_extents(node)
        by_rows = transpose(p.widen(x), order=axes + other_axes(x.rank, axes))
        matrix, tiles = reshaped(by_rows, (rows, columns)), Tiles(0, self.size, rows)
        if (shifted := shifted_sum(original)) is None:
            sums = tiles.reduced(reduce_sum, matrix)
        else:
            sums = tiles.squares(matrix, reshaped(latest[shifted.shift], (1, columns)))
        return as_result(reduce_sum(sums, axes=0), node)

    def _can_begin_in_epilogue(self, node: Node, busy: set[Cluster | None]) -> bool:
        if node.op is not reduce_sum or not node.result.dtype.is_floating_point:
            return False
        x, shifted = _elements(node), shifted_sum(node)
        if shifted is not None and (shifted.is_exponential or shifted.mask is not None):
            return False
        cluster = self.sweep.owner.get(x)
        nest = None if cluster is None or cluster in busy else cluster.nest
        if not isinstance(nest, GemmNest | PixelNest):
            return False
        columns, rows = reduction_extents(node)
        at, axes = nest.index_maps[x].at, node.attrs["axes"]
        row, column = (
            flatten(picked(at, some), picked(x.shape, some))
            for some in (axes, other_axes(x.rank, axes))
        )
        is_large = self.model.guess(rows * columns) > self.model.target.longest_unsplit_reduction
        is_same_matrix = [nest.extents[loop] for loop in "bmn"] == [1, rows, columns]
        is_in_order = (row, column) == (nest.counter("m"), nest.counter("n"))
        # If the GEMM cannot take the sums after all, a reduction kernel holds whole rows.
        fits = isinstance(columns, int) and columns <= self.model.target.longest_resident_row
        is_plain = nest.kind != "grouped_matmul" and 0 in nest.part_axes
        is_plain &= fits and self.model.guess(rows) > self.size
        return is_large and is_same_matrix and is_in_order and is_plain and self._pays(nest, x)

    def _pays(self, nest: LoopNest, x: Value) -> bool:
        """Whether the sums delay a GPU's GEMM by less than a pass over `x` would take.

        They go through shuffles and shared memory, and rule out its larger and persistent tiles.
        """
        model, gpu = self.model, self.model.target
        if not (nest.gemms and isinstance(gpu, GpuTarget)):
            return True
        chain = nest.index_maps.keys() - {gemm.result for gemm in nest.gemms}
        whole = Prologue.of(x, lambda y: y in self.sweep.owner and y not in chain)
        in_the_epilogue = (y for y in whole.nodes if y.result.type.numel == x.type.numel)
        if sum(map(model.instructions, in_the_epilogue)) > gpu.hidden_epilogue:
            return False  # with the sums as well, it would spill
        extents = {loop: model.guess(nest.extents[loop]) for loop in "bmnk"}
        dtype, ops = nest.gemms[0].operands[0].dtype, producers(nest.index_maps)
        read = {y for node in ops[1:] for y in self.sweep.roots_of(node)} - nest.index_maps.keys()
        tiles = [y.dtype.itemsize for y in read if y.type.numel == x.type.numel]
        plain = GemmProblem(
            extents,
            dtype,
            is_plain=True,
            has_descriptors=True,
            epilogue_bytes=dtype.itemsize + sum(tiles),
            epilogue_instructions=sum(map(model.instructions, ops)),
            register_budget=gpu.accumulator_registers // 2,
        )
        summing = plain._replace(
            is_plain=False,
            fixed_blocks={"m": self.size},
            epilogue_instructions=plain.epilogue_instructions + gpu.statistic_instructions,
        )
        with_sums, without = (best_work(each, model) for each in (summing, plain))
        size = model.guess(x.type.numel)
        stored = size * plain.epilogue_bytes
        delay = model.seconds(with_sums._replace(bytes=with_sums.bytes + stored))
        delay -= model.seconds(without._replace(bytes=without.bytes + stored))
        return delay < model.seconds(Work(size * dtype.itemsize * (1 + bool(tiles))))


def _elements(reduction: Node) -> Value:
    return (shifted_sum(reduction) or reduction.operands)[0]
