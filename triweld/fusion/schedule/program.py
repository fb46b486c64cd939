"""The scheduling stage: each kernel's config, from a grouped program and its inputs' layouts.

Afterwards code generation has nothing left to choose.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.loops.gemm import GemmNest, GroupedGemmNest
from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.pointwise import PointwiseNest, ScatterNest
from triweld.fusion.loops.recurrence import RecurrenceNest
from triweld.fusion.loops.reduction import ReductionNest
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.loops.tiled import PixelNest, StripNest, TileReductionNest, WindowSumNest
from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.fusion.memory.rings import Link, links_of
from triweld.fusion.schedule.attention import AttentionScheduler
from triweld.fusion.schedule.chain import RowScheduler, rings_for
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.gemm import GemmScheduler
from triweld.fusion.schedule.gemm_bundles import configs_in_one_launch
from triweld.fusion.schedule.grouped_gemm import GroupedGemmScheduler
from triweld.fusion.schedule.pointwise import PixelScheduler, PointwiseScheduler
from triweld.fusion.schedule.recurrence import RecurrenceScheduler
from triweld.fusion.schedule.reduction import ReductionScheduler
from triweld.fusion.schedule.scatter import ScatterScheduler
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.schedule.window_sum import StripScheduler, WindowSumScheduler
from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import spec_of
from triweld.graph.ops.memory import alias
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape

SCHEDULERS: dict[type[LoopNest], type[Scheduler[Any]]] = {
    PointwiseNest: PointwiseScheduler,
    ScatterNest: ScatterScheduler,
    TileReductionNest: PointwiseScheduler,
    PixelNest: PixelScheduler,
    WindowSumNest: WindowSumScheduler,
    StripNest: StripScheduler,
    ReductionNest: ReductionScheduler,
    GemmNest: GemmScheduler,
    GroupedGemmNest: GroupedGemmScheduler,
    AttentionNest: AttentionScheduler,
    RecurrenceNest: RecurrenceScheduler,
}


class Schedule:
    """One kernel with its config, which is the best of its `candidates` unless one is `chosen`."""

    def __init__(self, scheduler: Scheduler[Any], chosen: KernelConfig | None) -> None:
        self.scheduler, self.specialisation = scheduler, scheduler.specialisation
        self.body, self.strides = scheduler.body, scheduler.strides
        self.nest: LoopNest = scheduler.nest
        self.stores, self.uses_int64 = scheduler.addresses.stores, scheduler.uses_int64
        self.candidates = scheduler.configs()
        config = chosen or self.candidates[0]
        if self.specialisation.is_portable:
            config = dataclasses.replace(config, tma=False, subtiled=False)
        self.planned = config  # what the estimates go by, whatever the interpreter makes of it
        self.masked = scheduler.masked_loops(config)
        longest_row = self.specialisation.largest(self.nest.extents.get("r", 0))
        self.has_long_rows = longest_row > config.blocks.get("r", 0)
        if self.specialisation.large_blocks:
            config = scheduler.enlarged(config, self.masked)
        self.config, self.programs = config, scheduler.programs(config)


@dataclass(frozen=True)
class ScheduledProgram:
    program: Program
    strides: Mapping[Value, Shape]  # of every value
    misaligned: Collection[Value]  # those that may not start on 16 bytes
    # For each group that has any work to do. A horizontal fusion has one for each of its kernels.
    schedules: Mapping[Node, Sequence[Schedule]]
    specialisation: Specialisation
    scratch: Mapping[Node, Value]  # the buffer that only a chain's own launch uses


def scheduler_for(
    kernel: Node,
    strides: Mapping[Value, Shape],
    specialisation: Specialisation,
    is_aligned: bool,
    links: Sequence[Link] = (),
) -> Scheduler[Any]:
    """`strides` has those of the kernel's operands. With `links`, it is a part of that chain."""
    body, nest = kernel.attrs["body"], nest_of(kernel)
    given = {x: strides.get(value, ()) for x, value in zip(body.inputs, kernel.operands)}
    own = {value: strides_of(value, given) for value in (*body.inputs, *body.outputs)}
    if not links:
        return SCHEDULERS[type(nest)](body, nest, own, specialisation, is_aligned)
    inner = dict(zip((*kernel.operands, *kernel.results), (*body.inputs, *body.outputs)))
    rings = {inner[x.image]: x.span for x in links if x.image in inner}
    return RowScheduler(rings, body, nest, own, specialisation, is_aligned)


def schedule_program(
    program: Program,
    input_strides: Sequence[Shape],
    specialisation: Specialisation,
    misaligned_inputs: Collection[Value] = (),
    chosen: Mapping[Program, KernelConfig] | None = None,
) -> ScheduledProgram:
    """`chosen` overrides the time model, for the kernels with those bodies."""
    strides: dict[Value, Shape] = dict(zip(program.inputs, input_strides, strict=True))
    misaligned, schedules, scratch = set(misaligned_inputs), {}, {}

    def schedule(node: Node, is_aligned: bool) -> list[Schedule]:
        body = node.attrs["body"]
        if not node.attrs["spec"].has_parts:
            scheduler = scheduler_for(node, strides, specialisation, is_aligned)
            return [Schedule(scheduler, (chosen or {}).get(body))]
        given = {x: strides.get(value, ()) for x, value in zip(body.inputs, node.operands)}
        if links := links_of(body) if node.attrs["spec"].kind == "chain" else ():
            scratch[node] = rings_for(links, specialisation.model)
            strides[scratch[node]] = strides_of(scratch[node])
            given |= {x.image: strides_of(x.image) for x in links}
        parts = [scheduler_for(part, given, specialisation, is_aligned, links) for part in body]
        return list(map(Schedule, parts, configs_in_one_launch(parts)))

    def is_shifted(view: Node) -> bool:
        start = specialisation.divisor(view.attrs["offset"]) * view.result.dtype.itemsize
        return view.operands[0] in misaligned or start % ALIGNMENT != 0

    for node in program:
        for value in node.results:
            strides[value] = strides_of(value, strides)
            if overwritten(value) in misaligned or (node.op is alias and is_shifted(node)):
                misaligned.add(value)
        if spec_of(node) and not all(0 in value.shape for value in node.results):
            found = schedule(node, misaligned.isdisjoint(node.operands))
            if any(each.programs != 0 for each in found):
                schedules[node] = found
    return ScheduledProgram(program, strides, misaligned, schedules, specialisation, scratch)
