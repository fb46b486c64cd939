"""A fusion group: an op that holds the sub-program of one kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from triweld.graph.nodes import Node, Op, Value
from triweld.graph.program import Program
from triweld.graph.types import TensorType
from triweld.support.errors import TriweldError


def _group_type(*operands: Value, body: Program) -> list[TensorType]:
    given, expected = ([str(value.type) for value in side] for side in (operands, body.inputs))
    if given != expected:
        raise TriweldError(f"a group takes {', '.join(expected)} but is given {', '.join(given)}")
    body.verify()
    return [value.type for value in body.outputs]


def _evaluated_in_place(*operands: object, body: Program) -> None:
    raise TriweldError("a group is evaluated through `evaluate`")


group = Op("group", infer=_group_type, reference=_evaluated_in_place)
# A group that writes to an input has to be kept, and kept in order.
writing_group = Op("writing_group", infer=_group_type, reference=_evaluated_in_place, effect=True)


def make_group(body: Program, operands: list[Value]) -> Node:
    op = writing_group if any(node.op.effect for node in body) else group
    return Node(op, operands, {"body": body}, (value.type for value in body.outputs))


def body_of(node: Node) -> Program | None:
    return node.attrs["body"] if node.op in (group, writing_group) else None


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """With the ops inside each group in its place."""
    for node in nodes:
        yield from all_nodes(body) if (body := body_of(node)) is not None else [node]


def inside_its_group(value: Value) -> Value | None:
    """For a result of a group, the output of the sub-program that it stands for."""
    node = value.made_by(group, writing_group)
    return None if node is None else node.attrs["body"].outputs[node.results.index(value)]
