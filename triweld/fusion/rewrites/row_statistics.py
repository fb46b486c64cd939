"""What a GEMM's tiles can keep of their rows, so that wide results such as logits are not stored.

Each tile gives its maximum, its sums, where its maximum lies, and the element that a label picks.
A small kernel then combines the tiles of each row.
"""

from __future__ import annotations

import functools

from triweld.fusion.grouping.anchors import AnchorSweep, Cluster
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.loops.parts import as_result
from triweld.fusion.loops.reduction import is_over_last_axes, reduction_extents
from triweld.fusion.targets.target import Target
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import iota
from triweld.graph.ops.lookup import take, walked_position
from triweld.graph.ops.parts import PARTIALS, spread_parts
from triweld.graph.ops.reductions import (
    Reduce,
    ReduceOrScan,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduced_shape,
)
from triweld.graph.ops.shifted_sums import shifted_exponential
from triweld.graph.ops.statistics import searched_for
from triweld.graph.ops.views import expanded, reshape, reshaped
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import broadcast_index, counter, flatten
from triweld.graph.types import TensorType, widened

EXACT_POSITIONS = 1 << 24  # a tile keeps them in fp32


class RowStatistics:
    """`reductions` are those of each kernel that would read a GEMM's result only to reduce it."""

    def __init__(self, program: Program, sweep: AnchorSweep, target: Target) -> None:
        self.program, self.sweep, self.size = program, sweep, target.row_statistic_columns
        self.reductions: set[Node] = set()
        # For each gather, all the values that have an element for each of the GEMM's.
        self._picks: dict[Node, tuple[Value, ...]] = {}
        self._latest: dict[Value, Value] = {}
        members: dict[Cluster, list[Node]] = {}
        for node in program:
            if node.results and (cluster := sweep.owner.get(node.result)) is not None:
                members.setdefault(cluster, []).append(node)
        for cluster, nodes in members.items():
            self._find_reductions(cluster, nodes)
        for cluster in dict.fromkeys(sweep.owner[_elements(x)] for x in self.reductions):
            self._find_picks(cluster)

    def rewritten(self, node: Node, original: Node) -> Value | None:
        """It has to see all the program's nodes, in order."""
        self._latest.update(zip(original.operands, node.operands))
        if original in self._picks:
            return take(self._with_picked(node, original), *node.operands[1:], **node.attrs)
        if original not in self.reductions:
            return None
        assert isinstance(node.op, Reduce)
        x = self._latest[_elements(original)]
        matrix = reshaped(p.widen(x), reduction_extents(node))
        if (extremum := _extremum_of(original)) is not None:
            return as_result(self._position(matrix, extremum, self._latest[extremum.result]), node)
        if (shifted := shifted_exponential(original)) is not None:
            return as_result(self._exponentials(matrix, self._latest[shifted[1]]), node)
        if offsets := _offsets_of(original):
            return as_result(
                self._offset_sum(matrix, [self._latest[x.operands[1]] for x in offsets]), node
            )
        return as_result(node.op(self._partial(node.op.combine, matrix), axes=1), node)

    def _find_reductions(self, cluster: Cluster, nodes: list[Node]) -> None:
        if (nest := cluster.nest) is None or nest.kind != "reduction":
            return
        reductions = [node for node in nodes if isinstance(node.op, ReduceOrScan)]
        whole_rows = [node.result for node in nodes if nest.index_map_of(node).loops == nest.domain]
        # A gather does not count: it recomputes the few elements that it picks.
        readers = {
            user for x in whole_rows for user in self.program.users(x) if user.op is not take
        }
        stores_rows = not (
            readers <= set(nodes) and set(whole_rows).isdisjoint(self.program.outputs)
        )
        if not stores_rows and all(map(self._can_begin_in_epilogue, reductions)):
            self.reductions.update(reductions)

    def _can_begin_in_epilogue(self, node: Node) -> bool:
        if not isinstance(node.op, Reduce) or node.op.combine not in PARTIALS:
            return False
        x, (rows, columns) = _elements(node), reduction_extents(node)
        cluster = self.sweep.owner.get(x)
        if cluster is None or not isinstance(nest := cluster.nest, GemmNest):
            return False
        is_wider_than_a_tile = isinstance(columns, int) and columns > self.size
        if not (is_wider_than_a_tile and x.dtype.is_floating_point and is_over_last_axes(node)):
            return False
        row_major = nest.loop("m") * columns + nest.loop("n")
        is_same_matrix = (nest.extents["m"], nest.extents["n"]) == (rows, columns)
        return is_same_matrix and flatten(nest.index_maps[x].at, x.shape) == row_major

    def _find_picks(self, gemm: Cluster) -> None:
        """Only if that spares the GEMM its store. Otherwise a gather is cheaper."""
        assert gemm.nest is not None
        rows, columns = gemm.nest.extents["m"], gemm.nest.extents["n"]
        tiles, readers = dict.fromkeys(x.result for x in gemm.nest.gemms), set[Node]()
        for node in (x for x in self.program if not tiles.keys().isdisjoint(x.operands)):
            keeps_the_order = isinstance(node.op, p.Pointwise) or node.op is reshape
            if keeps_the_order and node.result.type.numel == rows * columns:
                tiles[node.result] = None
            elif node not in self.reductions and node not in gemm.nest.gemms:
                readers.add(node)
        if tiles.keys().isdisjoint(self.program.outputs) and all(
            _picks_one_of_each_row(node, rows, columns)
            and max(map(self.sweep.rank_of_last_dependency, node.operands[1:])) < gemm.rank
            for node in readers
        ):
            self._picks |= dict.fromkeys(readers, tuple(tiles))

    def _with_picked(self, gather: Node, original: Node) -> Value:
        """The gather's source, made as if each row of the GEMM held only the picked element.

        The gather itself stays, and still checks its index.
        """
        source, *_, index = gather.operands
        rows, columns, tiles = gather.result.type.numel, source.shape[-1], self._picks[original]
        label = reshaped(expanded(index, gather.result.shape), (rows, 1))
        label = p.select(label < 0, label + columns, label) if gather.attrs["wrap"] else label
        is_picked, gemm = p.equal(iota(size=columns), label), self.sweep.owner[tiles[0]]
        swapped: dict[Value, Value] = {}
        for x in (x for x in tiles if x in self._latest and x.node is not None):
            if self.sweep.owner.get(x) is gemm and x.dtype.is_floating_point:
                matrix = reshaped(p.widen(self._latest[x]), (rows, columns))
                sums = self._partial(p.add, p.select(is_picked, matrix, 0.0))
                element = p.converted(reduce_sum(sums, axes=1, keepdim=True), x.dtype)
                swapped[x] = reshaped(expanded(element, (rows, columns)), x.shape)
            else:
                assert x.node is not None
                operands = [swapped.get(each, self._latest[each]) for each in x.node.operands]
                swapped[x] = x.node.with_operands(operands).result
        return swapped[original.operands[0]]

    def _partial(self, combine: p.Pointwise, matrix: Value) -> Value:
        return PARTIALS[combine](matrix, axis=1, size=self.size)

    def _spread(self, parts: Value, matrix: Value) -> Value:
        return spread_parts(parts, size=self.size, length=matrix.shape[1])

    def _exponentials(self, matrix: Value, shift: Value) -> Value:
        """As in an online softmax, each tile subtracts its own maximum, and the finish rescales."""
        tile_max = self._partial(p.maximum, matrix)
        sums = self._partial(p.add, p.exp(matrix - self._spread(_finite(tile_max), matrix)))
        return reduce_sum(sums * p.exp(tile_max - reshaped(shift, (matrix.shape[0], 1))), axes=1)

    def _offset_sum(self, matrix: Value, offsets: list[Value]) -> Value:
        """A tile sums around its own maximum, so that a large common part costs no digits."""
        (rows, columns), centre = matrix.shape, _finite(self._partial(p.maximum, matrix))
        sums = self._partial(p.add, matrix - self._spread(centre, matrix))
        counts = p.minimum(columns - iota(size=sums.shape[1]) * self.size, self.size)
        moved = functools.reduce(p.subtract, (reshaped(x, (rows, 1)) for x in offsets), centre)
        return reduce_sum(sums + moved * counts, axes=1)

    def _position(self, matrix: Value, extremum: Node, extreme: Value) -> Value:
        """Each tile finds its own first, and the first tile that holds the extreme value wins."""
        assert isinstance(extremum.op, Reduce)
        rows, columns = matrix.shape

        def first(x: Value, wanted: Value, positions: Value) -> Value:
            return p.select(
                p.equal(x, wanted) | p.not_equal(x, x), positions, float(EXACT_POSITIONS)
            )

        best, steps = self._partial(extremum.op.combine, matrix), iota(size=columns)
        hits = first(matrix, self._spread(best, matrix), p.converted(steps, matrix.dtype))
        of_the_row = reshaped(p.widen(extreme), (rows, 1))
        return reduce_min(first(best, of_the_row, self._partial(p.minimum, hits)), axes=1)


