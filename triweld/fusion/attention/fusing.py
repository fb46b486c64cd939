"""The pass that turns attention into kernels, ahead of all other grouping."""

from __future__ import annotations

from collections.abc import Mapping

from triweld.fusion.attention.cost import check_that_fusing_pays
from triweld.fusion.attention.drafts import Draft
from triweld.fusion.attention.gradients import rewritten_sums
from triweld.fusion.attention.regions import Region
from triweld.fusion.attention.rules import same_as
from triweld.fusion.attention.survey import Survey
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.loops.spec import make_kernel
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import write
from triweld.graph.ops.pointwise import exp
from triweld.graph.passes.assembly import Assembly, in_running_order
from triweld.graph.passes.base import PassContext, Remarks, graph_pass
from triweld.graph.passes.cleanup import dce, decompose
from triweld.graph.program import Program, collect, producers
from triweld.support.algorithms import topological_order


@graph_pass(level=2, built_in=True)
def fuse_attention(program: Program, context: PassContext) -> Program:
    """Make each softmax between two matmuls, and its backward, into attention kernels."""
    primitive, settings = dce(decompose(program)), FusionSettings.of(context)
    if not (settings.fuse and {matmul, exp} <= {node.op for node in primitive}):
        return program
    is_forced = settings.attention == "kernel"
    if not (found := find_attention(primitive, settings.model, context.remarks, is_forced)):
        return program
    assumptions = (node.operands for node in primitive if node.op is same_as)
    saved = {gemm: value for x, value in assumptions if (gemm := x.made_by(matmul))}
    changes = {old: new for region in found for old, new in rewritten_sums(region, saved).items()}
    if changes or saved:
        primitive = dce(drop_hints(_with_changes(primitive, changes)))
        found = find_attention(primitive, settings.model, context.remarks, is_forced)
    return _with_kernels(primitive, [draft for drafts in found.values() for draft in drafts])


@graph_pass(built_in=True)
def drop_hints(program: Program) -> Program:
    """Remove each `same_as` assumption, which only `fuse_attention` has a use for."""
    if not any(node.op is same_as for node in program):
        return program
    return program.rebuild(lambda node: [] if node.op is same_as else None)


def find_attention(
    program: Program,
    model: TimeModel,
    remarks: Remarks,
    is_forced: bool = True,
    trains: bool = False,
) -> dict[Region, list[Draft]]:
    """The kernels for each attention in a program of primitives.

    Unless `is_forced`, only where they pay. With `trains`, a backward that is not here counts too.
    """

    def weigh(drafts: list[Draft]) -> None:
        if not is_forced:
            check_that_fusing_pays([draft.proven for draft in drafts], model, trains)

    survey, found, taken = Survey(program, model), {}, set[Value]()
    # All regions are made first, since each has to know the sinks of the others.
    for region in [Region(survey, candidate) for candidate in survey.candidates]:
        if region.row_max and not region.ends_in_a_gemm:
            continue
        try:
            drafts = region.drafts(weigh)
            results = {value for draft in drafts for value in draft.results}
            if not taken.isdisjoint(results):
                raise NotOneKernel("two softmaxes meet before their matmul")
        except NotOneKernel as failure:
            if region.ends_in_a_gemm:
                remarks[region.weights.origin] = (
                    f"this attention is not one kernel: {failure.reason}"
                )
            continue
        taken |= results
        found[region] = drafts
    return found


def _with_changes(program: Program, changes: Mapping[Node, Value]) -> Program:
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


def _with_kernels(program: Program, drafts: list[Draft]) -> Program:
    """Ops that only the kernels had a use for are left out."""
    owners = {value: draft for draft in drafts for value in draft.results}
    needs: dict[Node | Draft, set[Node | Draft]] = {}
    wanted: set[Value] = set(program.outputs)

    def producer(value: Value) -> Node | Draft | None:
        return owners.get(value) or value.node

    effects = [node for node in program if node.op.effect]
    pending = [*filter(None, map(producer, program.outputs)), *effects]
    while pending:
        if (step := pending.pop()) not in needs:
            read = step.leaves if isinstance(step, Draft) else step.operands
            wanted.update(read)
            needs[step] = set(filter(None, map(producer, read)))
            pending += needs[step]
    position = {node: k for k, node in enumerate(program)}
    first = {x: x if isinstance(x, Node) else producers(x.results)[0] for x in needs}
    assembly = Assembly()
    for step in in_running_order(needs, lambda x: first[x].op, lambda x: position[first[x]]):
        if isinstance(step, Node):
            assembly.add(step)
            continue
        outputs = [value for value in step.results if value in wanted]
        body, operands = step.body(outputs)
        assembly.add(attention_kernel(dce(body), operands), outputs)
    return assembly.program(program)


def attention_kernel(body: Program, operands: list[Value]) -> Node:
    reasons = {x.name: "the attention kernel needs it in memory" for x in body.inputs}
    return make_kernel(body, operands, "attention", reasons)
