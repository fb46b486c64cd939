"""A guard on where inputs start, for graphs that give `as_strided` an offset.

That counts from the start of a storage, and tracing turns it into a distance from the input.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from triweld.frontend.fx.queries import tensors_in
from triweld.support.compat.of_torch import guard_storage_offset


def guard_storage_offsets(module: GraphModule) -> list[int]:
    """Have Dynamo trace again if an input moves that may be viewed so. Gives their positions."""
    positions = []
    graphs = (child.graph for child in module.modules() if isinstance(child, GraphModule))
    if any(_has_an_explicit_offset(node) for graph in graphs for node in graph.nodes):
        for k, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if any(x.layout == torch.strided for x in tensors_in(node.meta.get("example_value"))):
                guard_storage_offset(node)
                positions.append(k)
    return positions


def _has_an_explicit_offset(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    if not (node.op.startswith("call") and name.startswith("as_strided")):
        return False
    positional = node.args[4 if "scatter" in name else 3 :]
    return any(offset is not None for offset in (*positional, node.kwargs.get("storage_offset")))
