"""Horizontal fusion: small, independent kernels share a launch, as a group of kernels.

On a GPU, updates of inputs and sweeps over many of them count as small at any size. The kind is
"bundle" in IR and reports.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import cast

from triweld.fusion.grouping.specify import specify_kernels
from triweld.fusion.limits import MOST_KERNELS_IN_A_LAUNCH, MOST_TRACKED, TINY_KERNELS_FOR_ONE
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.loops.recurrence import RecurrenceNest
from triweld.fusion.loops.spec import make_kernel, nest_of
from triweld.fusion.memory.layout import overwritten
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import SPEC_RULES, KernelSpec, spec_of
from triweld.graph.ops.lookup import accumulates, put
from triweld.graph.ops.memory import alias
from triweld.graph.passes.assembly import Assembly
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program, extract

_SMALL_KINDS = ("pointwise", "reduction", "scatter")


@graph_pass(level=2, built_in=True)
def bundle_small_kernels(program: Program, context: PassContext) -> Program:
    """Let small kernels that are independent share launches."""
    settings = FusionSettings.of(context)
    if not settings.fuse:
        return program
    launches = shared_launches(program := specify_kernels(program), settings.model)
    return program if len(launches) == len(program) else as_launches(program, launches)


def shared_launches(
    program: Program, model: TimeModel, alone: Collection[Node] = ()
) -> list[list[Node]]:
    """Move each small kernel up into the earliest launch of small ones that it may join.

    If there is none, the latest such launch moves down to it, unless something has waited for that.
    """
    hazards, target, swept = _Hazards(), model.target, _sweeps_over_inputs(program, model)
    launches: list[list[Node]] = []
    room: dict[int, int] = {}  # in tensors, for the launches that take more small kernels
    awaited: set[int] = set()
    for node in program:
        position, conflicts, members = len(launches), hazards.conflicts(node), [node]
        awaited |= conflicts
        if node not in alone and (node in swept or _may_join(node, model)):
            needed, ready = _room_for(node, target), max(conflicts, default=-1)
            fitting = [k for k, left in room.items() if left >= needed]
            later = [k for k in fitting if k > ready]
            fresh = (x for x in node.results if overwritten(x) is None)
            if sum(map(model.bytes, fresh)) > target.largest_early_bytes:
                later = [k for k in later if k == position - 1]
            if later:
                position = later[0]
            elif fitting and (earlier := fitting[-1]) not in awaited:
                members, launches[earlier] = [*launches[earlier], node], []
                room[position] = room.pop(earlier)
            room[position] = room.get(position, target.most_tensors_in_a_launch) - needed
            if room[position] < _full_share(target):
                del room[position]
        if position == len(launches):
            launches.append([])
        launches[position] += members
        for member in members:
            hazards.note(member, position)
    return list(filter(None, launches))


class _Hazards:
    """For each buffer, the last launch that has written it and all that have read it."""

    def __init__(self) -> None:
        self._written: dict[Value, int] = {}
        self._read: defaultdict[Value, set[int]] = defaultdict(set)
        self._bases: dict[Value, Value] = {}  # of aliases

    def conflicts(self, node: Node) -> set[int]:
        """The launches that write what `node` reads, or read what it overwrites."""
        read = [*node.operands, *self._buffers(node.operands)]
        readers = (self._read[x] for x in self._buffers(map(overwritten, node.results)))
        return {self._written[x] for x in read if x in self._written}.union(*readers)

    def note(self, node: Node, position: int) -> None:
        written = [*node.results, *self._buffers(map(overwritten, node.results))]
        self._written.update(dict.fromkeys(written, position))
        for buffer in self._buffers(node.operands):
            self._read[buffer].add(position)
        if node.op is alias:
            (self._bases[node.result],) = self._buffers(node.operands)

    def _buffers(self, values: Iterable[Value | None]) -> list[Value]:
        return [self._bases.get(value, value) for value in values if value is not None]


def _full_share(target: Target) -> int:
    """The tensors of a launch that one kernel may have, and that it counts for unless tiny."""
    return target.most_tensors_in_a_launch // MOST_KERNELS_IN_A_LAUNCH


def _room_for(node: Node, target: Target) -> int:
    tensors = *node.operands, *node.results
    least = _full_share(target) // (TINY_KERNELS_FOR_ONE if _is_tiny(tensors, target) else 1)
    return max(len(tensors), least)


def _is_tiny(tensors: Iterable[Value], target: Target) -> bool:
    return all(isinstance(n := x.type.numel, int) and n <= target.largest_peer for x in tensors)


def _sweeps_over_inputs(program: Program, model: TimeModel) -> set[Node]:
    """The kernels that each read one input, if they are many, as the casts or norms of weights are.

    Only those whose results are tiny or returned, since they take little memory by running early.
    """
    found, returned = set(), set(program.outputs)
    for node in program if model.target.bundles_updates else ():
        spec = spec_of(node)
        if spec and spec.kind in ("pointwise", "reduction") and len(node.operands) == 1:
            (x,), kept = node.operands, (y for y in node.results if y not in returned)
            is_plain = len(node.results) == 1 and 0 not in (*x.shape, *node.result.shape)
            if is_plain and x.node is None and _is_tiny(kept, model.target):
                found.add(node)
    return found if len(found) > MOST_TRACKED else set()


def _may_join(node: Node, model: TimeModel) -> bool:
    spec, target, tensors = spec_of(node), model.target, (*node.operands, *node.results)
    if spec and spec.kind == "recurrence" and isinstance(target, CpuTarget):
        nest = cast(RecurrenceNest, nest_of(node))  # its other direction can take the idle threads
        rows = model.guess(nest.extents["m"])
        return 0 < 2 * rows <= target.multiprocessors and not nest.has_a_large_weight
    if spec is None or spec.kind not in _SMALL_KINDS:
        return False
    puts = [x for x in node.attrs["body"] if x.op is put]
    if any(map(accumulates, puts)):  # a CPU may run the whole launch on one thread
        return False
    most_tensors = _full_share(target) * (TINY_KERNELS_FOR_ONE if _is_tiny(tensors, target) else 1)
    if len(tensors) > most_tensors or any(0 in x.shape for x in tensors):
        return False
    only_updates = all(x is not None and x.node is None for x in map(overwritten, node.results))
    if target.bundles_updates and spec.kind == "pointwise" and only_updates:
        return True  # it takes no memory, and an optimizer has dozens that each end on an idle wave
    # A scatter touches no more of any tensor than it has updates, as when a cache gets one token.
    most = min((model.guess(x.operands[1].type.numel) for x in puts), default=math.inf)
    moved = sum(min(model.bytes(x), most * x.dtype.itemsize) for x in tensors)
    seconds = model.seconds(Work(bytes=moved, launches=0))
    return seconds <= target.small_kernel_seconds


def as_launches(
    program: Program, launches: list[list[Node]], assembly: Assembly | None = None
) -> Program:
    """The program with each list of kernels as one launch. `assembly` learns the new values."""
    assembly = assembly or Assembly()
    for members in launches:
        results = [value for member in members for value in member.results]
        if len(members) > 1:
            members = [make_kernel(*extract("bundle", members, results), "bundle")]
        assembly.add(members[0], results)
    return assembly.program(program)


def _bundle_spec(body: Program) -> KernelSpec:
    for node in body:
        if (spec := spec_of(node)) is None or spec.kind == "bundle":
            raise NotOneKernel("a bundle holds nothing but single kernels")
        if any(value.node is not None for value in node.operands):
            raise NotOneKernel("the kernels of a bundle run at once, so none may read another")
    return KernelSpec("bundle", loops=(), anchors=())


SPEC_RULES["bundle"] = _bundle_spec
