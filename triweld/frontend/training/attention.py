"""Keeping attention's scores out of what a forward saves for its backward.

Where `fusion` recognises attention around a softmax, that softmax is decomposed, so that only its
row max and row sum are saved. Every node with an element for each score is marked for
rematerialisation. `fuse_attention` later makes the kernels of each half.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from triweld.compiler import Options
from triweld.frontend.aten.attention import bmm_in_fp32, row_statistic
from triweld.frontend.aten.table import aten
from triweld.frontend.fx.queries import example, is_view, tensors_in
from triweld.frontend.training.attention_edits import (
    FP32_GEMMS,
    assume_the_result,
    decompose_softmax,
    widen_scores,
)
from triweld.frontend.training.probe import Probe
from triweld.frontend.training.widened import DONE_BY_ITS_GEMMS, widens_on_a_gpu
from triweld.fusion.attention import rules
from triweld.graph import nodes as ir
from triweld.support.compat.of_torch import statically_known_true

RECOMPUTE = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
GEMMS = (*FP32_GEMMS, *FP32_GEMMS.values(), bmm_in_fp32, aten.addmm.default, aten.baddbmm.default)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)


def keep_scores_out(
    joint: Graph, forward: set[Node], unsafe: Collection[Node], options: Options
) -> None:
    """`forward` gains the new nodes. Those in `unsafe` read an input that the forward updates."""
    softmaxes = [node for node in sorted(forward) if node.target in _SOFTMAXES]
    # An empty one has nothing to save, and an empty row has no maximum.
    softmaxes = [x for x in softmaxes if not statically_known_true(example(x).numel() == 0)]
    if softmaxes:
        untouchable = {*unsafe, *(node for node in forward if "recompute" in node.meta)}
        marker = _Marker(joint, forward, untouchable, options)
        for softmax in softmaxes:
            marker.mark(softmax)


class _Marker:
    def __init__(
        self, joint: Graph, forward: set[Node], untouchable: set[Node], options: Options
    ) -> None:
        self.joint, self.forward, self.untouchable = joint, forward, untouchable
        self.options, self.probe = options, Probe(joint, options)

    def mark(self, softmax: Node) -> None:
        weights = self._tiles([softmax], lambda x: self.forward.intersection(x.users), softmax)
        tiles = self._tiles(weights, _elementwise_operands, softmax)
        first_gemms = {node for node in tiles if node.target in GEMMS}
        scores = self._tiles(first_gemms, lambda x: tiles.intersection(x.users), softmax)
        readers = {user for node in scores | weights for user in node.users} - tiles
        statistics = {node for node in readers if node.target is row_statistic}
        readers -= statistics
        last_gemms = {node for node in readers if node in self.forward or node.op == "output"}
        is_between_gemms = first_gemms and all(node.target in FP32_GEMMS for node in last_gemms)
        if not (is_between_gemms and last_gemms and tiles.isdisjoint(self.untouchable)):
            return
        on_load = self._done_on_load(first_gemms | last_gemms, tiles)
        is_widened = any(widens_on_a_gpu(node, self.options) for node in on_load)
        widening = {x for x in on_load if is_widened and self.probe.primitives(x) is not None}
        if self.probe.fuses(tiles | last_gemms | widening, last_gemms):
            for node in tiles | {x for x in on_load if not is_view(x)}:
                node.meta |= RECOMPUTE
            for node in widening:
                node.meta[DONE_BY_ITS_GEMMS] = True
            assume_the_result(self.joint, softmax, min(last_gemms))
            unrounded = {x for x in scores - weights if self._is_all(x, rules.keeps_scores_in_fp32)}
            operand = widen_scores(self.joint, softmax, scores - weights, unrounded, self.forward)
            decompose_softmax(self.joint, softmax, operand, statistics, self.forward)

    def _tiles(
        self, first: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], softmax: Node
    ) -> set[Node]:
        """What is reached through nodes with an element for each score.

        A GEMM counts only if it comes before the softmax.
        """
        found, pending = set(first), list(first)
        while pending:
            for node in neighbours(pending.pop()):
                if node in found or not _is_as_large(node, softmax):
                    continue
                is_first_gemm = node.target in GEMMS and node < softmax
                if is_first_gemm or is_view(node) or self._is_all(node, rules.is_recomputed):
                    found.add(node)
                    pending.append(node)
        return found

    def _done_on_load(self, gemms: Iterable[Node], tiles: set[Node]) -> set[Node]:
        """The views, copies and scalings of Q, K and V that a kernel does as it loads them."""
        found: set[Node] = set()
        for node in {x for gemm in gemms for x in gemm.all_input_nodes[-2:]} - tiles:
            chain: list[Node] = []
            while node not in self.untouchable:
                tensors = [x for x in node.all_input_nodes if tensors_in(example(x))]
                if len(tensors) != 1 or not (
                    is_view(node) or self._is_all(node, rules.is_done_on_load)
                ):
                    break
                chain.append(node)
                node = tensors[0]
            # What follows a widening is always done on load, so that the narrow value is saved.
            ends = (k + 1 for k, x in enumerate(chain) if widens_on_a_gpu(x, self.options))
            end = next(ends, 0)
            if node.op != "placeholder":  # then its producer does the other scalings
                chain[end:] = itertools.takewhile(self._only_moves_data, chain[end:])
            found.update(chain)
        return found

    def _only_moves_data(self, node: Node) -> bool:
        return is_view(node) or not any(map(rules.is_scaling, self.probe.primitives(node) or ()))

    def _is_all(self, node: Node, rule: Callable[[ir.Node], bool]) -> bool:
        primitives = self.probe.primitives(node)
        return primitives is not None and all(map(rule, primitives))


def _elementwise_operands(node: Node) -> Iterable[Node]:
    return node.all_input_nodes[:-2] if node.target in GEMMS else node.all_input_nodes


def _is_as_large(node: Node, softmax: Node) -> bool:
    traced = example(node)
    is_tensor = isinstance(traced, torch.Tensor)
    return is_tensor and statically_known_true(traced.numel() == example(softmax).numel())
