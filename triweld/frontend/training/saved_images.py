"""Images that the forward saves for the backward have channels last, whatever eager's layout is.

Only the two halves see them, and convolutions in both read and write that layout.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from triweld.frontend.aten.table import LOWERINGS, aten
from triweld.frontend.fx.queries import example, is_view

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_with_channels_last(forward: GraphModule, backward: GraphModule, results: int) -> None:
    """The forward's first so many outputs are the caller's. Each half copies, which is free."""
    output, images = forward.graph.output_node(), _images_in(forward)
    outputs: Any = output.args[0]
    given = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    for position, node in enumerate(outputs[results:], results):
        is_private = outputs.count(node) == 1 and not any(map(is_view, node.users))
        if not (node in images and is_private and node.name in given):
            continue
        layout, received = _CHANNELS_LAST[example(node).ndim], given[node.name]
        if is_view(node) or not _has_channels_first(example(node)):
            continue
        with forward.graph.inserting_after(node):
            saved = _copy(node, layout)
        outputs = (*outputs[:position], saved, *outputs[position + 1 :])
        with backward.graph.inserting_before(max(given.values()).next):
            as_traced = _copy(received, torch.contiguous_format)
        received.replace_all_uses_with(as_traced, lambda user: user is not as_traced)  # noqa: B023
        received.meta = received.meta | {"val": example(saved)}
    output.args = (outputs,)
    forward.recompile()
    backward.recompile()


def _has_channels_first(x: torch.Tensor) -> bool:
    return x.is_contiguous() and not x.is_contiguous(memory_format=_CHANNELS_LAST[x.ndim])


def _images_in(module: GraphModule) -> set[Node]:
    """What kernels make of the results of convolutions, as long as it keeps their rank."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        follows = not found.isdisjoint(node.all_input_nodes)
        has_a_kernel = node.target in LOWERINGS or node.target is operator.getitem
        if node.target is aten.convolution.default or (follows and has_a_kernel):
            traced = example(node)
            if not isinstance(traced, torch.Tensor) or traced.ndim in _CHANNELS_LAST:
                found.add(node)
    return {node for node in found if isinstance(example(node), torch.Tensor)}


def _copy(node: Node, layout: torch.memory_format) -> Node:
    copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": layout})
    copy.meta = node.meta | {"val": example(node).detach().clone(memory_format=layout)}
    return copy
