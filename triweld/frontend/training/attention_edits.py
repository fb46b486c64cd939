"""The edits to a joint graph that let its backward recompute attention's weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from triweld.frontend.aten.attention import with_assumption
from triweld.frontend.aten.table import aten, prims
from triweld.frontend.fx.queries import example, is_view
from triweld.graph.types import HALF_FLOATS, widened
from triweld.support.compat.of_torch import fake_mode_of

FP32_GEMMS = {aten.mm.default: aten.mm.dtype, aten.bmm.default: aten.bmm.dtype}
_CONVERT = prims.convert_element_type.default


def _caller(joint: Graph, like: Node, half: set[Node]) -> Callable[..., Node]:
    """A function that inserts an op in front of `like`, with its source line, and into `half`."""

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        with joint.inserting_before(like):
            node = joint.call_function(target, args, kwargs)
        with fake_mode_of(example(like)):
            traced = target(*map_arg(args, example), **kwargs)
        node.meta = {key: item for key, item in like.meta.items() if key != "tensor_meta"}
        node.meta["val"] = traced
        half.add(node)
        return node

    return call


def assume_the_result(joint: Graph, softmax: Node, gemm: Node) -> None:
    """Tell the backward how the saved result was made, so it can get FlashAttention's delta."""
    names, readers = [softmax], list[Node]()
    for name in names:  # it grows
        names += filter(is_view, name.users)
        readers += (
            user for user in name.users if user.target is aten._softmax_backward_data.default
        )
    for reader in readers:
        add = _caller(joint, reader, half=set())
        reader.update_arg(0, add(with_assumption, reader.args[0], *gemm.args, gemm))


def widen_scores(
    joint: Graph, softmax: Node, scores: set[Node], in_fp32: set[Node], forward: set[Node]
) -> Node:
    """Make the nodes `in_fp32` skip their rounding, as a kernel does. Gives the softmax's operand.

    The backward subtracts the forward's maximum from scores of its own. If just one of the two
    became such a kernel, their scores would otherwise differ by a 16-bit rounding.
    """
    unrounded: dict[Node, Node] = {}
    for node in sorted(in_fp32):
        add = _caller(joint, node, forward)
        if (wide := _in_fp32(node, scores, unrounded, add)) is not None:
            rounded = add(_CONVERT, wide, example(node).dtype)
            node.replace_all_uses_with(rounded)
            unrounded[rounded] = wide
            forward.remove(node)
            joint.erase_node(node)
    return unrounded.get(softmax.all_input_nodes[0], softmax.all_input_nodes[0])


def _in_fp32(
    node: Node, scores: set[Node], unrounded: Mapping[Node, Node], add: Callable[..., Node]
) -> Node | None:
    """The node again, on unrounded scores. None if it is in fp32 already."""
    if node.target in FP32_GEMMS and example(node).dtype in HALF_FLOATS:
        return add(FP32_GEMMS[node.target], *node.args, torch.float32)
    operands = (x for x in node.all_input_nodes if x in scores or x in unrounded)
    narrow = [x for x in operands if example(x).dtype in HALF_FLOATS]
    if not narrow:
        return None
    wide = {x: unrounded.get(x) or add(_CONVERT, x, torch.float32) for x in narrow}
    return add(node.target, *map_arg(node.args, lambda x: wide.get(x, x)), **node.kwargs)


def decompose_softmax(
    joint: Graph, softmax: Node, operand: Node, statistics: set[Node], forward: set[Node]
) -> None:
    """What has an element for each row is saved, and the rest recomputed.

    Each `row_statistic` of the same scores is then made from those.
    """
    tile, dtype, dim = _caller(joint, softmax, forward), example(softmax).dtype, softmax.args[1]

    def row(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = tile(target, *args, **kwargs)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return node

    def or_zero(x: Node, tested: Node, special: float) -> Node:
        if softmax.target is not aten._safe_softmax.default:
            return x
        zero = row(aten.scalar_tensor.default, 0, dtype=widened(dtype), device=example(x).device)
        return row(aten.where.self, row(aten.eq.Scalar, tested, special), zero, x)

    scores = tile(_CONVERT, operand, widened(dtype))
    row_max = row(aten.amax.default, scores, [dim], True)
    weights = tile(
        aten.exp.default, tile(aten.sub.Tensor, scores, or_zero(row_max, row_max, -math.inf))
    )
    row_sum = row(aten.sum.dim_IntList, weights, [dim], True)
    scale = or_zero(row(aten.reciprocal.default, row_sum), row_sum, 0)
    result = tile(_CONVERT, tile(aten.mul.Tensor, weights, scale), dtype)
    softmax.replace_all_uses_with(
        tile(aten.clone.default, result, memory_format=torch.contiguous_format)
    )
    for node in statistics:
        add, is_log_sum_exp = _caller(joint, node, forward), node.args[1]
        kept = (
            add(aten.add.Tensor, row_max, add(aten.log.default, row_sum))
            if is_log_sum_exp
            else row_max
        )
        squeezed = add(aten.squeeze.dim, kept, -1)
        node.replace_all_uses_with(
            add(aten.clone.default, squeezed, memory_format=torch.contiguous_format)
        )
        forward.discard(node)
        joint.erase_node(node)
    forward.remove(softmax)
    joint.erase_node(softmax)
