"""The loops of an attention kernel.

A program takes one batch index `b` and a block of rows `m`, and loops over blocks of keys `j`. In
the kernel for the gradients of K and V, the rows are keys and `j` runs over queries. Each step has:

- *score GEMMs*, such as `Q @ K.T`, which contract a whole head dimension and give an `[m, j]` tile;
- elementwise ops on those tiles;
- *accumulators*: GEMMs such as `P @ V`, and reductions, which contract `j`.

`d` and `e` run over head dimensions, of which there may be two sizes. A kernel that
`stores_tiles` has no loop over keys: each program computes one `[m, j]` tile of its result. For the
gradient of a bias, it sums that tile over the batch indices `g`.
"""

from __future__ import annotations

import copy
from typing import Self

from triweld.fusion.loops.nest import IndexMap, LoopNest, NotOneKernel
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.matmul import contracted_size, matmul, matmul_reads, swapped
from triweld.graph.ops.pointwise import maximum
from triweld.graph.ops.reductions import Reduce, reduce_sum
from triweld.graph.symbolic.expressions import Size, product, variables_of
from triweld.graph.symbolic.indexing import Index, other_axes, picked, unflatten

TILE, ROW = frozenset("bmj"), frozenset("bm")
HEAD_LOOPS = "de"


class ScoreNest(LoopNest):
    """The loops around a GEMM's `scores`. With `by_columns`, `m` runs over their columns."""

    kind = "attention"

    def __init__(self, scores: Node, by_columns: bool) -> None:
        *batch, rows, columns = swapped(scores.result.shape, by_columns)
        super().__init__(b=product(batch), m=rows, j=columns)
        at = (*self.index("b", tuple(batch)), self.counter("m"), self.counter("j"))
        self.index_maps[scores.result] = IndexMap(swapped(at, by_columns), TILE)
        self.accumulators: dict[Node, Read] = {}  # each with the tile that it takes in
        self.stores_tiles = False

    def copy(self) -> Self:
        """A copy, for trying whether an op fits."""
        other = copy.copy(self)
        vars(other).update((name, copy.copy(item)) for name, item in vars(self).items())
        return other

    @property
    def grid(self) -> frozenset[str]:
        return TILE if self.stores_tiles else ROW

    @property
    def head_extents(self) -> dict[str, Size]:
        return {name: self.extents[name] for name in HEAD_LOOPS if name in self.extents}

    def head_loop(self, size: Size) -> str:
        """The loop over a head dimension of this size. It is added if there is none."""
        for name in HEAD_LOOPS:
            if self.extents.setdefault(name, size) == size:
                return name
        raise NotOneKernel("it has more than two different head dimensions")

    def is_tile(self, value: Value) -> bool:
        return value in self.index_maps and self.index_maps[value].loops == TILE

    def reads(self, node: Node, index_map: IndexMap) -> list[tuple[Value, IndexMap]]:
        if node.op is not matmul:
            return super().reads(node, index_map)
        if index_map.conditions:
            raise NotOneKernel("its scores are padded or concatenated")
        operands = [(x.value, IndexMap(x.at)) for x in self.operands(node, index_map.at)]
        return operands + [(initial, index_map) for initial in node.operands[2:]]

    def operands(self, gemm: Node, at: Index) -> tuple[Read, Read]:
        """The operand that has the program's rows, and then the one that is streamed along `j`."""
        tile = self.accumulators.get(gemm)
        k = self.counter("j" if tile else self.head_loop(contracted_size(gemm)))
        left, right = matmul_reads(gemm, at, k)
        for first, second in ((left, right), (right, left)):
            own, other = (variables_of(read.at) - set("bgde") for read in (first, second))
            if (first == tile if tile else own <= {"m"}) and other <= {"j"}:
                return first, second
        raise NotOneKernel("its scores are not read row by row")

    def loaded_operands(self, node: Node) -> range:
        """Which of `reads(node, ...)` are a Q, K or V, as opposed to a tile of scores."""
        return range(1 if node in self.accumulators else 0, 2 if node.op is matmul else 0)

    def _locate(self, node: Node) -> IndexMap | None:
        if node.op is matmul:
            return self._locate_gemm(node)
        if isinstance(node.op, Reduce):
            return self._locate_reduction(node, node.op)
        return super()._locate(node)

    def _locate_gemm(self, node: Node) -> IndexMap | None:
        """Place a GEMM as an accumulator, with a tile on either side."""
        for side, flag in enumerate(("transpose_x", "transpose_y")):
            tile, other = node.operands[side], node.operands[1 - side]
            if not self.is_tile(tile) or other in self.index_maps or self.stores_tiles:
                continue
            *batch, row, k = swapped(self.index_maps[tile].at, node.attrs[flag] != bool(side))
            contracts_j = (k, contracted_size(node)) == (self.counter("j"), self.extents["j"])
            keeps_the_batch = product(node.result.shape[:-2]) == product(tile.shape[:-2])
            if not (contracts_j and keeps_the_batch) or "j" in variables_of([*batch, row]):
                continue
            head = self.head_loop(node.result.shape[-1 - side])
            at = (*[0] * (node.result.rank - tile.rank), *batch, row, self.counter(head))
            self.accumulators[node] = Read(tile, self.index_maps[tile].at)
            return IndexMap(swapped(at, bool(side)), ROW | {head})
        return None

    def _locate_reduction(self, node: Node, op: Reduce) -> IndexMap | None:
        """Place a sum or a maximum over `j`, or a sum over batch axes."""
        (x,), axes = node.operands, node.attrs["axes"]
        is_supported = op is reduce_sum or op.combine is maximum
        if (
            not (is_supported and self.is_tile(x) and x.dtype.is_floating_point)
            or self.stores_tiles
        ):
            return None
        at, loops = self.index_maps[x].at, ROW
        kept, sizes = other_axes(x.rank, axes), picked(x.shape, axes)
        is_over_j = product(sizes) == self.extents["j"] and picked(at, axes) == self.index(
            "j", sizes
        )
        if not is_over_j or "j" in variables_of(picked(at, kept)):
            batch = [axis for axis in range(x.rank) if variables_of([at[axis]]) <= {"b"}]
            is_separable = "b" not in variables_of(picked(at, other_axes(x.rank, batch)))
            is_over_the_batch = is_separable and set(axes) <= set(batch)
            if op is not reduce_sum or self.accumulators or not is_over_the_batch:
                return None
            at, loops = self._split_the_batch(x, batch, axes), TILE
        self.accumulators[node], self.reduction_reads[node] = Read(x, at), IndexMap(at, TILE)
        if node.attrs["keepdim"]:
            return IndexMap(tuple(0 if axis in axes else i for axis, i in enumerate(at)), loops)
        return IndexMap(picked(at, kept), loops)

    def _split_the_batch(self, x: Value, batch: list[int], summed: Index) -> Index:
        """Let `g` run over the batch axes that are summed, and `b` over the others."""
        at = dict(enumerate(self.index_maps[x].at))
        for name, is_summed in (("b", False), ("g", True)):
            axes = [axis for axis in batch if (axis in summed) == is_summed]
            self.extents[name] = product(sizes := picked(x.shape, axes))
            at |= zip(axes, unflatten(self.loop(name), sizes))
        self.index_maps.clear()  # they are in terms of the old `b`
        self.stores_tiles = True
        return tuple(at.values())
