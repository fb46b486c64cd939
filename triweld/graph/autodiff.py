"""Reverse-mode differentiation. Gradients are ordinary ops, so they differentiate again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.composite import Composite
from triweld.graph.ops.creation import filled_like
from triweld.graph.ops.custom_gradients import differentiated_operands
from triweld.graph.ops.group import body_of
from triweld.graph.ops.pointwise import Pointwise, add, converted, widen
from triweld.graph.ops.reductions import sum_to
from triweld.graph.program import Program, collect, inline, producers
from triweld.support.errors import DTypeError, ShapeError, TriweldError


def gradients(
    outputs: Sequence[Value], wrt: Sequence[Value], upstream: Sequence[Value | None]
) -> list[Value]:
    """The gradient for each of `wrt`. A missing upstream gradient is ones."""
    found = gradients_or_none(outputs, wrt, upstream)
    return [filled_like(x, 0) if dx is None else dx for x, dx in zip(wrt, found, strict=True)]


def gradients_or_none(
    outputs: Sequence[Value], wrt: Sequence[Value], upstream: Sequence[Value | None]
) -> list[Value | None]:
    """As `gradients`, with None for each value that no gradient reaches."""
    for value in (*outputs, *wrt):
        if not value.dtype.is_floating_point:
            raise DTypeError(f"only floats have gradients, not {value.type}")
    seeds = [
        filled_like(y, 1) if dy is None else checked_upstream(y, dy)
        for y, dy in zip(outputs, upstream, strict=True)
    ]
    return _backpropagate(outputs, wrt, seeds)


def checked_upstream(y: Value, dy: Value) -> Value:
    if dy.shape != y.shape:
        raise ShapeError(f"the upstream gradient of {y.type} cannot be {dy.type}")
    return converted(dy, y.dtype)


def operand_gradients(node: Node, upstream: Sequence[Value | None]) -> list[Value | None]:
    """Each operand's gradient in its own type, given those of the node's results."""
    op, rule = node.op, node.op.gradient
    if rule is None:
        return _through_definition(node, upstream)
    dys = [filled_like(y, 0) if dy is None else dy for y, dy in zip(node.results, upstream)]
    dy, y = (dys, node.results) if len(dys) > 1 else (dys[0], node.result)
    operands: Sequence[Value] = node.operands
    if isinstance(op, Pointwise) and not op.exact:
        dy, y = widen(dys[0]), widen(node.result)
        operands = [widen(converted(x, dtype)) for x, dtype in zip(operands, op.input_dtypes(node))]
    found: Any = rule(dy, y, *operands, **node.attrs)
    found = found if isinstance(found, Sequence) else [found]
    if len(found) != len(operands):
        raise TriweldError(
            f"the gradient of {op.name} gave {len(found)} values for {len(operands)} operands"
        )
    return [
        None if dx is None or not _is_differentiable(x) else _fitted(dx, x, dys[0])
        for x, dx in zip(node.operands, found, strict=True)
    ]


def _is_differentiable(value: Value) -> bool:
    return value.dtype.is_floating_point and not value.weak


def _fitted(dx: Value, x: Value, dy: Value) -> Value:
    """`dx` summed over the axes that `x` was broadcast along, then rounded once."""
    # A sum widens by itself. Left unwidened, a bias gradient can join the GEMM that reads dy.
    is_widened_dy = dx.node is not None and dx.node.op.name == "cast" and dx.node.operands[0] is dy
    if is_widened_dy and x.dtype == dy.dtype:
        dx = dy
    return converted(sum_to(dx, x.shape), x.dtype)


def _backpropagate(
    outputs: Sequence[Value], wrt: Sequence[Value], seeds: Sequence[Value | None]
) -> list[Value | None]:
    nodes = collect(producers(outputs), {})
    active = set(wrt)
    for node in nodes:
        if any(value in active for value in differentiated_operands(node)):
            active.update(filter(_is_differentiable, node.results))
    totals: dict[Value, Value] = {}

    def accumulate(values: Sequence[Value], amounts: Sequence[Value | None]) -> None:
        for value, amount in zip(values, amounts, strict=True):
            if amount is not None and value in active:
                totals[value] = add(totals[value], amount) if value in totals else amount

    accumulate(outputs, seeds)
    for node in reversed(nodes):
        upstream = [totals.get(value) for value in node.results]
        is_reached = any(dy is not None for dy in upstream)
        if is_reached and not active.isdisjoint(differentiated_operands(node)):
            accumulate(node.operands, operand_gradients(node, upstream))
    return [totals.get(value) for value in wrt]


def _through_definition(node: Node, upstream: Sequence[Value | None]) -> list[Value | None]:
    """Differentiate a composite or a group on fresh inputs, so that equal operands stay apart."""
    operands = [x if x.weak else Input("x", x.type) for x in node.operands]
    seeds = [None if dy is None else Input("dy", dy.type) for dy in upstream]
    if isinstance(node.op, Composite):
        results = node.op.expand(operands, node.attrs)
    elif (body := body_of(node)) is not None:
        results = inline(body, operands)
    else:
        where = f" at {node.line}" if node.line else ""
        raise TriweldError(f"{display_name(node)}{where} has no gradient rule")
    found = _backpropagate(results, list(filter(_is_differentiable, operands)), seeds)
    pairs = [
        (stand_in, real)
        for stand_in, real in zip([*operands, *seeds], [*node.operands, *upstream], strict=True)
        if isinstance(stand_in, Input) and real is not None
    ]
    rule = Program("gradient", [a for a, _ in pairs], [dx for dx in found if dx is not None])
    real, given = iter(inline(rule, [b for _, b in pairs])), iter(found)
    return [
        next(real) if _is_differentiable(x) and next(given) is not None else None
        for x in node.operands
    ]
