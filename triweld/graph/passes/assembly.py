"""Rebuilding a program in a new order, with groups in the place of some of its ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops.memory import write
from triweld.graph.program import Program
from triweld.support.algorithms import topological_order

T = TypeVar("T", bound=Hashable)


class Assembly:
    """A program being rebuilt node by node. `latest` maps the old values to the new ones."""

    def __init__(self) -> None:
        self.latest: dict[Value, Value] = {}
        self.nodes: list[Node] = []

    def add(self, node: Node, stands_for: Sequence[Value] | None = None) -> Node:
        """Append `node`, on the new values. Its results replace `stands_for`, or else its own."""
        self.nodes.append(copy := node.with_operands(self.now(node.operands)))
        self.latest.update(zip(stands_for or node.results, copy.results, strict=True))
        return copy

    def inline(self, program: Program, node: Node) -> list[Node]:
        """Put the ops of `program` in the place of `node`, whose operands are its inputs."""
        self.latest.update(zip(program.inputs, self.now(node.operands), strict=True))
        copies = [self.add(inner) for inner in program]
        self.latest.update(zip(node.results, self.now(program.outputs), strict=True))
        return copies

    def now(self, values: Sequence[Value]) -> list[Value]:
        return [self.latest.get(value, value) for value in values]

    def program(self, old: Program) -> Program:
        return old.replace(outputs=self.now(old.outputs), nodes=self.nodes)


def in_running_order(
    needs: Mapping[T, set[T]], op_of: Callable[[T], Op], position_of: Callable[[T], int]
) -> list[T]:
    """A topological order that stays close to the program's. Effects keep their order.

    Writes go last, since everything else has to see the inputs as they were.
    """
    effects = sorted((launch for launch in needs if op_of(launch).effect), key=position_of)
    following = {later: needs[later] | {earlier} for earlier, later in pairwise(effects)}
    return topological_order({**needs, **following}, lambda x: (op_of(x) is write, position_of(x)))
