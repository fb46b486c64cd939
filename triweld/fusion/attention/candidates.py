"""The ops of one attention kernel: its consumers, their epilogues, and all that it recomputes."""

from __future__ import annotations

import torch

from triweld.fusion.attention.analysis import Analysis
from triweld.fusion.attention.legality import AttentionNest, match_attention
from triweld.fusion.attention.nest import ROW, ScoreNest
from triweld.fusion.attention.rules import is_a_scaled_input, is_widened_bf16
from triweld.fusion.limits import MOST_GATHER_INDEX_INSTRUCTIONS, MOST_OPS_IN_A_KERNEL
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.loops.nest import IndexMap, NotOneKernel
from triweld.fusion.memory.layout import strides_of
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import take
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.memory import Copy, materialize
from triweld.graph.ops.pointwise import Pointwise, cast
from triweld.graph.ops.views import View, is_plain_view
from triweld.graph.program import Program, extract
from triweld.graph.symbolic.expressions import Size, variables_of
from triweld.graph.symbolic.indexing import dense_strides, same_layout

WEIGHTS_NEEDED = "its weights are themselves needed, so they have to be stored"


class Candidate:
    """A proposed kernel. It computes `consumers`, or else `stored`, which has the scores' size.

    It takes the place of its `results`. Its other `nodes` are copies, and it loads its `leaves`.
    """

    proven: AttentionNest  # the nest of its body, once it has been checked

    def __init__(
        self,
        analysis: Analysis,
        tiles: ScoreNest,
        consumers: list[Node],
        stored: Value | None = None,
    ) -> None:
        self.analysis, self.nest, self.consumers = analysis, tiles.copy(), consumers
        if not all(not is_elementwise(x) and self.nest.admit(x) for x in consumers):
            raise NotOneKernel(WEIGHTS_NEEDED)
        self.results = [consumer.result for consumer in consumers]
        for value in self.results:  # it grows
            for user in analysis.users[value]:
                if self._is_epilogue(user, value) and self.nest.admit(user):
                    self.results.append(user.result)
        self.results += [] if stored is None else [stored]
        self.nodes: set[Node] = set()
        self.leaves: set[Value] = set()
        self.score_gemms: set[Node] = set()
        self._collect_operands()

    @property
    def only_sums_rows(self) -> bool:
        return not (self.proven.stores_tiles or any(x.op is matmul for x in self.consumers))

    def body(self, outputs: list[Value]) -> tuple[Program, list[Value]]:
        """The kernel as a program, and the values that its inputs stand for."""
        nodes = sorted(self.nodes, key=self.analysis.position.__getitem__)
        return extract("attention", nodes, outputs)

    def checked(self) -> Candidate:
        body, _ = self.body(self.results)
        nest = self.proven = match_attention(body)
        is_double = any(node.operands[0].dtype == torch.float64 for node in nest.gemms)
        if is_double and any(x.dtype.itemsize < 8 and not x.weak for x in body.inputs):
            raise NotOneKernel("Triton cannot feed a float64 matmul from narrower tensors")
        for size in nest.head_extents.values():
            check_head_dimension(size, self.analysis)
        return self

    def _is_epilogue(self, node: Node, value: Value) -> bool:
        """Whether a reader of the result `value` is best done before the store."""
        analysis, index_maps = self.analysis, self.nest.index_maps
        if not isinstance(node.op, Pointwise | View) or node.op.effect or node.result in index_maps:
            return False
        if not all(x in self.results or x.weak or x in analysis.positional for x in node.operands):
            return False
        if (node in analysis.backward) != (value.node in analysis.backward):
            return False
        if node.op is materialize:  # a dense buffer is what the kernel stores anyway
            return not same_layout(value.shape, strides_of(node.result), dense_strides(value.shape))
        if index_maps[value].loops == ROW:
            return True
        if len(analysis.users[value]) == 1 and value not in analysis.returned:
            return not (node.op is cast and node.result.dtype.itemsize > value.dtype.itemsize)
        is_narrowed = False
        while (is_plain_view(node.result) or _narrows(node)) and analysis.users[node.result]:
            is_narrowed |= _narrows(node)
            node = analysis.users[node.result][-1]
        return node.op is materialize or (is_narrowed and node.op is matmul)

    def _collect_operands(self) -> None:
        """Find the nodes and the leaves. Less is recomputed on the way to a Q, K or V."""
        nest, results = self.nest, set(self.results)
        pending = [(value, nest.index_maps[value], False) for value in self.results]
        seen = set(pending)
        while pending:
            value, index_map, is_qkv = pending.pop()
            node, is_result = value.node, value in results and not is_qkv
            if node is None or not (is_result or self._is_recomputed(node, index_map, is_qkv)):
                self.leaves.add(value)
                continue
            self.nodes.add(node)
            if node.op is matmul and not is_result:
                self.score_gemms.add(node)
            reads = nest.reads(
                node, nest.index_map_of(node) if node in nest.accumulators else index_map
            )
            loaded = nest.loaded_operands(node)
            following = {(*read, is_qkv or k in loaded) for k, read in enumerate(reads)} - seen
            seen |= following
            pending += following
            if len(seen) > 2 * MOST_OPS_IN_A_KERNEL:
                raise NotOneKernel("the code between its matmuls is too long for one kernel")

    def _is_recomputed(self, node: Node, index_map: IndexMap, is_qkv: bool) -> bool:
        """Whether the kernel computes a node. It does if a load of each score would cost more."""
        if isinstance(node.op, Copy) or not (is_elementwise(node) or node.op is matmul):
            return False
        if is_plain_view(node.result):
            return True
        if is_qkv:
            most_rows = self.analysis.model.target.most_decoding_rows
            is_decoding = self.analysis.model.guess(self.nest.extents["m"]) <= most_rows
            is_fused = is_decoding and node in self.analysis.prologues
            is_split = isinstance(self.analysis.model.target, GpuTarget) and is_widened_bf16(
                node.result
            )
            return not node.operands or is_a_scaled_input(node) or is_fused or is_split
        positional, extents = self.analysis.positional, self.nest.extents
        is_tile = {name for name in "mj" if extents[name] != 1} <= variables_of(index_map.at)
        if node.op is matmul:
            return is_tile and self._fits_as_a_score_gemm(node, index_map)
        if node.op is take:  # as for a table of relative positions
            work = sum(positional.get(index, float("inf")) for index in node.operands[1:])
            return is_tile and work <= MOST_GATHER_INDEX_INSTRUCTIONS
        return is_tile or node.result in positional or node.result in self.analysis.masks

    def _fits_as_a_score_gemm(self, node: Node, index_map: IndexMap) -> bool:
        try:
            check_head_dimension(contracted_size(node), self.analysis)
            self.nest.copy().reads(node, index_map)
        except NotOneKernel:
            return False
        return True


def _narrows(node: Node) -> bool:
    return node.op is cast and node.result.dtype.itemsize < node.operands[0].dtype.itemsize


def check_head_dimension(size: Size, analysis: Analysis) -> None:
    widest = analysis.model.target.widest_head
    if not 0 < analysis.model.guess(size) <= widest:
        raise NotOneKernel(f"its head dimension is {size}, and a kernel holds {widest}")
