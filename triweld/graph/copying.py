"""A program as flat lists, which `pickle` and `copy` walk with no recursion along its depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triweld.graph.nodes import Node, Value

# A value is the position of a result among all results, or an input or a literal itself.
Reference = int | Value


def flattened(nodes: Sequence[Node], outputs: Sequence[Value]) -> tuple[list[Any], list[Reference]]:
    positions = {value: k for k, value in enumerate(x for node in nodes for x in node.results)}

    def references(values: Sequence[Value]) -> list[Reference]:
        return [positions.get(value, value) for value in values]

    rows = [
        (
            node.op,
            references(node.operands),
            node.attrs,
            [x.type for x in node.results],
            node.origin,
        )
        for node in nodes
    ]
    return rows, references(outputs)


def linked(rows: Sequence[Any], outputs: Sequence[Reference]) -> tuple[list[Node], list[Value]]:
    """The inverse of `flattened`."""
    nodes: list[Node] = []
    results: list[Value] = []

    def values(references: Sequence[Reference]) -> list[Value]:
        return [results[x] if isinstance(x, int) else x for x in references]

    for op, operands, attrs, types, origin in rows:
        nodes.append(node := Node(op, values(operands), attrs, types))
        node.origin = origin
        results += node.results
    return nodes, values(outputs)
