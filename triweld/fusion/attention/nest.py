"""The loops of an attention kernel, and where each value lives in them.

A program has one `b` and a block of rows `m`, and walks blocks of `j`. At each it makes tiles of
*inner* products, which contract a whole head at once, and adds a function of them to its *totals*:
products and folds over `j`. `d` and `e` count the elements of heads, of up to two sizes. For the
gradient of a bias a program has one tile instead, and sums it over the batch indices `g`.
"""

from __future__ import annotations

import copy

from triweld.fusion.loops.nest import Nest, Place
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.matmul import contracted_size, matmul, matmul_reads, swapped
from triweld.graph.ops.pointwise import maximum
from triweld.graph.ops.reductions import Reduce, reduce_sum
from triweld.graph.symbolic.expressions import Size, product, variables_of
from triweld.graph.symbolic.indexing import Index, other_axes, picked, unflatten

WIDEST_HEAD = 256
TILE = frozenset("bmj")


class Mismatch(Exception):
    """Why some ops are not one attention kernel, in words for the user."""


class ScoreNest(Nest):
    """With `by_columns`, `m` counts the columns of `scores` and `j` its rows."""

    def __init__(self, scores: Node, by_columns: bool) -> None:
        *batch, rows, columns = swapped(scores.result.shape, by_columns)
        super().__init__("attention", b=product(batch), m=rows, j=columns)
        at = (*self.index("b", tuple(batch)), self.counter("m"), self.counter("j"))
        self.places[scores.result] = Place(swapped(at, by_columns), TILE)
        self.totals: dict[Node, Read] = {}  # each with the tile that it adds up
        self.has_one_tile = False

    def copy(self) -> ScoreNest:
        other = copy.copy(self)
        vars(other).update((name, copy.copy(item)) for name, item in vars(self).items())
        return other

    @property
    def grid(self) -> frozenset[str]:
        return TILE if self.has_one_tile else TILE - {"j"}

    @property
    def is_16_bit(self) -> bool:
        return all(node.operands[0].dtype.itemsize == 2 for node in self.products)

    def head(self, size: Size) -> str:
        """The loop over the elements of a head of this size."""
        for name in "de":
            if self.extents.setdefault(name, size) == size:
                return name
        raise Mismatch("its heads come in more than two sizes")

    def is_tile(self, value: Value) -> bool:
        return value in self.places and self.places[value].loops == TILE

    def _place_for(self, node: Node) -> Place | None:
        if node.op is matmul:
            return self._product_place(node)
        if isinstance(node.op, Reduce):
            return self._total_place(node, node.op)
        return self._elementwise_place(node)

    def reads(self, node: Node, place: Place) -> list[tuple[Value, Place]]:
        if node.op is not matmul:
            return super().reads(node, place)
        if place.conditions:
            raise Mismatch("its scores are padded or joined to others")
        starts = [(total, place) for total in node.operands[2:]]
        return [(read.value, Place(read.at)) for read in self.factors(node, place.at)] + starts

    def factors(self, node: Node, at: Index) -> tuple[Read, Read]:
        """A product's factor that goes with the program's rows, and the one that `j` walks."""
        k = self.counter("j" if node in self.totals else self.head(contracted_size(node)))
        left, right = matmul_reads(node, at, k)
        for first, second in ((left, right), (right, left)):
            own, other = (variables_of(read.at) - set("bgde") for read in (first, second))
            is_first = first == self.totals[node] if node in self.totals else own <= {"m"}
            if is_first and other <= {"j"}:
                return first, second
        raise Mismatch("its scores are not read row by row")

    def _product_place(self, node: Node) -> Place | None:
        for side, name in enumerate(("transpose_x", "transpose_y")):
            tile, other = node.operands[side], node.operands[1 - side]
            if not self.is_tile(tile) or other in self.places or self.has_one_tile:
                continue
            *batch, row, k = swapped(self.places[tile].at, node.attrs[name] != bool(side))
            is_along_j = (k, contracted_size(node)) == (self.counter("j"), self.extents["j"])
            is_unspread = product(node.result.shape[:-2]) == product(tile.shape[:-2])
            if not (is_along_j and is_unspread) or "j" in variables_of([*batch, row]):
                continue
            head = self.head(node.result.shape[-1 - side])
            at = (*[0] * (node.result.rank - tile.rank), *batch, row, self.counter(head))
            self.totals[node] = Read(tile, self.places[tile].at)
            return Place(swapped(at, bool(side)), frozenset(["b", "m", head]))
        return None

    def _total_place(self, node: Node, op: Reduce) -> Place | None:
        (x,), axes = node.operands, node.attrs["axes"]
        is_known = op is reduce_sum or op.combine is maximum
        if not (is_known and self.is_tile(x) and x.dtype.is_floating_point) or self.has_one_tile:
            return None
        at, kept, sizes = self.places[x].at, other_axes(x.rank, axes), picked(x.shape, axes)
        has_all_keys = product(sizes) == self.extents["j"]
        is_along_j = has_all_keys and picked(at, axes) == self.index("j", sizes)
        loops = TILE - {"j"}
        if not is_along_j or "j" in variables_of(picked(at, kept)):
            batch = [axis for axis in range(x.rank) if variables_of([at[axis]]) <= {"b"}]
            is_apart = "b" not in variables_of(picked(at, other_axes(x.rank, batch)))
            if op is not reduce_sum or self.totals or not (is_apart and set(axes) <= set(batch)):
                return None
            at, loops = self._summed_over_the_batch(x, batch, axes), TILE
        self.totals[node], self.fold_reads[node] = Read(x, at), at
        if node.attrs["keepdim"]:
            return Place(tuple(0 if axis in axes else i for axis, i in enumerate(at)), loops)
        return Place(picked(at, kept), loops)

    def _summed_over_the_batch(self, x: Value, batch: list[int], axes: Index) -> Index:
        """Count the batch anew: `g` for the axes that are summed, and `b` for the others."""
        at = dict(enumerate(self.places[x].at))
        for name, is_summed in (("b", False), ("g", True)):
            counted = [axis for axis in batch if (axis in axes) == is_summed]
            self.extents[name] = product(sizes := picked(x.shape, counted))
            at |= zip(counted, unflatten(self.loop(name), sizes))
        self.places.clear()
        self.has_one_tile = True
        return tuple(at.values())
