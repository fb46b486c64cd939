"""Returning a view of an updated input, as a cache's `update` does, with no copy.

AOTAutograd makes such a result again from the input, and reads only the layout of the graph's. Cut
from the input's new value, that would cost a copy of the whole input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from triweld.frontend.fx.queries import example, is_view
from triweld.support.compat.of_torch import outputs_that_alias_inputs, statically_known_true

aten = torch.ops.aten


def return_views_of_inputs(forward: GraphModule) -> None:
    graph = forward.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    inputs = {new: old for old, new in (x.args[:2] for x in writes) if _lie_alike(old, new)}
    if not inputs:
        return
    results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for position in outputs_that_alias_inputs(graph):
        results[position] = _cut_from_an_input(graph, results[position], inputs)
    graph.output_node().args = (tuple(results),)
    for node in reversed(graph.nodes):
        if is_view(node) and not node.users:
            graph.erase_node(node)
    forward.recompile()


def _lie_alike(old: Any, new: Any) -> bool:
    if not (isinstance(new, Node) and old.op == "placeholder"):
        return False
    a, b = ((*example(x).shape, *example(x).stride()) for x in (old, new))
    is_alike = len(a) == len(b) and all(statically_known_true(m == n) for m, n in zip(a, b))
    return is_alike and example(old).dtype == example(new).dtype


def _cut_from_an_input(graph: Graph, result: Node, inputs: dict[Any, Any]) -> Node:
    views, source = [], result
    while source not in inputs:
        if not is_view(source) or source.target is aten.as_strided.default:
            return result
        views.append(source)
        source = source.all_input_nodes[0]
    moved = {source: inputs[source]}
    with graph.inserting_before(graph.output_node()):
        for view in reversed(views):
            moved[view] = graph.node_copy(view, lambda x: moved.get(x, x))
    return moved[result]
