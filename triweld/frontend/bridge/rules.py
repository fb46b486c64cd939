"""The gradient rules of a captured program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.custom_gradients import (
    differentiated_operands,
    undifferentiable,
    with_gradient,
)
from triweld.graph.ops.memory import get_parameter
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.passes.cleanup import cse, dce
from triweld.graph.passes.simplification import remove_identity
from triweld.graph.program import Program, extract, inline, producers
from triweld.support.names import Namer


class Rules:
    """The rules of one capture. Equal layers share theirs."""

    def __init__(self) -> None:
        self._by_text: dict[str, Program] = {}

    def attached(
        self,
        name: str,
        values: Sequence[Value],
        upstream: Sequence[Input],
        sources: Sequence[Value],
        gradients: Sequence[Value],
        backward: Sequence[Node],
    ) -> Sequence[Value]:
        """`values` with the rule that the `backward` nodes make, from `upstream` to `gradients`."""
        needed = set(producers(gradients))
        for node in reversed(backward):
            needed.update(producers(node.operands) if node in needed else ())
        nodes = [node for node in backward if node in needed and not node.op.effect]
        body, read = extract("backward", nodes, gradients)
        saved = [x for x in read if x not in upstream]
        inputs = {x: Input(f"x{k}", x.type, weak=x.weak) for k, x in enumerate(saved)}
        outputs = inline(body, [inputs.get(x, x) for x in read])
        rule = Program(Namer().like(f"{name}_backward"), [*upstream, *inputs.values()], outputs)
        rule = cse(remove_identity(rule))
        rule = self._by_text.setdefault(str(rule), rule)
        return with_gradient.apply(*values, *sources, *saved, rule=rule, count=len(values)).results


def without_idle_marks(program: Program) -> Program:
    """The program without the rules and the stops that no gradient could meet."""
    reached = set(program.outputs)
    for node in reversed(program.nodes):
        if node.op is not stop_gradient and not reached.isdisjoint(node.results):
            reached.update(node.operands[len(node.results) * (node.op is with_gradient) :])
    program = _with_marks_where(program, lambda node: not reached.isdisjoint(node.results))

    varying: set[Value] = {x for x in program.inputs if x.dtype.is_floating_point}
    for node in program:
        if node.op is get_parameter or not varying.isdisjoint(differentiated_operands(node)):
            varying.update(y for y in node.results if y.dtype.is_floating_point)
    return _with_marks_where(
        program, lambda node: not varying.isdisjoint([*_marked(node), *node.results])
    )


def _with_marks_where(program: Program, matters: Callable[[Node], bool]) -> Program:
    def visit(node: Node, original: Node) -> Sequence[Value] | None:
        if node.op not in (with_gradient, stop_gradient, undifferentiable) or matters(original):
            return None
        is_a_buffer = node.op is stop_gradient and node.operands[0].made_by(get_parameter)
        return None if is_a_buffer else _marked(node)

    return dce(program.rebuild_with_originals(visit))


def _marked(node: Node) -> Sequence[Value]:
    return node.operands[: len(node.results)]
