"""Keeping attention's scores out of what a forward saves.

A softmax between two products is spelt out, so that two numbers a row can be saved, and all that
has an element for each score is marked to be made again. `fuse_attention` then finds the kernels in
each half. A wrong guess here costs time, and changes no value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from triweld.frontend.aten import randomness
from triweld.frontend.aten.attention import knowing
from triweld.frontend.aten.table import LOWERINGS, aten, prims
from triweld.frontend.fx_nodes import example, is_view, packet_of, tensors_in
from triweld.fusion.attention.nest import WIDEST_HEAD
from triweld.graph.types import widened
from triweld.internals.of_torch import example_value, fake_mode_of, statically_known_true

MADE_AGAIN = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_SCALINGS = (
    aten.mul.Tensor,
    aten.mul.Scalar,
    aten.div.Tensor,
    aten.div.Scalar,
    aten._to_copy.default,
)
_FILLS = "empty empty_like empty_strided full full_like ones_like zeros_like".split()
_ELEMENTWISE = (
    *(getattr(aten, name) for name in _FILLS),
    aten._to_copy,
    aten.copy,
    prims.convert_element_type,
    randomness.uniform.overloadpacket,
)
_LINEAR = (*_ELEMENTWISE, aten.clone, aten.div, aten.masked_fill, aten.mul, aten.where)


def keep_scores_out(joint: Graph, forward: set[Node], unsafe: Collection[Node]) -> None:
    """`forward` gains the new nodes. Those in `unsafe` read an input that the forward updates."""
    untouchable = {*unsafe, *(node for node in forward if "recompute" in node.meta)}
    for softmax in [node for node in sorted(forward) if node.target in _SOFTMAXES]:
        weights = _reached([softmax], _users_among(forward), softmax)
        tiles = _reached(weights, _operands_of_a_tile, softmax)
        starts = {node for node in tiles if node.target in PRODUCTS}
        scores = _reached(starts, _users_among(tiles), softmax)
        readers = {user for node in scores | weights for user in node.users} - tiles
        ends = {node for node in readers if node in forward or node.op == "output"}
        if tiles.isdisjoint(untouchable) and _will_fuse(starts, weights, ends):
            for node in tiles | _copies_of_heads(starts | ends, tiles, untouchable):
                node.meta |= MADE_AGAIN
            _tell_the_backward(joint, softmax, min(ends))
            _spell_out(joint, softmax, forward)


def _will_fuse(starts: set[Node], weights: set[Node], ends: set[Node]) -> bool:
    if not (starts and ends) or not all(end.target in PRODUCTS[:2] for end in ends):
        return False
    heads = [example(node.all_input_nodes[-1]).shape[-2] for node in starts]
    heads += [example(end).shape[-1 if end.args[0] in weights else -2] for end in ends]
    is_linear = all(is_view(node) or packet_of(node) in _LINEAR for node in sorted(weights)[1:])
    return is_linear and all(example_value(n, WIDEST_HEAD) <= WIDEST_HEAD for n in heads)


def _copies_of_heads(
    products: Iterable[Node], tiles: set[Node], unsafe: Collection[Node]
) -> set[Node]:
    """A kernel reads a head through any view, and scales an input itself."""
    found: set[Node] = set()
    for node in {x for product in products for x in product.all_input_nodes[-2:]} - tiles:
        chain: list[Node] = []
        while node.op == "call_function" and node not in unsafe:
            tensors = [x for x in node.all_input_nodes if tensors_in(example(x))]
            is_free = is_view(node) or node.target in (aten.clone.default, *_SCALINGS)
            if not is_free or len(tensors) != 1:
                break
            chain.append(node)
            node = tensors[0]
        if node.op != "placeholder":
            chain = list(itertools.takewhile(lambda x: x.target not in _SCALINGS, chain))
        found.update(x for x in chain if not is_view(x))
    return found


def _users_among(nodes: set[Node]) -> Callable[[Node], Iterable[Node]]:
    return lambda node: nodes.intersection(node.users)


def _operands_of_a_tile(node: Node) -> Iterable[Node]:
    return node.all_input_nodes[:-2] if node.target in PRODUCTS else node.all_input_nodes


def _reached(
    first: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], softmax: Node
) -> set[Node]:
    """Through ops with an element for each score. Only on the way back are products among them."""
    found, pending = set(first), list(first)
    while pending:
        for node in neighbours(pending.pop()):
            is_start = node.target in PRODUCTS and node < softmax
            if (
                node not in found
                and (is_start or _is_elementwise(node))
                and _is_like(node, softmax)
            ):
                found.add(node)
                pending.append(node)
    return found


def _is_elementwise(node: Node) -> bool:
    target: Any = node.target
    is_pointwise = target in LOWERINGS and torch.Tag.pointwise in target.tags
    return (
        is_view(node) or is_pointwise or (target in LOWERINGS and packet_of(node) in _ELEMENTWISE)
    )


def _is_like(node: Node, softmax: Node) -> bool:
    traced = example(node)
    is_tensor = isinstance(traced, torch.Tensor)
    return is_tensor and statically_known_true(traced.numel() == example(softmax).numel())


def _caller(joint: Graph, like: Node) -> Callable[..., Node]:
    """What adds ops in front of `like`, from its line of the user's."""

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        with joint.inserting_before(like):
            node = joint.call_function(target, args, kwargs)
        with fake_mode_of(example(like)):
            traced = target(*map_arg(args, example), **kwargs)
        node.meta = {key: item for key, item in like.meta.items() if key != "tensor_meta"}
        node.meta["val"] = traced
        return node

    return call


def _tell_the_backward(joint: Graph, softmax: Node, product: Node) -> None:
    """The sum in a softmax's gradient can be had from the second product's result."""
    names, readers = [softmax], list[Node]()
    for name in names:  # it grows
        names += filter(is_view, name.users)
        readers += (
            user for user in name.users if user.target is aten._softmax_backward_data.default
        )
    for reader in readers:
        reader.update_arg(
            0, _caller(joint, reader)(knowing, reader.args[0], *product.args, product)
        )


def _spell_out(joint: Graph, softmax: Node, forward: set[Node]) -> None:
    add, dtype, dim = _caller(joint, softmax), example(softmax).dtype, softmax.args[1]

    def tile(target: Any, *args: Any, **kwargs: Any) -> Node:
        forward.add(node := add(target, *args, **kwargs))
        return node

    def row(target: Any, *args: Any, **kwargs: Any) -> Node:
        node = tile(target, *args, **kwargs)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return node

    def or_zero(x: Node, tested: Node, special: float) -> Node:
        if softmax.target is not aten._safe_softmax.default:
            return x
        zero = row(aten.scalar_tensor.default, 0, dtype=widened(dtype), device=example(x).device)
        return row(aten.where.self, row(aten.eq.Scalar, tested, special), zero, x)

    scores = tile(prims.convert_element_type.default, softmax.args[0], widened(dtype))
    peak = row(aten.amax.default, scores, [dim], True)
    weights = tile(aten.exp.default, tile(aten.sub.Tensor, scores, or_zero(peak, peak, -math.inf)))
    total = row(aten.sum.dim_IntList, weights, [dim], True)
    scale = or_zero(row(aten.reciprocal.default, total), total, 0)
    result = tile(prims.convert_element_type.default, tile(aten.mul.Tensor, weights, scale), dtype)
    softmax.replace_all_uses_with(
        tile(aten.clone.default, result, memory_format=torch.contiguous_format)
    )
    forward.remove(softmax)
    joint.erase_node(softmax)
