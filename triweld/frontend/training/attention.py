"""Keeping attention's scores out of what a forward saves.

A softmax between two products is spelt out, so that two numbers a row can be saved, and all that
has an element for each score is marked to be made again. `fuse_attention` then finds the kernels in
each half. A wrong guess here costs time, and no accuracy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from triweld.frontend.aten import randomness
from triweld.frontend.aten.table import LOWERINGS, aten, prims
from triweld.frontend.fx.queries import example, is_view, packet_of, tensors_in
from triweld.frontend.training.attention_edits import (
    WIDE_PRODUCTS,
    spell_out,
    tell_the_backward,
    widen_scores,
)
from triweld.fusion.attention.nest import WIDEST_HEAD
from triweld.support.compat.of_torch import example_value, statically_known_true

MADE_AGAIN = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
PRODUCTS = (*WIDE_PRODUCTS, *WIDE_PRODUCTS.values(), aten.addmm.default, aten.baddbmm.default)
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
        if statically_known_true(example(softmax).numel() == 0):
            continue  # there is nothing to save, and an empty row has no maximum
        weights = _reached([softmax], _users_among(forward), softmax)
        tiles = _reached(weights, _operands_of_a_tile, softmax)
        starts = {node for node in tiles if node.target in PRODUCTS}
        scores = _reached(starts, _users_among(tiles), softmax)
        readers = {user for node in scores | weights for user in node.users} - tiles
        ends = {node for node in readers if node in forward or node.op == "output"}
        if tiles.isdisjoint(untouchable) and _will_fuse(starts, weights, ends):
            for node in tiles | _copies_of_heads(starts | ends, tiles, untouchable):
                node.meta |= MADE_AGAIN
            tell_the_backward(joint, softmax, min(ends))
            operand = widen_scores(joint, softmax, scores - weights, forward)
            spell_out(joint, softmax, operand, forward)


def _will_fuse(starts: set[Node], weights: set[Node], ends: set[Node]) -> bool:
    if not (starts and ends) or not all(end.target in WIDE_PRODUCTS for end in ends):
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
