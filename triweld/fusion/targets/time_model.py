"""The cost model: estimated seconds on a target, for choosing between storing and recomputing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triweld.fusion.targets.target import DEFAULT_TARGET, Target, find_target
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.generator import random
from triweld.graph.ops.pointwise import Domain, Pointwise, divide, exp, exp2, rsqrt, sigmoid, sqrt
from triweld.graph.ops.views import is_plain_view
from triweld.graph.symbolic import expressions
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Axes, Shape

UNKNOWN_SIZE = 256
HIDDEN_WORK = 8  # instructions an element that a kernel does while it waits for memory anyway
_SHORT_FUNCTIONS = (divide, exp, exp2, rsqrt, sigmoid, sqrt)  # the chip has an instruction for each


class Recipe(NamedTuple):
    """A way to get a value again: load `sources`, then do `work` instructions an element."""

    sources: frozenset[Value]
    work: int = 0


@dataclass(frozen=True)
class CostModel:
    """`hints` holds a likely value for each symbolic size."""

    target: Target = DEFAULT_TARGET
    hints: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(settings: Mapping[str, Any]) -> CostModel:
        """From a pass manager's settings."""
        return CostModel(
            find_target(settings.get("target", DEFAULT_TARGET)), settings.get("hints", {})
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {"target": self.target, "hints": self.hints}

    def guess(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return expressions.evaluate(
            size, {name: self.hints.get(name, UNKNOWN_SIZE) for name in size.symbols}
        )

    def bytes(self, value: Value) -> int:
        return self.guess(value.type.numel) * value.dtype.itemsize

    def memory_order(self, strides: Shape) -> Axes:
        """The axes from outermost to innermost."""
        return tuple(sorted(range(len(strides)), key=lambda axis: -self.guess(strides[axis])))

    def prefers_storing(
        self,
        value: Value,
        recipe: Recipe,
        evaluations: Collection[int],
        stored: Collection[Value],
        shared: Collection[Value],
        needs_launch: bool,
    ) -> bool:
        """Whether to store `value` for readers that would evaluate it so many times each.

        Other readers of a `shared` source pay for storing it, and for half of loading it.
        """
        numel = self.guess(value.type.numel)
        # A slice or a gather touches no more of a source than it gives.
        loads = {x: min(self.bytes(x), numel * x.dtype.itemsize) for x in recipe.sources}
        read = sum(amount / (2 if x in shared else 1) for x, amount in loads.items())
        written = sum(self.bytes(x) for x in recipe.sources if x not in stored and x not in shared)
        recomputing = (read * len(evaluations) + written) / self.target.bandwidth
        recomputing += (
            max(recipe.work - HIDDEN_WORK, 0) * sum(evaluations) / self.target.scalar_rate
        )
        storing = self.bytes(value) * (1 + len(evaluations)) / self.target.bandwidth
        if needs_launch:
            storing += self.target.launch_seconds + (read + written) / self.target.bandwidth
            storing += recipe.work * numel / self.target.scalar_rate
        return storing <= recomputing


def work(node: Node) -> int:
    """A rough count of instructions for one element."""
    if node.op is random:
        return 100
    if isinstance(node.op, Pointwise):
        return 10 if node.op in _SHORT_FUNCTIONS else 20 if node.op.domain is Domain.FLOATS else 1
    return int(not is_plain_view(node.result))
