"""Horizontal fusion of GEMMs: independent ones share a launch, if that fills their waves."""

from __future__ import annotations

import functools
from typing import Any

from triweld.fusion.grouping.horizontal import as_launches, has_fixed_sizes
from triweld.fusion.grouping.specify import specify_kernels
from triweld.fusion.limits import FARTHEST_GEMM_MOVE, MOST_GEMMS_IN_A_LAUNCH
from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.fusion.schedule.gemm_bundles import joint_configs
from triweld.fusion.schedule.program import scheduler_for
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import BUNDLING_MARGIN, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import spec_of
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program


@graph_pass(level=2, built_in=True)
def bundle_gemms(program: Program, context: PassContext) -> Program:
    """Only near neighbours meet, since a GEMM that waits keeps its operands in memory."""
    settings = FusionSettings.of(context)
    is_wanted = settings.fuse and settings.gemm != "library"
    if not (is_wanted and isinstance(settings.model.target, GpuTarget)):
        return program
    program, times = specify_kernels(program), _Times(settings)
    launches: list[list[Node]] = []
    for node in program:
        launches.append([node])
        if times.has_an_idle_wave(node):
            _join_a_neighbour(launches, times)
    return program if len(launches) == len(program) else as_launches(program, launches)


def _join_a_neighbour(launches: list[list[Node]], times: _Times) -> None:
    """The last launch moves up to an earlier one, or else that one moves down to it."""
    last = launches[-1]
    for position in reversed(range(len(launches) - 1)[-FARTHEST_GEMM_MOVE:]):
        earlier, between = launches[position], launches[position + 1 : -1]
        others = [node for launch in between for node in launch]
        may_meet = len(earlier) < MOST_GEMMS_IN_A_LAUNCH and _are_independent(earlier, last)
        if not (may_meet and all(map(times.has_an_idle_wave, earlier))):
            continue
        if not times.gains_by_joining(earlier, last):
            continue
        if _are_independent(others, last):
            earlier += launches.pop()
            return
        if _are_independent(earlier, others):
            last[:0] = launches.pop(position)
            return


def _are_independent(earlier: list[Node], later: list[Node]) -> bool:
    """Nothing moves past an update in place, or past an op of torch's that has an effect."""
    results: set[Value] = {value for node in earlier for value in node.results}
    has_effects = any(x.op.effect or _updates_in_place(x) for x in (*earlier, *later))
    return not has_effects and results.isdisjoint(x for node in later for x in node.operands)


def _updates_in_place(node: Node) -> bool:
    return any(overwritten(value) is not None for value in node.results)


class _Times:
    def __init__(self, settings: FusionSettings) -> None:
        self.settings, self.model = settings, settings.model
        self.known = Specialisation(self.model.target, {}, self.model.tf32)
        self._scheduler = functools.cache(self._schedule)

    def has_an_idle_wave(self, node: Node) -> bool:
        """Whether it is a GEMM that takes much longer than its share of a full chip would."""
        if (spec := spec_of(node)) is None or spec.kind != "matmul" or not has_fixed_sizes(node):
            return False
        _, work = self._scheduler(node)
        spread = self.model.seconds(work._replace(programs=None))
        return self.model.seconds(work) - spread > self.model.target.launch_seconds

    def gains_by_joining(self, earlier: list[Node], later: list[Node]) -> bool:
        apart = self._seconds(earlier) + self._seconds(later)
        return self._seconds(earlier + later) * BUNDLING_MARGIN < apart

    def _seconds(self, nodes: list[Node]) -> float:
        if len(nodes) == 1:
            return self.model.seconds(self._scheduler(nodes[0])[1])
        return joint_configs([self._scheduler(node)[0] for node in nodes])[0]

    def _schedule(self, node: Node) -> tuple[Scheduler[Any], Work]:
        strides = {x: strides_of(x, self.settings.strides) for x in node.operands}
        scheduler = scheduler_for(node, strides, self.known, is_aligned=True)
        return scheduler, scheduler.work(scheduler.configs()[0], self.model)
