"""The pass that makes attention's kernels into groups."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from triweld.fusion.attention.gradients import rewritten, same_as
from triweld.fusion.attention.nest import WIDEST_HEAD, Mismatch
from triweld.fusion.attention.regions import Kernel, Region
from triweld.fusion.attention.survey import Survey
from triweld.fusion.grouping.cluster import cluster
from triweld.fusion.loops.spec import attention_form
from triweld.fusion.schedule.attention import has_tiles
from triweld.fusion.schedule.specialisation import Setting
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.ops.group import body_of, make_group
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import write
from triweld.graph.ops.pointwise import exp
from triweld.graph.passes.assembly import Assembly, in_running_order
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.passes.manager import PassManager
from triweld.graph.program import Program, collect, producers
from triweld.support.algorithms import topological_order

Found = list[tuple[Region, list[Kernel]]]


@graph_pass(level=2, built_in=True)
def fuse_attention(program: Program, context: PassContext) -> Program:
    """The setting `notes`, a dict, is told why the attention at an origin stays as it is."""
    primitive = dce(decompose(program))
    if not (
        {matmul, exp} <= {node.op for node in primitive} and context.settings.get("fuse", True)
    ):
        return program
    costs, notes = CostModel.of(context.settings), context.settings.get("notes", {})
    found = list(_find(primitive, costs, notes))
    if not found:
        return program
    saved = {
        product: node.operands[1]
        for node in primitive
        if node.op is same_as and (product := node.operands[0].made_by(matmul))
    }
    changes = {sink: new for region, _ in found for sink, new in rewritten(region, saved).items()}
    if changes or saved:
        primitive = dce(drop_hints(_changed(primitive, changes)))
        found = list(_find(primitive, costs, notes))
    return _grouped(primitive, found)


@graph_pass(built_in=True)
def drop_hints(program: Program) -> Program:
    """What a backward is told about its forward is for `fuse_attention` alone."""
    if not any(node.op is same_as for node in program):
        return program
    return program.rebuild(lambda node: [] if node.op is same_as else None)


def unfused_where_too_wide(program: Program, setting: Setting) -> Program:
    """For heads that shared memory cannot hold, or that have grown since the first call.

    Then no attention stays fused, since kernels that share a maximum have to round scores alike.
    """
    bodies = {node: body for node in program if (body := body_of(node))}
    forms = {node: form for node, body in bodies.items() if (form := attention_form(body))}
    heads = (form.nest.extents.get(name, 0) for form in forms.values() for name in "de")
    if all(setting.largest(size) <= WIDEST_HEAD for size in heads) and all(
        has_tiles(bodies[node], form, setting) for node, form in forms.items()
    ):
        return program
    passes = PassManager([cluster], settings=setting.costs.settings)
    assembly = Assembly()
    for node in program:
        if node in forms:
            assembly.inline(passes.run(node.attrs["body"]), node)
        else:
            assembly.add(node)
    return assembly.program(program)


def _find(
    program: Program, costs: CostModel, notes: dict[Origin | None, str]
) -> Iterator[tuple[Region, list[Kernel]]]:
    taken: set[Value] = set()
    survey = Survey(program, costs)
    # All are made first, since each has to know the sinks of the others.
    for region in [Region(survey, *softmax) for softmax in survey.softmaxes]:
        if region.peak and not region.ends_in_a_product:
            continue
        try:
            kernels = region.kernels()
            results = {value for kernel in kernels for value in kernel.results}
            if not taken.isdisjoint(results):
                raise Mismatch("two softmaxes meet before their matmul")
        except Mismatch as reason:
            if region.ends_in_a_product:
                notes[region.weights.origin] = f"this attention is not one kernel: {reason}"
            continue
        taken |= results
        yield region, kernels


def _changed(program: Program, changes: Mapping[Node, Value]) -> Program:
    """The new values are built on old ones, which may come later or be replaced themselves."""
    known = dict.fromkeys(program.nodes)
    for node, new in changes.items():
        collect(producers([new]), known, node.origin)
    position = {node: k for k, node in enumerate(program)}
    needs = {
        node: producers([changes[node]] if node in changes else node.operands) for node in known
    }
    assembly = Assembly()
    for node in topological_order(needs, lambda node: (node.op is write, position.get(node, -1))):
        if node in changes:
            assembly.latest[node.result] = assembly.latest[changes[node]]
        else:
            assembly.add(node)
    return assembly.program(program)


def _grouped(program: Program, found: Found) -> Program:
    owners = {x: (region, k) for region, kernels in found for k in kernels for x in k.results}
    needs: dict[Node | Kernel, set[Node | Kernel]] = {}
    wanted: set[Value] = set(program.outputs)

    def maker(value: Value) -> Node | Kernel | None:
        return owners[value][1] if value in owners else value.node

    effects = [node for node in program if node.op.effect]
    pending = [*filter(None, map(maker, program.outputs)), *effects]
    while pending:
        if (unit := pending.pop()) not in needs:
            read = unit.leaves if isinstance(unit, Kernel) else unit.operands
            wanted.update(read)
            needs[unit] = set(filter(None, map(maker, read)))
            pending += needs[unit]
    position = {node: k for k, node in enumerate(program)}
    first = {x: x if isinstance(x, Node) else producers(x.results)[0] for x in needs}
    assembly = Assembly()
    for unit in in_running_order(needs, lambda x: first[x].op, lambda x: position[first[x]]):
        if isinstance(unit, Node):
            assembly.add(unit)
            continue
        outputs = [value for value in unit.results if value in wanted]
        body, operands = owners[outputs[0]][0].body_of(unit, outputs)
        assembly.add(make_group(dce(body), operands), outputs)
    return assembly.program(program)
