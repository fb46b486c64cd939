"""The pass that turns attention into kernels, ahead of all other grouping."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from triweld.fusion.attention.analysis import Analysis
from triweld.fusion.attention.candidates import Candidate
from triweld.fusion.attention.cost import check_that_fusing_pays
from triweld.fusion.attention.gradients import rewritten_sums, unrounded_scores
from triweld.fusion.attention.regions import Region
from triweld.fusion.attention.rules import same_as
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

# In the settings, the inputs that only the backward has, if the program is to be cut in two.
UPSTREAM = "upstream"


@graph_pass(level=2, built_in=True)
def fuse_attention(program: Program, context: PassContext) -> Program:
    """Make each softmax between two matmuls, and its backward, into attention kernels."""
    primitive, settings = dce(decompose(program)), FusionSettings.of(context)
    if not (settings.fuse and {matmul, exp} <= {node.op for node in primitive}):
        return program
    upstream = context.settings.get(UPSTREAM, ())
    how = settings.model, context.remarks, settings.attention == "kernel", upstream
    if not (found := find_attention(primitive, *how)):
        return program
    changes: dict[Node, Value] = {}
    for region in found:
        changes |= rewritten_sums(region) | (unrounded_scores(region) if upstream else {})
    if changes:
        primitive = dce(_with_changes(primitive, changes))
        found = find_attention(primitive, *how)
    return _with_kernels(primitive, [x for kernels in found.values() for x in kernels])


@graph_pass(built_in=True)
def drop_hints(program: Program) -> Program:
    """Remove each `same_as` assumption, which a saved backward may hold."""
    if not any(node.op is same_as for node in program):
        return program
    return program.rebuild(lambda node: [] if node.op is same_as else None)


def find_attention(
    program: Program,
    model: TimeModel,
    remarks: Remarks,
    is_forced: bool = True,
    upstream: Sequence[Value] = (),
) -> dict[Region, list[Candidate]]:
    """The kernels for each attention in a program of primitives, if forced or where they pay."""

    def weigh(candidates: list[Candidate]) -> None:
        if not is_forced:
            check_that_fusing_pays([candidate.proven for candidate in candidates], model)

    analysis, found, taken = Analysis(program, model, upstream), {}, set[Value]()
    # All regions are made first, since each has to know the consumers of the others.
    for region in [Region(analysis, match) for match in analysis.softmaxes]:
        if region.row_max and not region.ends_in_a_gemm:
            continue
        try:
            candidates = region.candidates(weigh)
            results = {value for candidate in candidates for value in candidate.results}
            if not taken.isdisjoint(results):
                raise NotOneKernel("two softmaxes meet before their matmul")
        except NotOneKernel as failure:
            if region.ends_in_a_gemm:
                remarks[region.weights.origin] = (
                    f"this attention is not one kernel: {failure.reason}"
                )
            continue
        taken |= results
        found[region] = candidates
    return found


def _with_changes(program: Program, changes: Mapping[Node, Value]) -> Program:
    """Replace nodes by values built on old ones, which may come later or be replaced too."""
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


def _with_kernels(program: Program, candidates: list[Candidate]) -> Program:
    """Put in the kernels, and leave out the ops that only they had a use for."""
    owners = {value: candidate for candidate in candidates for value in candidate.results}
    needs: dict[Node | Candidate, set[Node | Candidate]] = {}
    wanted: set[Value] = set(program.outputs)

    def producer(value: Value) -> Node | Candidate | None:
        return owners.get(value) or value.node

    effects = [node for node in program if node.op.effect]
    pending = [*filter(None, map(producer, program.outputs)), *effects]
    while pending:
        if (step := pending.pop()) not in needs:
            read = step.leaves if isinstance(step, Candidate) else step.operands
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