def _elements(reduction: Node) -> Value:
    """What a tile needs for it."""
    if (extremum := _extremum_of(reduction)) is not None:
        return extremum.operands[0]
    first = next(iter(_offsets_of(reduction)), reduction)
    return (shifted_exponential(reduction) or first.operands)[0]


def _finite(x: Value) -> Value:
    return p.select(abs(x) < float("inf"), x, 0.0)


def _offsets_of(node: Node) -> list[Node]:
    """For a sum such as that of a log-softmax, each subtraction of one number for each row."""
    (x,), found = node.operands, list[Node]()
    of_rows = TensorType(widened(x.dtype), reduced_shape(x.shape, node.attrs["axes"], True))
    while node.op is reduce_sum and (step := x.made_by(p.subtract)):
        if [each.type for each in step.operands] != [TensorType(of_rows.dtype, x.shape), of_rows]:
            break
        x, found = step.operands[0], [step, *found]
    return found


def _extremum_of(node: Node) -> Node | None:
    """For an argmax or an argmin, the reduction that finds the extreme value."""
    x, extreme = searched_for(node) or (None, None)
    found = None if extreme is None else extreme.made_by(reduce_max, reduce_min)
    length = reduction_extents(node)[1]
    if found is None or not (isinstance(length, int) and length < EXACT_POSITIONS):
        return None
    is_of_the_row = found.attrs == {"axes": node.attrs["axes"], "keepdim": True}
    return found if is_of_the_row and found.operands[0] is x else None


def _picks_one_of_each_row(node: Node, rows: Size, columns: Size) -> bool:
    if node.op is not take or node.result.type.numel != rows:
        return False
    (source, *indices), shape = node.operands, node.result.shape
    at = tuple(counter(f"axis{k}", size) for k, size in enumerate(shape))
    walked = [
        walked_position(index, broadcast_index(at, index.shape), size)
        for index, size in zip(indices[:-1], source.shape)
    ]
    row = tuple(i for i in walked if i is not None)
    is_in_order = len(row) == len(walked) and flatten(row, source.shape[:-1]) == flatten(at, shape)
    return is_in_order and source.shape[-1:] == (columns,)
