"""The decisions that passes make by estimate, and offer to the stage that measures.

Some alternatives differ before grouping: a convolution's kernel or the library's, and a long sum
whole or split. A pass takes its own first choice unless it has been given an answer.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from triweld.fusion.memory.order import likely_steps
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.views import is_plain_view
from triweld.graph.program import Program, extract, producers
from triweld.graph.symbolic.indexing import Shape, dense_strides

MOST_NEIGHBOURS = 32


@dataclass(frozen=True, eq=False)
class Offer:
    """Ways to run the `anchors` of a program. The first is the estimate's, for the `reason` given.

    `layouts` has the strides that some of their operands and results will be stored with.
    """

    kind: str
    program: Program
    anchors: Sequence[Node]
    ways: Sequence[str]
    model: TimeModel
    strides: Mapping[Value, Shape]  # of the program's inputs
    flops: float = 0
    reason: str = ""
    layouts: Mapping[Value, Shape] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """A rough estimate, which only has to say how much it matters."""
        moved = sum(
            self.model.bytes(x) for node in self.anchors for x in (*node.operands, node.result)
        )
        return self.model.seconds(
            Work(moved, flops=self.flops, dtype=self.anchors[0].operands[0].dtype)
        )

    @functools.cached_property
    def alone(self) -> tuple[Program, tuple[Shape, ...]]:
        """The anchors and what fuses with them as a program, and the strides of its inputs."""
        nodes, ends = self._with_neighbours()
        program, outside = extract(self.kind, nodes, ends)
        layout = self.layouts.get(self.anchors[0].result)
        outputs = [materialize(x, strides=layout) for x in program.outputs]
        return program.replace(outputs=outputs), tuple(map(self._strides_of, outside))

    @functools.cached_property
    def text(self) -> str:
        """Equal for offers that are alike."""
        program, strides = self.alone
        return f"{program}{strides}{sorted(self.ways)}"

    def _with_neighbours(self) -> tuple[list[Node], list[Value]]:
        """With the epilogue of a product, or with the pointwise ops that only reductions read."""
        nodes, ends, users = set(self.anchors), [x.result for x in self.anchors], self.program.users
        pending = [] if self.flops else [x for node in nodes for x in producers(node.operands)]
        while pending and len(nodes) < MOST_NEIGHBOURS:
            node = pending.pop()
            is_light = isinstance(node.op, Pointwise) or is_plain_view(node.result)
            if is_light and node not in nodes and nodes.issuperset(users(node.result)):
                nodes.add(node)
                pending += producers(node.operands)
        while self.flops and len(readers := users(ends[0])) == 1 and len(nodes) < MOST_NEIGHBOURS:
            if not isinstance(readers[0].op, Pointwise) or readers[0].result.shape != ends[0].shape:
                break
            nodes.update(readers)
            ends = [readers[0].result]
        return [node for node in self.program if node in nodes], ends

    def _strides_of(self, x: Value) -> Shape:
        if x in self.layouts or x.weak:
            return self.layouts.get(x, ())
        steps = tuple(likely_steps(x, self.strides, self.model))
        return dense_strides(x.shape, self.model.memory_order(steps))


@dataclass(frozen=True)
class Offers:
    """Those that one run of the passes has `made`. `answers` go by their text, or by their kind."""

    answers: Mapping[str, str] = field(default_factory=dict)
    made: list[Offer] = field(default_factory=list)

    def way_for(self, offer: Offer) -> str:
        self.made.append(offer)
        if offer.kind in self.answers or not (self.answers and offer.ways[1:]):
            return self.answers.get(offer.kind, offer.ways[0])
        return self.answers.get(offer.text, offer.ways[0])
