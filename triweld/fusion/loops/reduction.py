"""Kernels that reduce or scan: `x` runs over rows, and `r` along one row.

A *row* is all the elements that are combined into one result, wherever they lie in memory.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping

from triweld.fusion.loops.nest import IndexMap, LoopNest
from triweld.fusion.loops.one_hot import one_hot_sum
from triweld.fusion.loops.tiled import PartialReductions, TileReductionNest
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import write
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.reductions import Reduce, ReduceOrScan, Scan
from triweld.graph.ops.shifted_sums import Shifted, shifted_sum
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, product, substitute
from triweld.graph.symbolic.indexing import (
    Axes,
    Index,
    Shape,
    inverse_order,
    other_axes,
    picked,
    unflatten,
)

# A reduction, and how to compute it online if it is to share the pass of its shift.
PassMember = tuple[Node, Shifted | None]


class ReductionNest(PartialReductions):
    """Rows and their elements. With partial reductions, a program also sums its rows' columns."""

    kind = "reduction"
    matrix_loops, part_axes = "xr", (0,)

    @classmethod
    def around(cls, anchor: Node) -> LoopNest:
        rows, length = reduction_extents(anchor)
        is_by_tiles = isinstance(anchor.op, Partial) and anchor.attrs["axis"] == 1
        nest = TileReductionNest(b=1, m=rows, n=length) if is_by_tiles else cls(x=rows, r=length)
        nest.admit(anchor)
        return nest

    @property
    def grid(self) -> frozenset[str]:
        return frozenset("x")

    def renumbered(self, loops: Mapping[str, Size]) -> ReductionNest:
        """The same nest, with each of these loops visiting its iterations in another order."""

        def moved(index_map: IndexMap) -> IndexMap:
            return index_map._replace(at=tuple(substitute(i, loops) for i in index_map.at))

        other = copy.copy(self)
        other.index_maps = {x: moved(each) for x, each in self.index_maps.items()}
        other.reduction_reads = {x: moved(each) for x, each in self.reduction_reads.items()}
        return other

    def _locate(self, node: Node) -> IndexMap | None:
        if isinstance(node.op, ReduceOrScan) and not isinstance(node.op, Partial):
            return self._locate_reduction(node)
        # A column sum is complete only after the program's last row.
        return None if self._reads_a_partial_result(node) else super()._locate(node)

    def _locate_reduction(self, node: Node) -> IndexMap | None:
        if reduction_extents(node) != (self.extents["x"], self.extents["r"]):
            return None
        axes, at = reduced_axes(node), operand_index(node, self.loop("x"), self.loop("r"))
        if fixed := [x for x in node.operands if x in self.index_maps]:
            at, along_row = (
                self.index_maps[fixed[0]].at,
                self.index("r", picked(fixed[0].shape, axes)),
            )
            are_whole = all(self.index_maps[x].loops == self.domain for x in fixed)
            are_aligned = all(self._is_at(x, at, self.domain) for x in fixed)
            if not (are_whole and are_aligned) or picked(at, axes) != along_row:
                return None
        self.reduction_reads[node] = IndexMap(at, self.domain)
        if isinstance(node.op, Scan):
            return IndexMap(at, self.domain)
        return IndexMap(result_index(node, at), self.grid)

    def _grown_map(self, index_map: IndexMap, shape: Shape, grown: list[int]) -> IndexMap | None:
        """The map of a row's result that is broadcast back along that row, as in a softmax."""
        if index_map.loops != self.grid or product(picked(shape, grown)) != self.extents["r"]:
            return None
        along_row = dict(zip(grown, self.index("r", picked(shape, grown))))
        return IndexMap(tuple(along_row.get(k, i) for k, i in enumerate(index_map.at)), self.domain)


def row_passes(nodes: Iterable[Node]) -> list[list[PassMember]]:
    """The reductions in each pass over a long row. Each needs only those of earlier passes.

    An online softmax needs its shift only at the end, so its sum shares the pass of the maximum.
    A variance shares that of its mean in the same way.
    """
    ready_after: defaultdict[Value, int] = defaultdict(int)
    passes = defaultdict(list)
    for node in nodes:
        number = max((ready_after[value] for value in node.operands), default=0)
        online = shifted_sum(node)
        if online is not None and max(ready_after[x] for x in online.elements) < number:
            number -= 1
        else:
            online = None
        ready_after[node.result] = number + isinstance(node.op, Reduce)
        if isinstance(node.op, Reduce):
            passes[number].append((node, online))
    return [passes[number] for number in sorted(passes)]


def needs_a_storing_pass(body: Program, nest: LoopNest, stores: Mapping[Value, IndexMap]) -> bool:
    """Whether a long row is read once more for its stores, which else ride in its last pass."""
    along_row = [value for value, at in stores.items() if at.loops == nest.domain]
    passes = row_passes(body)
    has_a_last_loop = passes and not all(one_hot_sum(node, nest) for node, _ in passes[-1])
    return any(
        not has_a_last_loop or value in nest.index_maps or value.made_by(write, put)
        for value in along_row
    )


def reduced_axes(node: Node) -> Axes:
    return node.attrs["axes"] if "axes" in node.attrs else (node.attrs["axis"],)


def reduction_extents(node: Node) -> tuple[Size, Size]:
    """The number of rows, and the length of each. A partial reduction keeps its matrix's."""
    shape, axes = node.operands[0].shape, reduced_axes(node)
    if isinstance(node.op, Partial):
        return shape[0], shape[1]
    return product(picked(shape, other_axes(len(shape), axes))), product(picked(shape, axes))


def is_over_last_axes(node: Node) -> bool:
    """Whether the kernel's rows are those of its operand, and so contiguous if that is."""
    rank, axes = node.operands[0].rank, reduced_axes(node)
    return isinstance(node.op, Partial) or axes == tuple(range(rank - len(axes), rank))


def operand_index(node: Node, row: Size, position: Size) -> Index:
    shape, axes = node.operands[0].shape, reduced_axes(node)
    kept = other_axes(len(shape), axes)
    parts = unflatten(row, picked(shape, kept)) + unflatten(position, picked(shape, axes))
    return picked(parts, inverse_order(kept + axes))


def result_index(node: Node, at: Index) -> Index:
    """The element of a reduction's result that its operand's element `at` goes into."""
    axes = node.attrs["axes"]
    if node.attrs["keepdim"]:
        return tuple(0 if axis in axes else i for axis, i in enumerate(at))
    return picked(at, other_axes(len(at), axes))
