"""The address of each of a kernel's loads and stores, and how well its loops coalesce them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.memory.order import step_of
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, bound, extents_of, variables_of
from triweld.graph.symbolic.indexing import Index, Shape, offset_of
from triweld.support.tensors import distinct_elements


class Addresses:
    def __init__(
        self,
        body: Program,
        nest: LoopNest,
        strides: Mapping[Value, Shape],
        model: TimeModel,
    ) -> None:
        self.nest, self.strides, self.model = nest, strides, model
        self.stores, self.loads = nest.accesses(body, lambda x: model.memory_order(strides[x]))
        loads = [(value, each) for value, maps in self.loads.items() for each in maps]
        self.offsets = [
            (value, offset_of(index_map.at, strides[value]))
            for value, index_map in (*self.stores.items(), *loads)
            if len(index_map.at) == value.rank and not value.weak
        ]

    def step(self, offset: Size, loop: str) -> int:
        """How far an offset moves from the loop's first iteration to its second."""
        return step_of(offset, loop, self.model)

    def gathered_loops(self, offset: Size) -> frozenset[str]:
        """The loops that move an offset only through an index that is loaded."""
        return self.nest.loops_in((offset,)) - variables_of([offset])

    def whole_tiles(self) -> list[Value]:
        """A tensor for each access that takes a register for every element of the kernel's tile."""
        tile = self.nest.domain - {"b"}
        inner = self.nest.extents.keys() - self.nest.domain
        used = ((value, self.nest.loops_in((offset,))) for value, offset in self.offsets)
        return [value for value, loops in used if tile <= loops and not inner & loops]

    def varying_with(self, loop: str, others: str) -> list[tuple[Value, Size]]:
        """The accesses that fill a tile over `loop` and one of the `others`."""
        used = ((value, offset, variables_of([offset])) for value, offset in self.offsets)
        return [(x, offset) for x, offset, loops in used if loop in loops and loops & {*others}]

    def contiguous_bytes(self, loop: str) -> int:
        """The size of the tensors whose elements are adjacent along `loop`."""
        return sum(
            self.model.bytes(x) for x, offset in self.offsets if self.step(offset, loop) == 1
        )

    def uncoalesced_bytes(self) -> int:
        """The size of the tensors whose elements are adjacent along none of a tile's loops."""
        tile = self.nest.domain - {"b"}
        steps = ((x, {abs(self.step(offset, loop)) for loop in tile}) for x, offset in self.offsets)
        return sum(self.model.bytes(x) for x, found in steps if 1 not in found and found != {0})

    def bytes_moved(self, model: TimeModel) -> int:
        """The traffic at the sizes of `model`, with each tensor read or written once."""
        return sum(self.bytes_of_each(model).values())

    def bytes_of_each(self, model: TimeModel) -> dict[Value, int]:
        moved, stores = {}, [(value, [index_map]) for value, index_map in self.stores.items()]
        for value, maps in (*self.loads.items(), *stores):
            if not value.weak:
                shape, strides = (
                    [*map(model.guess, x)] for x in (value.shape, self.strides[value])
                )
                reached = sum(self._reach(at, model) for at in {each.at for each in maps})
                moved[value] = (
                    min(distinct_elements(shape, strides), reached) * value.dtype.itemsize
                )
        return moved

    def _reach(self, at: Index, model: TimeModel) -> int:
        """How many elements an access can touch. A slice or a gather does not touch all."""
        extents = {name: extent for i in at for name, extent in extents_of(i).items()}
        extents = {**self.nest.extents, **extents}
        iterations = math.prod(model.guess(extents.get(x, 1)) for x in self.nest.loops_in(at))
        ends = [(bound(i, upper=False), bound(i, upper=True)) for i in at]
        spans = [high - low + 1 for low, high in ends if low is not None and high is not None]
        if len(spans) < len(ends):
            return iterations
        return min(iterations, max(math.prod(map(model.guess, spans)), 0))
