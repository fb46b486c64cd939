"""Making each recurrence a kernel, which reads its weight gate by gate."""

from __future__ import annotations

from triweld.fusion.loops.recurrence import RecurrenceNest
from triweld.fusion.loops.spec import make_kernel
from triweld.fusion.rewrites.weight_panels import in_panels
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.views import is_plain_view, reshaped, transpose
from triweld.graph.passes.assembly import Assembly
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program, extract
from triweld.graph.recurrence import recurrence


@graph_pass(built_in=True)
def group_recurrences(program: Program, context: PassContext) -> Program:
    """Make a kernel of each recurrence and the views that it reads. Unused extras are dropped."""
    if not any(node.op is recurrence for node in program):
        return program
    model = FusionSettings.of(context).model

    def laid_out(node: Node) -> tuple[Value, ...] | None:
        if node.op is not recurrence:
            return None
        (weight, *operands), units, cpu = node.operands, node.attrs["units"], model.target
        depth, columns = weight.shape
        gates = transpose(reshaped(weight, (depth, columns // units, units)), order=(1, 0, 2))
        if isinstance(cpu, CpuTarget):  # all the gates of some units then lie together
            stacked = in_panels(reshaped(gates, (columns // units * depth, units)), cpu, model)
            gates = reshaped(stacked, gates.shape)
        else:
            gates = materialize(gates)
        weight = reshaped(transpose(gates, order=(1, 0, 2)), weight.shape)
        return node.with_operands([weight, *operands]).results

    program, assembly = program.rebuild(laid_out), Assembly()
    used = {*program.outputs, *(x for node in program for x in node.operands)}
    for node in program:
        if node.op is not recurrence:
            assembly.add(node)
            continue
        states = len(node.results) - len(node.attrs["extras"])
        outputs = [y for k, y in enumerate(node.results) if k < states or y in used]
        views = dict.fromkeys(view for x in node.operands for view in _views_to(x))
        body, operands = extract("group", [*views, node], outputs)
        reasons = {x.name: "a recurrence needs it in memory" for x in body.inputs}
        assembly.add(make_kernel(body, operands, RecurrenceNest.kind, reasons), outputs)
    return dce(assembly.program(program))


def _views_to(x: Value) -> list[Node]:
    """The views that lead to `x`, in order, with the fill that they may start from."""
    found: list[Node] = []
    while (node := x.node) is not None and is_plain_view(x):
        found, x = [node, *found], node.operands[0]
    return [*filter(None, [x.made_by(fill_constant)]), *found]
