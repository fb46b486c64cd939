"""The decisions that passes make by estimate, and offer to the stage that measures.

Some alternatives differ before grouping: a convolution's kernel or the library's, and a long sum
whole or split. A pass takes its own first choice unless it has been given an answer.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from triweld.graph.nodes import Node, Value
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape


class Offer(NamedTuple):
    """Ways to run the `anchors` of a program. The first is the estimate's, for the `reason` given.

    `strides` has those of stored values that are not dense.
    """

    kind: str
    program: Program
    anchors: Sequence[Node]
    ways: Sequence[str]
    strides: Mapping[Value, Shape]
    flops: float = 0
    reason: str = ""

    @property
    def subject(self) -> Hashable:
        """What stays the same when the passes run again."""
        first = self.anchors[0]
        return self.kind, first.origin, first.op, *(x.type for x in (*first.operands, first.result))


@dataclass(frozen=True)
class Offers:
    """Those that one run of the passes has `made`. `answers` go by subject, or for a whole kind."""

    answers: Mapping[Hashable, str] = field(default_factory=dict)
    made: list[Offer] = field(default_factory=list)

    def way_for(self, offer: Offer) -> str:
        self.made.append(offer)
        return self.answers.get(offer.kind) or self.answers.get(offer.subject, offer.ways[0])
