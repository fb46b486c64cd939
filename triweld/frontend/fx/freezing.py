"""The option `freezing`: a module's weights become constant inputs of a graph with no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from triweld.frontend.fx.overlaps import fixed_spans
from triweld.frontend.fx.queries import FROZEN, example
from triweld.support.compat import of_torch
from triweld.support.compat.of_torch import OpOverload


def weights_among(module: GraphModule, inputs: Sequence[Any]) -> set[int]:
    """The positions of the parameters and buffers among the inputs of Dynamo's graph.

    Another graph may write a buffer, which would leave no trace in an inference tensor.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    return {
        k
        for k, (node, x) in enumerate(zip(placeholders, inputs, strict=True))
        if isinstance(x, torch.nn.Parameter)
        or (torch.is_tensor(x) and of_torch.is_of_a_module(node) and not x.is_inference())
        if x.layout == torch.strided and not x.is_nested
    }


def freeze(forward: GraphModule, weights: set[int]) -> None:
    """Mark the `weights` that AOTAutograd's graph does not write."""
    placeholders = forward.graph.find_nodes(op="placeholder")
    frozen = (x for x in placeholders if of_torch.is_among(x, weights) and _is_fixed(x))
    # Graphs for other sizes number their inputs otherwise, but can share the work by these names.
    for k, node in enumerate(frozen):
        node.meta[FROZEN] = f"weight_{k}"


def _is_fixed(node: Node) -> bool:
    """Whether an input has no symbolic size, and is not written."""
    changers = (x for x in node.users if isinstance(x.target, OpOverload) and x.args[:1] == (node,))
    is_written = any(of_torch.schema_of(x.target).is_mutable for x in changers)
    return not is_written and fixed_spans([example(node)]) is not None
