"""Identities that say how a value is differentiated. Decomposing removes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.composite import composite
from triweld.graph.ops.group import all_nodes
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.program import Program, inline
from triweld.support.errors import TriweldError

Values = Value | Sequence[Value]


def _follow_the_rule(
    dy: Values, y: Values, *operands: Value, rule: Program, count: int
) -> list[Value | None]:
    upstream, results = ([x] if isinstance(x, Value) else list(x) for x in (dy, y))
    end = count + len(rule.outputs)
    sources, saved = operands[count:end], operands[end:]
    # A second derivative has to reach a saved result through this rule, and not around it.
    through_the_rule = {x: result for x, result in zip(operands, results) if x not in sources}
    found = inline(rule, [*upstream, *(through_the_rule.get(x, x) for x in saved)])
    return [*[None] * count, *found, *[None] * len(saved)]


@composite(promote=False, gradient=_follow_the_rule)
def with_gradient(*operands: Value, rule: Program, count: int = 1) -> list[Value]:
    """The first `count` operands, with `rule` as their backward.

    The next operands are the sources, one for each of the rule's outputs, and the rest are saved.
    The rule takes the gradients of the results and then what is saved, and gives the sources'.
    """
    if not isinstance(rule, Program) or not 0 < count <= len(operands):
        raise TriweldError("with_gradient takes a program as its rule, and at least one value")
    values, end = operands[:count], count + len(rule.outputs)
    given, expected = [*values, *operands[end:], *operands[count:end]], rule.inputs + rule.outputs
    if [(x.type, x.weak) for x in given] != [(x.type, x.weak) for x in expected]:
        raise TriweldError(f"the rule {rule.name!r} does not fit the operands of with_gradient")
    return list(values)


def _refuse(dy: Value, y: Value, x: Value, *, reason: str) -> NoReturn:
    raise TriweldError(f"this cannot be differentiated: {reason}", hint="torch.compile can do it")


@composite(promote=False, gradient=_refuse)
def undifferentiable(x: Value, *, reason: str) -> Value:
    """`x`, through which a gradient is an error."""
    return x


@composite(promote=False, gradient=lambda dy, y, x, *, requires_grad: dy if requires_grad else None)
def weight(x: Value, *, requires_grad: bool) -> Value:
    """A parameter that was an `nn.Parameter`, though it is frozen or the program sets it."""
    return x


def differentiated_operands(node: Node) -> Sequence[Value]:
    """The operands that a gradient of the node's results can go to."""
    if node.op is with_gradient:
        return node.operands[node.attrs["count"] :][: len(node.attrs["rule"].outputs)]
    is_frozen = node.op is weight and not node.attrs["requires_grad"]
    return () if is_frozen or node.op is stop_gradient else node.operands


def rules_of(program: Program) -> list[Program]:
    """The rules that its ops name, once each."""
    marked = (node for node in all_nodes(program) if node.op is with_gradient)
    return list(dict.fromkeys(node.attrs["rule"] for node in marked))
