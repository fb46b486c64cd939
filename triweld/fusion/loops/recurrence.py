"""The loops of a recurrence: a program takes some rows `m` of the batch through all steps `g`.

In each step it computes blocks `n` of the units, from products over `k`. In a stepwise launch a
program takes only one block of one step.
"""

from __future__ import annotations

from collections.abc import Callable

from triweld.fusion.loops.nest import Accesses, IndexMap, LoopNest, NotOneKernel
from triweld.fusion.loops.spec import register_kind
from triweld.graph.nodes import Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.views import is_plain_view, look_through_views
from triweld.graph.program import Program
from triweld.graph.recurrence import member_counts, recurrence
from triweld.graph.symbolic.expressions import Size, at_most
from triweld.graph.symbolic.indexing import Axes, Index

LARGEST_UNDIVIDED = 512 << 10  # bytes of weight; with less, threads would mostly wait


class RecurrenceNest(LoopNest):
    kind = "recurrence"

    def __init__(self, body: Program) -> None:
        *others, self.anchor = body.nodes
        are_free = all(is_plain_view(x.result) or x.op is fill_constant for x in others)
        self.states = [
            y for y, x in zip(self.anchor.results, self.anchor.operands[1:]) if x.rank == 2
        ]
        gives_its_own = {*self.states} <= {*body.outputs} <= {*self.anchor.results}
        if not (self.anchor.op is recurrence and are_free and gives_its_own):
            raise NotOneKernel("it has to be views and one recurrence, which gives its states")
        weight, *_, x = self.anchor.operands
        super().__init__(
            m=x.shape[1], n=self.anchor.attrs["units"], k=weight.shape[0], g=x.shape[0]
        )

    @property
    def grid(self) -> frozenset[str]:
        return frozenset("m")

    @property
    def has_a_large_weight(self) -> bool:
        """Whether a CPU's threads gain by dividing the units."""
        weight = self.anchor.operands[0]
        return not at_most(weight.type.numel * weight.dtype.itemsize, LARGEST_UNDIVIDED)

    def members(self, x: Value, *leading: Size) -> list[Index]:
        """The index of each member of a tensor."""
        (count,) = member_counts([x], units := self.anchor.attrs["units"])
        return [(*leading, k * units + self.loop("n")) for k in range(count)]

    def accesses(self, body: Program, memory_order: Callable[[Value], Axes]) -> Accesses:
        (weight, *operands), rows = self.anchor.operands, (self.loop("g"), self.loop("m"))
        loads: dict[Value, list[IndexMap]] = {x: [] for x in body.inputs}
        for x, leading in [
            (weight, (self.loop("k"),)),
            *((x, rows[3 - x.rank :]) for x in operands),
        ]:
            for base, at in (look_through_views(x, at) for at in self.members(x, *leading)):
                loads.get(base, []).append(IndexMap(at))
        return Accesses({y: IndexMap(self.members(y, *rows)[0]) for y in body.outputs}, loads)


register_kind(RecurrenceNest.kind, RecurrenceNest)
