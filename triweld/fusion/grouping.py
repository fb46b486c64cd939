"""The passes that turn stages into groups."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from triweld.fusion.buffers import plan_buffers
from triweld.fusion.cost import CostModel
from triweld.fusion.homes import assign_homes
from triweld.fusion.layout import is_fusible
from triweld.fusion.stages import Stage
from triweld.fusion.target import DEFAULT_TARGET, find_target
from triweld.fusion.writes import place_writes
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.group import make_group
from triweld.graph.ops.matmul import matmul
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.passes.manager import PassContext, graph_pass
from triweld.graph.program import Program, extract, topological_order


@graph_pass(built_in=True)
def cluster(program: Program, context: PassContext) -> Program:
    """Put every op that a kernel can hold into a group. Composites are decomposed first."""
    costs = _cost_model(context)
    program = plan_buffers(dce(decompose(program)))
    stages = assign_homes(program, costs, context.settings.get("fuse", True))
    return place_writes(_assemble(program, stages, lambda stage: True, lambda node: False), costs)


@graph_pass(level=1, built_in=True)
def fuse_gemm_epilogues(program: Program, context: PassContext) -> Program:
    """Make only the groups that `cluster` would make around a matmul. Fills stay outside."""
    primitive = dce(decompose(program))
    if not any(node.op is matmul for node in primitive):
        return program
    program = plan_buffers(primitive)
    return _assemble(
        program,
        assign_homes(program, _cost_model(context), fuse=True),
        is_group=lambda stage: stage.nest is not None and stage.nest.kind == "matmul",
        stays_outside=lambda node: node.op is fill_constant,
    )


def _cost_model(context: PassContext) -> CostModel:
    target = find_target(context.settings.get("target", DEFAULT_TARGET))
    return CostModel(target, context.settings.get("hints", {}))


def _assemble(
    program: Program,
    stages: list[Stage],
    is_group: Callable[[Stage], bool],
    stays_outside: Callable[[Node], bool],
) -> Program:
    latest: dict[Value, Value] = {}
    nodes: list[Node] = []

    def add(node: Node, stands_for: list[Value]) -> None:
        nodes.append(node.with_operands([latest.get(value, value) for value in node.operands]))
        latest.update(zip(stands_for, nodes[-1].results, strict=True))

    for stage in _in_order(stages):
        is_kernel = is_fusible(stage.nodes[0]) and is_group(stage)
        inside = [node for node in stage.nodes if is_kernel and not stays_outside(node)]
        for node in stage.nodes:
            if (not is_kernel or stays_outside(node)) and not any(
                v in latest for v in node.results
            ):
                add(node, list(node.results))
        if inside:
            outputs = [value for value in stage.outputs if value.node in set(inside)]
            add(make_group(*extract("group", inside, outputs)), outputs)
    return program.replace(outputs=[latest.get(v, v) for v in program.outputs], nodes=nodes)


def _in_order(stages: list[Stage]) -> list[Stage]:
    """As near to the program's own order as the stages' needs allow."""
    maker = {
        value: stage
        for stage in stages
        for value in (stage.outputs if stage.nest else stage.nodes[0].results)
    }
    needs = {
        stage: {maker[x] for node in stage.nodes for x in node.operands if x in maker} - {stage}
        for stage in stages
    }
    effects = sorted((s for s in stages if s.nodes[0].op.effect), key=lambda stage: stage.position)
    for earlier, later in pairwise(effects):
        needs[later].add(earlier)
    return topological_order(needs, lambda stage: stage.position)
