"""The backward sweep of grouping: each value is either stored by one kernel, or rematerialised.

When the sweep reaches a value, it knows every kernel that wants it, and at which index. If the
value is not stored, each of those kernels computes it, and so comes to want its operands.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from typing import NamedTuple

from triweld.fusion.grouping.anchors import FUSION_IS_OFF, KERNEL_IS_FULL, AnchorSweep, Cluster
from triweld.fusion.grouping.recomputation import Reader, Recomputation
from triweld.fusion.limits import (
    MOST_COPIES,
    MOST_KERNELS_IN_A_LAUNCH,
    MOST_OPS_IN_A_KERNEL,
    MOST_TRACKED,
)
from triweld.fusion.loops.elementwise import computes, is_elementwise
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.loops.kinds import is_fusible, streamed_operands
from triweld.fusion.loops.nest import IndexMap
from triweld.fusion.loops.operands import fused_operands
from triweld.fusion.loops.pointwise import PointwiseNest
from triweld.fusion.loops.reduction import ReductionNest
from triweld.fusion.loops.tiled import StripNest
from triweld.fusion.memory.layout import after_reading, strides_of
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.group import spec_of
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import materialize, write
from triweld.graph.ops.parts import is_padded, loaded_base
from triweld.graph.ops.pointwise import Pointwise, cast
from triweld.graph.ops.views import concat, is_plain_view
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import atoms_of, variables_of
from triweld.graph.types import widened

MOST_TAPS_IN_A_ROW = 4
_WHOLE_TENSOR = IndexMap(())  # for a reader that takes a buffer, and no single element


class Use(NamedTuple):
    """A kernel that wants a value at an index."""

    cluster: Cluster
    index_map: IndexMap

    @property
    def is_full(self) -> bool:
        return len(self.cluster.nodes) >= MOST_OPS_IN_A_KERNEL or self.index_map.is_too_complex


def form_clusters(program: Program, settings: FusionSettings) -> list[Cluster]:
    """Run both sweeps. The clusters are in no particular order."""
    return [cluster for cluster in _Sweep(program, settings).clusters if cluster.nodes]


class _Sweep:
    def __init__(self, program: Program, settings: FusionSettings) -> None:
        self.model, self.fuse, self.strides = settings.model, settings.fuse, settings.strides
        self.anchors = AnchorSweep(program, self.model, self.fuse)
        self.clusters = list(dict.fromkeys(self.anchors.cluster_of.values()))
        self.uses: dict[Value, dict[Use, None]] = defaultdict(dict)
        self.in_memory = _values_in_memory(program, fused_operands(program, settings))
        self.recomputation = Recomputation(program, self.model, self.in_memory)
        self.updates = {node.operands[1] for node in program if node.op is write}
        self.pointwise_kernels: dict[Hashable, Use] = {}  # by what they read, and how they store
        self.reader_counts = Counter(x for node in program for x in node.operands)
        self.peers = Counter(map(self._peer_key, filter(is_elementwise, program)))
        for position, node in reversed(list(enumerate(program))):
            if is_fusible(node):
                self._assign(node, position)
            else:
                self._leave_alone(node)
        for cluster in self.clusters:
            cluster.nodes.reverse()
            cluster.outputs.reverse()

    def _want(self, value: Value, cluster: Cluster, index_map: IndexMap) -> None:
        self.uses[value][Use(cluster, index_map)] = None
        cluster.reads.add(value)

    def _leave_alone(self, node: Node) -> None:
        cluster = self.anchors.cluster_of[node]
        cluster.nodes.append(node)
        for value in node.results:
            for reader, _ in self.uses.pop(value, ()):
                reader.reasons[cluster] = self.in_memory[value]
        for value in node.operands:
            self._want(value, cluster, _WHOLE_TENSOR)

    def _assign(self, node: Node, position: int) -> None:
        """Put `node` into the one kernel that stores it, or else into each that wants it."""
        value = node.result
        uses = list(self.uses.pop(value, ()))
        owner = self._natural_owner(node, uses)
        others = [use for use in uses if owner is None or use.cluster is not owner.cluster]
        if reason := self.in_memory.get(value) or self._reason_to_store(node, others, owner):
            owner = owner or self._pointwise_kernel(node, position, uses)
            owner.cluster.outputs.append(value)
            for reader, _ in others:
                reader.reasons.setdefault(owner.cluster, reason)
            uses = [owner, *(x for x in others if x != owner and _widens_an_operand(node, x))]
        for cluster in dict.fromkeys(use.cluster for use in uses):
            cluster.nodes.append(node)
            cluster.reasons |= self.anchors.refusals.get(node, {})
        for cluster, index_map in uses:
            assert cluster.nest is not None
            if index_map.loops is not None and value in self.recomputation.recipes:
                cluster.sources |= self.recomputation.recipes[value].sources
            for operand, read in cluster.nest.reads(node, index_map):
                self._want(operand, cluster, read)
        if node.op is put:
            self._want(node.operands[0], uses[0].cluster, _WHOLE_TENSOR)

    def _natural_owner(self, node: Node, uses: list[Use]) -> Use | None:
        """The kernel that could store the value at no cost in launches.

        That is the one that has fixed its index, or else its first reader, if that computes each
        element exactly once.
        """
        if (cluster := self.anchors.owner.get(node.result)) and cluster.nest is not None:
            return Use(cluster, cluster.nest.index_map_of(node))
        if not uses:
            return None
        first = min((use.cluster for use in uses), key=lambda cluster: cluster.rank)
        (use, *more) = (use for use in uses if use.cluster is first)
        is_computed_once = use.index_map.loops is not None and not more
        if not is_computed_once or use.is_full or self._crowds_an_epilogue(node, use):
            return None
        if self._slides_along_a_row(node, use):
            return None
        return use if self.fuse or not any(map(computes, first.nodes)) else None

    def _reason_to_store(self, node: Node, readers: list[Use], owner: Use | None) -> str | None:
        """Why to store the value, or None if each of the `readers` should compute it."""
        value = node.result
        if not readers or is_plain_view(value) or is_padded(value) or node.op is fill_constant:
            return None
        if not is_elementwise(node):
            return "the two need different loops"
        if not self.fuse:
            return FUSION_IS_OFF
        if any(use.is_full for use in readers):
            return KERNEL_IS_FULL
        loads_anything = self.recomputation.recipes[value].sources
        if len(readers) > (MOST_COPIES if loads_anything else MOST_COPIES**2):
            return "it is read at too many indices to recompute"
        if any(self._crowds_an_epilogue(node, use) for use in readers):
            return "its loads would not fit into the registers of a GEMM's epilogue"
        if any(self._slides_along_a_row(node, use) for use in readers):
            return "inside a row of several axes, each tap of its window would take divisions"
        if owner and _is_pooled(value, owner) and not loads_anything <= self.in_memory.keys():
            return "it is computed for a sum anyway, and is stored in place of its operands"
        if isinstance(self.model.target, CpuTarget) and any(_is_shuffled(node, x) for x in readers):
            return "inside another concat, each of its shuffled parts would take a gather"
        kernels = defaultdict(list)
        for use in readers:
            kernels[use.cluster].append(self._as_a_reader(use))
        needs = [each for uses in kernels.values() for each in self._with_repeats(node, uses)]
        launches = self._share_of_a_launch(node) if owner is None else 0
        extra = () if owner is None else self._added_to_an_epilogue(value, owner.cluster)
        is_quicker = self.recomputation.prefers_storing(value, needs, launches, extra)
        return "recomputing costs more than storing" if is_quicker else None

    def _added_to_an_epilogue(self, value: Value, cluster: Cluster) -> list[Value]:
        """The sources that a GPU's GEMM would load just to store it, while tensor cores wait."""
        if not (isinstance(cluster.nest, GemmNest) and self.model.target.has_tensor_cores):
            return []
        sources = self.recomputation.recipes[value].sources - cluster.sources
        return [x for x in sources if self.anchors.owner.get(x) is not cluster]

    def _share_of_a_launch(self, node: Node) -> float:
        """The part of a launch that storing it would add. A small kernel shares one with peers."""
        key = self._peer_key(node)
        return 1 if key is None else 1 / min(self.peers[key], MOST_KERNELS_IN_A_LAUNCH)

    def _peer_key(self, node: Node) -> Hashable | None:
        """A key that small results of one op share if they are ready together, as in layers."""
        if self.model.guess(node.result.type.numel) > self.model.target.largest_peer:
            return None
        return node.op, self.anchors.rank_of_last_dependency(node.result)

    def _crowds_an_epilogue(self, node: Node, use: Use) -> bool:
        in_one = isinstance(use.cluster.nest, GemmNest) and use.index_map.loops is not None
        return in_one and _is_arithmetic(node) and self.recomputation.loads_many_tiles(node.result)

    def _slides_along_a_row(self, node: Node, use: Use) -> bool:
        """Whether it is pooling for a CPU's reduction over whole images, as in a group norm."""
        is_a_cpu, nest = isinstance(self.model.target, CpuTarget), use.cluster.nest
        if not (is_a_cpu and isinstance(nest, ReductionNest) and _is_arithmetic(node)):
            return False
        axes = sum("r" in variables_of([i]) for i in use.index_map.at)
        return axes > 1 and self.recomputation.taps_of(node.result) > MOST_TAPS_IN_A_ROW

    def _as_a_reader(self, use: Use) -> Reader:
        nest = use.cluster.nest
        assert nest is not None
        extents = {name: self.model.guess(size) for name, size in nest.extents.items()}
        names = nest.loops_in(use.index_map.at)
        evaluations = math.prod(extents[x] for x in (names if names <= extents.keys() else extents))
        looped = nest.domain - nest.grid - names
        points = math.prod(extents[x] for x in nest.domain - looped)
        repeated = self.model.target.broadcast_evaluations(points, (extents[x] for x in looped))
        evaluations = max(evaluations, repeated)
        return Reader(evaluations, () if use.index_map.loops is None else use.cluster.sources)

    def _with_repeats(self, node: Node, uses: list[Reader]) -> list[Reader]:
        """One GPU kernel's uses as a single reader, if they overlap as the taps of a window do."""
        evaluations = [each.evaluations for each in uses]
        once = max(*evaluations, self.model.guess(node.result.type.numel))
        repeats = sum(evaluations) - once
        is_dense = repeats > 2 * once  # a window with a stride repeats too little to show
        if not (is_dense and _is_arithmetic(node) and self.model.target.access_instructions):
            return uses
        return [Reader(sum(evaluations), {x for each in uses for x in each.sources}, repeats)]

    def _pointwise_kernel(self, node: Node, position: int, readers: list[Use]) -> Use:
        """A kernel to store it: a new one, or one with the same data and layout that is in time."""
        value = node.result
        order = self.model.memory_order(strides_of(value, self.strides))
        rank = (*self.anchors.rank_of_last_dependency(value)[:1], position)
        first_read = min((use.cluster.rank for use in readers), default=(math.inf,))
        keys = [(source, value.shape, order) for source in self._worth_sharing(node)]
        siblings = filter(None, map(self.pointwise_kernels.get, keys if self.fuse else ()))
        for use in sorted(siblings, key=lambda use: use.cluster.rank):
            if rank <= use.cluster.rank < first_read and not use.is_full:
                # Otherwise all that is ready would run, and hold memory, while a reader waits.
                use.cluster.position = min(x.cluster.position for x in (use, *readers))
                return use
        nest = PointwiseNest(x=value.type.numel)
        index_map = nest.covering_map(value.shape, order)
        assert index_map is not None
        use = Use(Cluster(nest, rank, position), index_map)
        self.clusters.append(use.cluster)
        self.pointwise_kernels.update(dict.fromkeys(keys, use))
        return use

    def _worth_sharing(self, node: Node) -> list[Value]:
        """The tensors that it may share a kernel for. Numbers do not count if it can be bundled.

        Each thread would otherwise update many of an optimizer's tensors one after another, for
        the sake of one learning rate.
        """
        target, size = self.model.target, self.model.guess(node.result.type.numel)
        is_small = target.is_starved_by(size // target.pointwise_block)
        is_bundled = target.bundles_updates and (is_small or node.result in self.updates)
        sources = self.anchors.roots_of(node)
        common = (x for x in sources if size > 1 or self.reader_counts[x] > MOST_TRACKED)
        numbers = {x for x in common if is_bundled and x.type.numel == 1}
        return [x for x in sources if x not in numbers]


def _is_arithmetic(node: Node) -> bool:
    """Whether an op does more than pad or widen its operand, which would be cheaper to store."""
    widens = node.op is cast and node.result.dtype.itemsize > node.operands[0].dtype.itemsize
    return isinstance(node.op, Pointwise) and not widens


def _is_pooled(value: Value, owner: Use) -> bool:
    """Whether the convolution that computes it also sums its rows."""
    nest = owner.cluster.nest
    return isinstance(nest, StripNest) and any(value in x.operands for x in nest.reduction_reads)


def _is_shuffled(node: Node, use: Use) -> bool:
    """Whether `node` is a concat whose parts are interleaved, as a part of another."""
    at, _, conditions = use.index_map
    return bool(node.op is concat and conditions) and len([*atoms_of(at[node.attrs["axis"]])]) > 1


def _widens_an_operand(node: Node, use: Use) -> bool:
    """Whether `node` is the cast before an operand sum, which stays in that GEMM's kernel."""
    sums = use.cluster.nest.operand_sums if isinstance(use.cluster.nest, GemmNest) else ()
    is_summed = any(node.result is each.operands[0] for each in sums)
    return is_summed and node.op is cast and node.result.dtype == widened(node.operands[0].dtype)


def _values_in_memory(program: Program, fused: Collection[Value]) -> dict[Value, str]:
    """The values that have to be stored, each with the reason. A later reader's prevails."""
    found = dict.fromkeys([*program.inputs, *program.outputs], "it is stored anyway, as a result")
    for node in program:
        if not is_fusible(node):
            spec = spec_of(node)
            other = f"the {spec.kind} kernel" if spec else display_name(node)
            other = "an update in place" if node.op in (write, after_reading) else other
            found |= dict.fromkeys(node.operands, f"{other} needs it in memory")
            found |= dict.fromkeys(node.results, f"{other} leaves it in memory")
        elif node.op is materialize:
            found.setdefault(node.result, "it has to be a buffer of its own")
        elif node.op is put:
            found[node.operands[0]] = "a scatter updates a finished buffer"
            found[node.result] = "a scatter has to finish before its result is read"
        for base in map(loaded_base, streamed_operands(node)):
            if not (base.made_by(fill_constant) or base in fused):
                found[base] = "a GEMM loads its operands from memory"
    return found
