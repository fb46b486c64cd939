"""What the forward saves for the backward lies as kernels want it, whatever eager's layout is.

Only the two halves see those tensors. Images have channels last, which convolutions read and write.
On a GPU, the rows of logits are padded so that each starts on 16 bytes.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from triweld.compiler import Options, Pipeline
from triweld.frontend.aten.table import LOWERINGS, aten
from triweld.frontend.fx.queries import example, is_view
from triweld.frontend.training.attention import GEMMS
from triweld.fusion.memory.padded_rows import is_ragged, padded_strides
from triweld.fusion.targets.gpu import GpuTarget
from triweld.support.compat.of_torch import example_value, statically_known_true

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_in_good_layouts(
    forward: GraphModule, backward: GraphModule, results: int, options: Options
) -> None:
    """The forward's first so many outputs are the caller's. Each half copies, which is free."""
    output, images = forward.graph.output_node(), _images_in(forward)
    outputs: Any = output.args[0]
    given = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    for position, node in enumerate(outputs[results:], results):
        if not (outputs.count(node) == 1 and node.name in given) or is_view(node):
            continue
        if (better := _laid_out(node, node in images, options)) is None:
            continue
        with forward.graph.inserting_after(node):
            saved, received = _copy(node, better), given[node.name]
        outputs = (*outputs[:position], saved, *outputs[position + 1 :])
        with backward.graph.inserting_before(max(given.values()).next):
            as_traced = _copy(received, example(received))
        received.replace_all_uses_with(as_traced, lambda user: user is not as_traced)  # noqa: B023
        received.meta = received.meta | {"val": better}
    output.args = (outputs,)
    forward.recompile()
    backward.recompile()


def _laid_out(node: Node, is_an_image: bool, options: Options) -> torch.Tensor | None:
    """A tensor like the node's with better strides, if there are any."""
    if not isinstance(x := example(node), torch.Tensor):
        return None
    if is_an_image and _has_channels_first(x) and not any(map(is_view, node.users)):
        return x.detach().clone(memory_format=_CHANNELS_LAST[x.ndim])
    is_for_a_gpu = isinstance(Pipeline(options).target_for(x.device), GpuTarget)
    if not (is_for_a_gpu and node.target in LOWERINGS and x.ndim > 1 and x.is_contiguous()):
        return None
    *rows, columns = x.shape
    count = math.prod(example_value(n, 1) for n in rows)
    if not (isinstance(columns, int) and is_ragged(count, columns, x.element_size())):
        return None
    if _has_a_view_that_leaves(node) or not _follows_a_gemm(node):
        return None
    padded: Any = padded_strides((1, columns))[0]
    return x.detach().new_empty(*rows, padded)[..., :columns]


def _has_a_view_that_leaves(node: Node) -> bool:
    """If so, it is stored with eager's strides in any case."""
    views = [user for user in node.users if is_view(user)]
    for view in views:  # it grows
        views += filter(is_view, view.users)
    return any(user.op == "output" for view in views for user in view.users)


def _follows_a_gemm(node: Node) -> bool:
    """Whether it is a GEMM's result, or made from one by ops that keep its rows."""
    columns = example(node).shape[-1]
    while node.target not in GEMMS:
        operands = (x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor))
        alike = [
            x
            for x in operands
            if example(x).ndim > 1 and statically_known_true(example(x).shape[-1] == columns)
        ]
        if not alike:
            return False
        node = alike[0]
    return True


def _has_channels_first(x: torch.Tensor) -> bool:
    return x.is_contiguous() and not x.is_contiguous(memory_format=_CHANNELS_LAST[x.ndim])


def _images_in(module: GraphModule) -> set[Node]:
    """What kernels make of the results of convolutions, as long as it keeps their axes."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        follows = not found.isdisjoint(node.all_input_nodes)
        has_a_kernel = node.target in LOWERINGS or node.target is operator.getitem
        has_a_kernel &= not _moves_the_channels(node)
        if node.target is aten.convolution.default or (follows and has_a_kernel):
            traced = example(node)
            if not isinstance(traced, torch.Tensor) or traced.ndim in _CHANNELS_LAST:
                found.add(node)
    return {node for node in found if isinstance(example(node), torch.Tensor)}


def _moves_the_channels(node: Node) -> bool:
    """As when a model permutes its images to have the channels as their last axis."""
    if node.target is aten.transpose.int:
        return 1 in (axis % example(node).ndim for axis in node.args[1:])  # type: ignore[operator]
    order: Any = node.args[1:]
    return node.target is aten.permute.default and bool(order[0][1:2] != [1])


def _copy(node: Node, like: torch.Tensor) -> Node:
    """The importer gives it the strides of `like`."""
    copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta = node.meta | {"val": like.detach().new_empty_strided(like.shape, like.stride())}
    return copy
