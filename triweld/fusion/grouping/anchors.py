"""The forward sweep of grouping: each anchor opens a kernel, and takes in the ops that follow it.

Clusters are kept in a topological order: each has a sort key, its `rank`, and depends only on
clusters of lower rank. So no merge can make a cycle, and none needs a search of the graph. A
cluster that nothing depends on yet may still move later in that order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from triweld.fusion.grouping.gemms import GemmIndex
from triweld.fusion.limits import MOST_GEMMS_IN_A_KERNEL, MOST_OPS_IN_A_KERNEL, MOST_TRACKED
from triweld.fusion.loops.elementwise import computes, is_elementwise
from triweld.fusion.loops.kinds import is_fusible, nest_around, streamed_operands
from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.reduction import is_over_last_axes, reduced_axes, reduction_extents
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.matmul import is_gemm
from triweld.graph.ops.parts import loaded_base
from triweld.graph.ops.reductions import Reduce, ReduceOrScan, Scan
from triweld.graph.program import Program, producers

FUSION_IS_OFF = "fusion is turned off"
KERNEL_IS_FULL = "the kernel has as many ops, or as long an index, as one may have"


@dataclass(eq=False)
class Cluster:
    """One launch in the making: a kernel, or with no nest, a single op that stays as it is."""

    nest: LoopNest | None
    rank: tuple[int, ...]  # a position in the program; a second number sorts just after it
    position: int  # in the program, where it would best run
    has_dependents: bool = False  # then its rank is final
    # The backward sweep fills these in.
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    reads: set[Value] = field(default_factory=set)
    sources: set[Value] = field(default_factory=set)  # that it will likely load, each element once
    reasons: dict[Cluster, str] = field(default_factory=dict)  # why it is apart from a producer


class AnchorSweep:
    """Gives an `owner` to each value whose index an anchor fixes. The rest are free."""

    def __init__(self, program: Program, model: TimeModel, fuse: bool = True) -> None:
        self.fuse = fuse
        self.owner: dict[Value, Cluster] = {}
        self.cluster_of: dict[Node, Cluster] = {}  # for anchors, and ops that no kernel holds
        self.refusals: dict[Node, dict[Cluster, str]] = defaultdict(dict)
        self._dependencies: dict[Value, frozenset[Cluster]] = {}
        self._roots: dict[Value, frozenset[Value]] = {}
        self._reductions_reading: dict[Hashable, Cluster] = {}
        self._positions = {node: position for position, node in enumerate(program)}
        self._gemms = GemmIndex(self._positions, model)
        for node in filter(is_elementwise, program):
            if len(roots := self.roots_of(node)) <= MOST_TRACKED:
                self._roots[node.result] = roots
                self._gemms.pair(roots)
        for node in program:
            self._add(node)

    def rank_of_last_dependency(self, value: Value) -> tuple[int, ...]:
        return max((cluster.rank for cluster in self._needs([value])), default=(-1,))

    def roots_of(self, node: Node) -> frozenset[Value]:
        """The inputs and anchors' results that `node` reads through elementwise ops."""
        operands = (value for value in node.operands if not value.weak)
        return frozenset().union(*(self._roots.get(value, (value,)) for value in operands))

    def _add(self, node: Node) -> None:
        cluster = self.cluster_of.get(node) or self._join(node)
        if cluster is None and not is_elementwise(node):
            cluster = self._open(node, node.operands, self._positions[node])
        if cluster is None:
            needs = self._needs(node.operands)
            if len(needs) > MOST_TRACKED:  # with their ranks final, the highest stands for all
                _fix_ranks(needs)
                needs = frozenset([max(needs, key=lambda cluster: cluster.rank)])
            self._dependencies[node.result] = needs
            return
        for value in node.results:
            self.owner[value], self._dependencies[value] = cluster, frozenset([cluster])
        if not is_elementwise(node):
            self.cluster_of[node] = cluster
        if isinstance(node.op, ReduceOrScan):
            self._reductions_reading.update(dict.fromkeys(self._reduction_keys(node), cluster))

    def _open(self, node: Node, operands: Iterable[Value], position: int) -> Cluster:
        _fix_ranks(self._needs(operands))
        return Cluster(nest_around(node), (position,), position)

    def _join(self, node: Node) -> Cluster | None:
        """Add `node` to the latest cluster that takes it, and note why the others do not."""
        if not is_fusible(node) or node.op is put:
            return None
        candidates = {self.owner[value] for value in node.operands if value in self.owner}
        if computes(node) and not self.fuse:
            self.refusals[node] = dict.fromkeys(candidates, FUSION_IS_OFF)
            return None
        if streamed_operands(node) and not is_gemm(node):
            return None
        if is_gemm(node):
            candidates = set(filter(None, map(self.cluster_of.get, self._gemms.companions(node))))
        if isinstance(node.op, ReduceOrScan):
            if (cluster := self._join_as_an_operand_sum(node)) is not None:
                return cluster
            siblings = map(self._reductions_reading.get, self._reduction_keys(node))
            candidates.update(filter(None, siblings))
        for cluster in sorted(candidates, key=lambda cluster: cluster.rank, reverse=True):
            if cluster.nest is None:
                continue
            if (reason := self._try_to_admit(node, cluster, cluster.nest)) is None:
                return cluster
            self.refusals[node][cluster] = reason
        return None

    def _try_to_admit(self, node: Node, cluster: Cluster, nest: LoopNest) -> str | None:
        """Add `node` to the cluster, or else give the reason why it cannot join."""
        maps = (nest.index_maps[x] for x in node.operands if x in nest.index_maps)
        if len(nest.index_maps) >= MOST_OPS_IN_A_KERNEL or any(x.is_too_complex for x in maps):
            return KERNEL_IS_FULL
        if is_gemm(node) and len(nest.gemms) >= MOST_GEMMS_IN_A_KERNEL:
            return KERNEL_IS_FULL
        if nest.gemms and isinstance(node.op, Reduce | Scan):  # an operand sum has joined by now
            return nest.why_not(node)
        streamed = streamed_operands(node)
        needs = self._needs(
            x for x in node.operands if x in streamed or self.owner.get(x) is not cluster
        )
        has_to_rise = any(other.rank >= cluster.rank for other in needs)
        if cluster in needs or (has_to_rise and cluster.has_dependents):
            return "it also needs a value that is ready only after that kernel"
        if not nest.admit(node):
            return nest.why_not(node)
        _fix_ranks(needs)
        if has_to_rise:
            cluster.rank = (self._positions[node],)
        return None

    def _join_as_an_operand_sum(self, node: Node) -> Cluster | None:
        """Add a sum to the GEMM whose operand it reads. A later GEMM's cluster opens here."""
        gemm = self._gemms.whose_operand_is_summed_by(node)
        if gemm is None or (gemm.operands[2:] and gemm not in self.cluster_of):
            return None
        if gemm not in self.cluster_of:
            position, bases = self._positions[node], list(map(loaded_base, gemm.operands))
            if any(self._positions[producer] >= position for producer in producers(bases)):
                return None
            self.cluster_of[gemm] = self._open(gemm, bases, position)
        cluster = self.cluster_of[gemm]
        return cluster if cluster.nest is not None and cluster.nest.admit(node) else None

    def _needs(self, values: Iterable[Value]) -> frozenset[Cluster]:
        return frozenset().union(*(self._dependencies.get(value, ()) for value in values))

    def _reduction_keys(self, node: Node) -> list[Hashable]:
        """Keys that reductions share if they have the same rows and read the same data."""
        shape = node.operands[0].shape
        rows = reduction_extents(node) if is_over_last_axes(node) else (shape, reduced_axes(node))
        return [(self.owner.get(root, root), rows) for root in self.roots_of(node)]


def _fix_ranks(clusters: Iterable[Cluster]) -> None:
    for cluster in clusters:
        cluster.has_dependents = True
