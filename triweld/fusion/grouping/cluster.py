"""The passes that turn stages into groups."""

from __future__ import annotations

from collections.abc import Callable

from triweld.fusion.grouping.anchors import Stage
from triweld.fusion.grouping.materialisation import assign_homes
from triweld.fusion.memory.buffers import plan_buffers
from triweld.fusion.memory.in_place import small_overlays_as_puts
from triweld.fusion.memory.layout import is_fusible
from triweld.fusion.memory.piecewise import write_pieces_in_place
from triweld.fusion.memory.writes import place_writes
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import fill_constant, filled_like
from triweld.graph.ops.group import make_group
from triweld.graph.ops.matmul import matmul
from triweld.graph.passes.assembly import Assembly, in_running_order
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.program import Program, extract, inline


@graph_pass(built_in=True)
def cluster(program: Program, context: PassContext) -> Program:
    """Put every op that a kernel can hold into a group. Composites are decomposed first."""
    costs = CostModel.of(context.settings)
    program = write_pieces_in_place(dce(decompose(program)))
    program = plan_buffers(small_overlays_as_puts(program, costs))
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
        assign_homes(program, CostModel.of(context.settings), fuse=True),
        is_group=lambda stage: stage.nest is not None and stage.nest.kind == "matmul",
        stays_outside=lambda node: node.op is fill_constant,
    )


def _assemble(
    program: Program,
    stages: list[Stage],
    is_group: Callable[[Stage], bool],
    stays_outside: Callable[[Node], bool],
) -> Program:
    assembly = Assembly()
    for stage in _in_order(stages):
        is_kernel = is_fusible(stage.nodes[0]) and is_group(stage)
        inside = [node for node in stage.nodes if is_kernel and not stays_outside(node)]
        for node in filter(stays_outside, stage.nodes) if is_kernel else stage.nodes:
            if not any(value in assembly.latest for value in node.results):
                assembly.add(node)
        if inside:
            made = {node.result for node in inside}
            outputs = [value for value in stage.outputs if value in made]
            assembly.add(_group(inside, outputs, stage.reads), outputs)
    return assembly.program(program)


def _group(nodes: list[Node], outputs: list[Value], reads: set[Value]) -> Node:
    """Zeros stand in for an operand that is never read, such as a concat's part sliced away."""
    body, free = extract("group", nodes, outputs)
    if not reads.issuperset(free):
        arguments = [
            x if value in reads else filled_like(x, 0) for x, value in zip(body.inputs, free)
        ]
        used = [x for x, value in zip(body.inputs, free) if value in reads]
        body = Program("group", used, inline(body, arguments))
    return make_group(body, [value for value in free if value in reads])


def _in_order(stages: list[Stage]) -> list[Stage]:
    maker = {
        value: stage
        for stage in stages
        for value in (stage.outputs if stage.nest else stage.nodes[0].results)
    }
    needs = {stage: {maker[x] for x in stage.reads if x in maker} - {stage} for stage in stages}
    return in_running_order(needs, lambda stage: stage.nodes[0].op, lambda stage: stage.position)
