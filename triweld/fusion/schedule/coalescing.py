"""How a kernel's loops move through memory, and the loops that move a pointwise one best."""

from __future__ import annotations

from collections.abc import Mapping

from triweld.fusion.loops.nest import Nest
from triweld.fusion.loops.spec import Analysis, analyse
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, product, substitute, variables_of
from triweld.graph.symbolic.indexing import Axes, Shape, offset_of, picked

SHORTEST_TILED_AXIS = 16


def best_accesses(body: Program, strides: Mapping[Value, Shape], costs: CostModel) -> Accesses:
    """A pointwise kernel walks in the order of its output, or in tiles if it reads across that."""
    flat = Accesses(analyse(body, lambda value: costs.memory_order(strides[value])), strides, costs)
    shape = body.outputs[-1].shape
    is_one_shape = all(value.shape == shape for value in body.outputs)
    if flat.nest.kind != "pointwise" or not is_one_shape or not flat.bytes_strided():
        return flat

    def tiled(order: Axes) -> Accesses:
        *batch, rows, columns = picked(shape, order)
        nest = Nest("pointwise", b=product(batch), m=rows, n=columns)
        return Accesses(analyse(body, lambda _: order, nest), strides, costs)

    *outer, inner = costs.memory_order(strides[body.outputs[-1]])
    candidates = [
        tiled((*(other for other in outer if other != axis), axis, inner))
        for axis in outer
        if min(costs.guess(shape[axis]), costs.guess(shape[inner])) >= SHORTEST_TILED_AXIS
    ]
    return min([flat, *candidates], key=Accesses.bytes_strided)


class Accesses:
    """The offset of each load and store, in terms of the loop variables."""

    def __init__(self, found: Analysis, strides: Mapping[Value, Shape], costs: CostModel) -> None:
        self.found, self.nest, self.costs = found, found.nest, costs
        loads = [(value, place) for value, places in found.loads.items() for place in places]
        self.offsets = [
            (value, offset_of(place.at, strides[value]))
            for value, place in (*found.stores.items(), *loads)
            if len(place.at) == value.rank and not value.weak
        ]

    def full_size_tensors(self) -> list[Value]:
        """Those that take a whole tile of registers; a matmul's factors do not."""
        loops = self.nest.everywhere - {"b"}
        names = [(x, offset.variables) for x, offset in self.offsets if not isinstance(offset, int)]
        return [x for x, used in names if loops <= used and "k" not in used]

    def factor_offsets(self, walked: str, others: str) -> list[tuple[Value, Size]]:
        """Of the loads that fill a tile over the loop `walked` and one of the `others`."""
        used = ((value, offset, variables_of([offset])) for value, offset in self.offsets)
        return [(x, offset) for x, offset, names in used if walked in names and names & {*others}]

    def bytes_adjacent_along(self, loop: str) -> int:
        adjacent = (value for value, offset in self.offsets if self._step(offset, loop) == 1)
        return sum(map(self.costs.bytes, adjacent))

    def bytes_strided(self) -> int:
        """Of the tensors whose elements no inner loop visits side by side."""
        inner = self.nest.everywhere - {"b"}
        steps = (
            (value, {abs(self._step(offset, loop)) for loop in inner})
            for value, offset in self.offsets
        )
        return sum(
            self.costs.bytes(value) for value, found in steps if 1 not in found and found != {0}
        )

    def is_aligned(self, in_loop: bool) -> bool:
        """Whether a matmul can move 16 bytes at a time, in its loop or in its epilogue."""
        for value, offset in self.offsets:
            steps = {loop: self._step(offset, loop) for loop in self.nest.extents}
            if sum(step != 0 for step in steps.values()) < 2 or (steps["k"] != 0) != in_loop:
                continue
            runs = [self.nest.extents[loop] for loop, step in steps.items() if step == 1]
            amounts = [*map(self.costs.guess, runs), *(n for n in steps.values() if n != 1)]
            if not runs or any(amount * value.dtype.itemsize % 16 for amount in amounts):
                return False
        return True

    def _step(self, offset: Size, loop: str) -> int:
        """How far the offset moves from the loop's first iteration to its second."""
        start = dict.fromkeys(variables_of([offset]), 0)
        return self.costs.guess(substitute(offset, start | {loop: 1}) - substitute(offset, start))
