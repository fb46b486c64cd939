"""A kernel's loop nest, and the index at which it computes each value.

An *anchor* is an op that dictates loops: a GEMM, a reduction, a scan or a scatter. Its result
exists only at the index where those loops produce it, such as `[m, n]` for a GEMM. An op that reads
it can join the kernel only if it reads exactly that element, and then its own index is fixed too.
Values that depend on no anchor have no fixed index, and can be computed at any.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from triweld.fusion.limits import MOST_DIVISIONS
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import take, walked_position
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.views import View, broadcast_to
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, divisions_in, product, variable, variables_of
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
from triweld.support.errors import TriweldError


class NotOneKernel(TriweldError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"this group cannot be one kernel: {reason}")
        self.reason = reason


class IndexMap(NamedTuple):
    """A map from the loop variables to an element of a tensor."""

    at: Index
    # The loops that visit each element exactly once. None if the map is no such bijection, as for
    # a broadcast or a slice. Only a bijection can be stored.
    loops: frozenset[str] | None = None
    conditions: frozenset[Size] = frozenset()  # the map holds where none of these is negative

    @property
    def is_too_complex(self) -> bool:
        return divisions_in(self.at) > MOST_DIVISIONS

    def broadcast(self, value: Value, shape: Shape) -> IndexMap:
        """The map for `value`, where it is broadcast to the `shape` that this map indexes."""
        loops = self.loops if value.type.numel == product(shape) else None
        return IndexMap(broadcast_index(self.at, value.shape), loops, self.conditions)


class Accesses(NamedTuple):
    """Where a kernel stores each output, and where it loads each input."""

    stores: dict[Value, IndexMap]
    loads: dict[Value, list[IndexMap]]


class LoopNest:
    """A kernel's loops. Each kind of kernel names its own, and says which anchors fit them."""

    kind: ClassVar[str]
    # So many leading operands of an anchor are loaded from memory, unless `operands` fuses them.
    streamed_operands: ClassVar[int] = 0

    def __init__(self, **extents: Size) -> None:
        self.extents = extents
        self.domain = frozenset(extents)  # the loops that elementwise ops run in
        self.index_maps: dict[Value, IndexMap] = {}  # of the values whose index is fixed
        self.reduction_reads: dict[Node, IndexMap] = {}  # where each one reads its operand
        self.gemms: list[Node] = []
        self._loaded_indices: dict[str, frozenset[str]] = {}  # with the loops that each varies with
        self.parts: dict[str, int] = {}  # the loop that partial reductions divide, with their size

    @classmethod
    def around(cls, anchor: Node) -> LoopNest:
        """The loops that `anchor` needs, with it in them."""
        raise NotImplementedError

    @property
    def grid(self) -> frozenset[str]:
        """The loops whose blocks go to different programs."""
        return self.domain

    @property
    def part_size(self) -> int | None:
        return next(iter(self.parts.values()), None)

    def loop(self, name: str) -> Size:
        return variable(name, self.extents[name])

    def counter(self, name: str) -> Size:
        """As `loop`, but 0 if the loop runs only once."""
        return counter(name, self.extents[name])

    def index(self, name: str, shape: Shape) -> Index:
        """The index into `shape` of one loop that runs over all of it."""
        return unflatten(self.loop(name), shape)

    def index_map_of(self, node: Node) -> IndexMap:
        return self.index_maps[node.result]

    def covering_map(self, shape: Shape, order: Axes | None = None) -> IndexMap | None:
        """A bijection from these loops to `shape`, with its axes nested in `order`, if one fits."""
        order = tuple(range(len(shape))) if order is None else order
        for loops in (self.domain, self.grid):
            names = [name for name in self.extents if name in loops]
            extents = tuple(self.extents[name] for name in names)
            if product(extents) == product(shape):
                flat = flatten(tuple(map(self.counter, names)), extents)
                at = picked(unflatten(flat, picked(shape, order)), inverse_order(order))
                return IndexMap(at, loops)
        return None

    def admit(self, node: Node) -> bool:
        """Fix the index of `node` in these loops, if it fits."""
        if (index_map := self._locate(node)) is not None:
            self.index_maps[node.result] = index_map
        return index_map is not None

    def why_not(self, node: Node) -> str:
        """For the user: why `admit` has refused `node`."""
        if node.op is take:
            return "a gather may read any element"
        if isinstance(node.op, Pointwise | View):
            return "it is read at other indices than where it is computed"
        return "the two need different loops"

    def reads(self, node: Node, index_map: IndexMap) -> list[tuple[Value, IndexMap]]:
        """Where `node` reads its operands, when it is computed at `index_map`."""
        op, (at, loops, conditions) = node.op, index_map
        if node in self.reduction_reads:
            return [(x, self.reduction_reads[node]) for x in node.operands]
        if isinstance(op, View) and op is not broadcast_to:
            return [
                (value, IndexMap(index, op.destination and loops, conditions.union(guards)))
                for value, index, guards in op.reads(node, at)
            ]
        if op is not take:
            return [(x, index_map.broadcast(x, node.result.shape)) for x in node.operands]
        # A gather's loaded indices become variables, which no other use of it may share.
        (source, *indices), label = node.operands, f"{id(node)}:{hash(index_map)}"
        reads, position = [(x, index_map.broadcast(x, node.result.shape)) for x in indices], []
        for axis, ((index, read), size) in enumerate(zip(reads, source.shape)):
            walked = walked_position(index, read.at, size)
            self._loaded_indices[name := f"{label}:{axis}"] = self.loops_in(read.at)
            position.append(variable(name, size) if walked is None else walked)
        return [(source, IndexMap(tuple(position), None, conditions)), *reads]

    def loops_in(self, at: Index) -> frozenset[str]:
        """The loops that an index varies with, also by way of the indices that a gather loads."""
        return frozenset().union(*(self._loaded_indices.get(x, [x]) for x in variables_of(at)))

    def accesses(self, body: Program, memory_order: Callable[[Value], Axes]) -> Accesses:
        """Propagate index maps backward, from the outputs to the inputs."""
        uses: dict[Value, dict[IndexMap, None]] = defaultdict(dict)
        stores: dict[Value, IndexMap] = {}
        outputs = set(body.outputs)
        for node in reversed(_with_copies_first(body) if self.reduction_reads else body.nodes):
            value = node.result
            if value in outputs:
                alike = [stores[x] for x in stores if self._are_stored_alike(x, value)]
                copied = uses.get(node.operands[0], ()) if node.op is materialize else ()
                in_use = [*uses[value], *alike, *(copied if self.reduction_reads else ())]
                stores[value] = self._store_map(node, in_use, memory_order(value))
                uses[value][stores[value]] = None
            for index_map in uses.pop(value, ()):
                for operand, read in self.reads(node, index_map):
                    uses[operand][read] = None
        if len(stores) < len(outputs):
            raise NotOneKernel("it gives back one of its inputs")
        return Accesses(stores, {value: list(uses[value]) for value in body.inputs})

    def _are_stored_alike(self, earlier: Value, value: Value) -> bool:
        return earlier.shape == value.shape

    def _store_map(self, node: Node, in_use: Sequence[IndexMap], order: Axes) -> IndexMap:
        """Where an output is stored. One with no fixed index can take any bijection.

        One that is `in_use` is best, since the kernel computes its operands there anyway.
        """
        if node.result in self.index_maps:
            return self.index_maps[node.result]
        bijections = (index_map for index_map in in_use if index_map.loops is not None)
        if found := next(bijections, None) or self.covering_map(node.result.shape, order):
            return found
        raise NotOneKernel(f"{node.result.type} does not fit its loops")

    def _locate(self, node: Node) -> IndexMap | None:
        """The index of an elementwise op that follows an anchor. Subclasses add their anchors."""
        fixed, op = [value for value in node.operands if value in self.index_maps], node.op
        if not fixed or not isinstance(op, Pointwise | View):
            return None
        if isinstance(op, View) and op is not broadcast_to:
            at, loops, _ = self.index_maps[fixed[-1]]
            return op.destination and IndexMap(
                op.destination(at, *node.operands, **node.attrs), loops
            )
        widest = max(fixed, key=lambda value: len(self.index_maps[value].loops or ()))
        found = self._broadcast_map(widest, node.result.shape)
        is_aligned = found is not None and all(
            self._is_at(value, broadcast_index(found.at, value.shape), found.loops)
            for value in fixed
        )
        return found if is_aligned else None

    def _is_at(self, value: Value, at: Index, loops: frozenset[str] | None) -> bool:
        """Whether `value` is computed at `at`, in those loops. One that runs once has index 0."""
        own, own_loops, _ = self.index_maps[value]
        is_same_element = own == at or flatten(own, value.shape) == flatten(at, value.shape)
        return is_same_element and set(own_loops or ()) <= set(loops or ())

    def _broadcast_map(self, value: Value, shape: Shape) -> IndexMap | None:
        """The index of `value` once it is broadcast to `shape`."""
        padding, (at, loops, _) = len(shape) - value.rank, self.index_maps[value]
        grown = [k for k, size in enumerate((1,) * padding + value.shape) if size != shape[k]]
        padded = IndexMap((0,) * padding + at, loops)
        return self._grown_map(padded, shape, grown) if grown else padded

    def _grown_map(self, index_map: IndexMap, shape: Shape, grown: list[int]) -> IndexMap | None:
        """The map with a loop for the `grown` axes of `shape`, if this kind has one to spare."""
        return None


def _with_copies_first(body: Program) -> list[Node]:
    """The nodes, with each copy ahead of its operand's other readers, to share their index."""
    places: dict[Node | None, float] = {}
    for position, node in enumerate(body.nodes):
        is_a_copy = node.op is materialize and node.operands[0].node in places
        places[node] = places[node.operands[0].node] + 0.5 if is_a_copy else position
    return sorted(body.nodes, key=places.__getitem__)
