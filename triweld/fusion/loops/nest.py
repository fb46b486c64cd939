"""A kernel's loops, and where in them each value lives.

A value's `Place` gives its index in terms of the loop variables, one element for each iteration.
The result of a reduction or a matmul exists only at its place, so an op can join the kernel only
if it reads such values exactly there. Everything else can be computed at any index.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from triweld.fusion.loops.axes import (
    factor_keys,
    fold_axes,
    fold_extents,
    fold_index,
    matrix_axes,
    reduced_index,
    share_a_factor,
    summand_key,
)
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.generator import random
from triweld.graph.ops.lookup import put, take
from triweld.graph.ops.matmul import contracted_size, matmul, matmul_reads
from triweld.graph.ops.parts import Partial, spread_parts
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.reductions import Fold, Scan
from triweld.graph.ops.views import View, broadcast_to, view_base
from triweld.graph.symbolic.expressions import Size, ceil_divide, divisions_in, product, variable
from triweld.graph.symbolic.indexing import (
    Axes,
    Index,
    Shape,
    broadcast_index,
    counter,
    flatten,
    inverse_order,
    picked,
    unflatten,
)

Kind = Literal["pointwise", "reduction", "matmul", "attention", "scatter"]
MOST_DIVISIONS = 200


class Place(NamedTuple):
    """An index. If it visits each element exactly once, `loops` are those that it takes."""

    at: Index
    loops: frozenset[str] | None = None
    conditions: frozenset[Size] = frozenset()

    @property
    def is_too_complex(self) -> bool:
        """Each reshape of a transpose can double an index, so a chain of them has to be cut."""
        return divisions_in(self.at) > MOST_DIVISIONS


class Nest:
    """Loops: `x`; `x` over rows and `r` within one; or `b`, `m` and `n` over a matrix's tiles.

    A matmul adds `k`. Partial reductions live at `part`: the program's rows, or its tile's columns.
    """

    def __init__(self, kind: Kind, **extents: Size) -> None:
        self.kind, self.extents = kind, extents
        self.everywhere = frozenset(extents) - {"k"}
        self.places: dict[Value, Place] = {}
        self.fold_reads: dict[Node, Index] = {}
        self.products: list[Node] = []
        self.partners: dict[Node, Node] = {}  # products that are made in one loop
        self.operand_sums: dict[Node, int] = {}  # sums over `k` of the left (0) or right (1) factor
        self.part_size: int | None = None

    @staticmethod
    def around(node: Node) -> Nest:
        """The loops that a matmul, a fold or a put needs, with the node placed in them."""
        if node.op is put:
            return Nest("scatter", x=node.operands[1].type.numel)
        if node.op is matmul:
            batch, rows, columns = map(product, matrix_axes(node))
            nest = Nest("matmul", b=batch, m=rows, n=columns, k=contracted_size(node))
        elif isinstance(node.op, Partial) and node.attrs["axis"] == 1:
            nest = Nest("reduction", b=1, **dict(zip("mn", node.operands[0].shape)))
        else:
            nest = Nest("reduction", **dict(zip("xr", fold_extents(node))))
        nest.admit(node)
        return nest

    def loop(self, name: str) -> Size:
        return variable(name, self.extents[name])

    def counter(self, name: str) -> Size:
        return counter(name, self.extents[name])

    def index(self, name: str, shape: Shape) -> Index:
        return unflatten(self.loop(name), shape)

    def place_of(self, node: Node) -> Place:
        """Where a node of this nest is computed. A put is computed where its updates are."""
        if node.op is put:
            return Place(self.index("x", node.operands[1].shape), self.everywhere)
        return self.places[node.result]

    def walk(self, shape: Shape, order: Axes | None = None) -> Place | None:
        """A place for any value of `shape`, with its axes visited in `order`, if one fits."""
        order = tuple(range(len(shape))) if order is None else order
        for loops in (self.everywhere, {"x"}):
            names = [name for name in self.extents if name in loops]
            extents = tuple(self.extents[name] for name in names)
            if names and product(extents) == product(shape):
                flat = flatten(tuple(map(self.counter, names)), extents)
                at = picked(unflatten(flat, picked(shape, order)), inverse_order(order))
                return Place(at, frozenset(names))
        return None

    def admit(self, node: Node) -> bool:
        """Give `node` a place if it can have one."""
        if (place := self._place_for(node)) is not None:
            self.places[node.result] = place
        return place is not None

    def _place_for(self, node: Node) -> Place | None:
        if node.op is matmul:
            return self._product_place(node)
        if isinstance(node.op, Partial):
            return self._partial_place(node)
        if isinstance(node.op, Fold):
            return self._operand_sum_place(node) if self.products else self._fold_place(node)
        return self._elementwise_place(node)

    def reads(self, node: Node, place: Place) -> list[tuple[Value, Place]]:
        """Where `node` reads its operands when it is computed at `place`."""
        op, (at, loops, conditions) = node.op, place

        def spread(value: Value, shape: Shape) -> tuple[Value, Place]:
            is_once = value.type.numel == product(shape)
            index = broadcast_index(at, value.shape)
            return value, Place(index, loops if is_once else None, conditions)

        if isinstance(op, Pointwise) or op in (broadcast_to, random):
            return [spread(value, node.result.shape) for value in node.operands]
        if isinstance(op, View):
            return [
                (value, Place(index, op.destination and loops, conditions.union(guards)))
                for value, index, guards in op.reads(node, at)
            ]
        if isinstance(op, Fold):
            loops = None if node in self.operand_sums else self.everywhere
            return [(node.operands[0], Place(self.fold_reads[node], loops))]
        if op is matmul:
            factors = matmul_reads(node, at, variable("k", contracted_size(node)))
            totals = [(total, place) for total in node.operands[2:]]
            return [(read.value, Place(read.at)) for read in factors] + totals
        if op is take:
            x, *indices = node.operands
            # Each use reads at positions of its own, so no two may look alike.
            label = f"{id(node)}:{hash(place)}"
            loaded = tuple(variable(f"{label}:{axis}", size) for axis, size in enumerate(x.shape))
            return [
                (x, Place(loaded, None, conditions)),
                *(spread(i, node.result.shape) for i in indices),
            ]
        return [spread(value, node.operands[1].shape) for value in node.operands[1:]]

    def _elementwise_place(self, node: Node) -> Place | None:
        placed = [value for value in node.operands if value in self.places]
        op = node.op
        if not placed or not isinstance(op, Pointwise | View):
            return None
        if "r" in self.extents and any("part" in (self.places[x].loops or ()) for x in placed):
            return None  # it is complete only after the last row
        if op is spread_parts:
            is_own = self.places[placed[0]] == self._part_place(1, node.attrs["size"])
            return self.walk(node.result.shape) if is_own else None
        if isinstance(op, View) and op.destination is not None:
            at, loops, _ = self.places[placed[-1]]
            return Place(op.destination(at, *node.operands, **node.attrs), loops)
        if isinstance(op, View) and op is not broadcast_to:
            return None
        widest = max(placed, key=lambda value: len(self.places[value].loops or ()))
        place = self._broadcast_place(widest, node.result.shape)
        if place is None:
            return None
        is_aligned = all(
            self._is_at(value, broadcast_index(place.at, value.shape), place.loops)
            for value in placed
        )
        return place if is_aligned else None

    def _is_at(self, value: Value, at: Index, loops: frozenset[str] | None) -> bool:
        """The index of a loop that runs once is 0, so indices alone do not tell loops apart."""
        own, own_loops, _ = self.places[value]
        is_same_element = own == at or flatten(own, value.shape) == flatten(at, value.shape)
        return is_same_element and set(own_loops or ()) <= set(loops or ())

    def _broadcast_place(self, value: Value, shape: Shape) -> Place | None:
        padding = len(shape) - value.rank
        at, loops = (0,) * padding + self.places[value].at, self.places[value].loops
        grown = [k for k, size in enumerate((1,) * padding + value.shape) if size != shape[k]]
        if not grown:
            return Place(at, loops)
        if loops != {"x"} or product(picked(shape, grown)) != self.extents.get("r"):
            return None
        along_row = dict(zip(grown, self.index("r", picked(shape, grown))))
        return Place(tuple(along_row.get(k, i) for k, i in enumerate(at)), self.everywhere)

    def _fold_place(self, node: Node) -> Place | None:
        (x,), axes = node.operands, fold_axes(node)
        if fold_extents(node) != (self.extents.get("x"), self.extents.get("r")):
            return None
        at = fold_index(node, self.loop("x"), self.loop("r"))
        if x in self.places:
            folded = picked(x.shape, axes)
            at, loops, _ = self.places[x]
            follows_row = picked(at, axes) == self.index("r", folded)
            if loops != self.everywhere or not follows_row:
                return None
        self.fold_reads[node] = at
        if isinstance(node.op, Scan):
            return Place(at, self.everywhere)
        return Place(reduced_index(node, at), frozenset("x"))

    def _product_place(self, node: Node) -> Place | None:
        """A further product continues an accumulation, or shares a factor with the first."""
        axes = matrix_axes(node)
        if self.kind != "matmul" or [*map(product, axes)] != [self.extents[name] for name in "bmn"]:
            return None
        at = tuple(i for name, shape in zip("bmn", axes) for i in self.index(name, shape))
        if self.products:
            first, totals = self.products[0], [x for x in node.operands[2:] if x in self.places]
            is_alike = node.operands[0].dtype == first.operands[0].dtype
            if not is_alike or any(view_base(x) in self.places for x in node.operands[:2]):
                return None
            if not totals and len(self.products) == 1 and share_a_factor(first, node):
                self.partners[first] = node
            elif (
                not totals
                or totals[0].node is not self.products[-1]
                or self.partners
                or not self._is_at(totals[0], at, self.everywhere)
            ):
                return None
        self.products.append(node)
        return Place(at, self.everywhere)

    def _partial_place(self, node: Node) -> Place | None:
        (x,), axis, size = node.operands, node.attrs["axis"], node.attrs["size"]
        names = "mn" if axis else "xr"
        if x.shape != tuple(map(self.extents.get, names)) or self.extents.get("b", 1) != 1:
            return None
        at = tuple(map(self.counter, names))
        is_misplaced = x in self.places and not (
            self._is_at(x, at, self.everywhere) and self.places[x].loops == self.everywhere
        )
        if is_misplaced or self.part_size not in (None, size):
            return None
        self.fold_reads[node], self.part_size = at, size
        return self._part_place(axis, size)

    def _part_place(self, axis: int, size: int) -> Place | None:
        if size != self.part_size:
            return None
        divided, kept = ("n", "m") if axis else ("x", "r")
        at = counter("part", ceil_divide(self.extents[divided], size)), self.counter(kept)
        return Place(at[::-1] if axis else at, frozenset(["part", kept]))

    def _operand_sum_place(self, node: Node) -> Place | None:
        keys = factor_keys(self.products[0])
        if (key := summand_key(node)) is None or key not in keys:
            return None
        side = self.operand_sums[node] = keys.index(key)
        at = self.fold_reads[node] = fold_index(node, self.loop("mn"[side]), self.loop("k"))
        return Place(reduced_index(node, at), frozenset("mn"[side]))
