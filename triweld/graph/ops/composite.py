"""Composites: ops defined once, as a function of other ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triweld.graph.nodes import Node, Op, Value, promoted_dtype
from triweld.graph.ops.group import body_of, with_body
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.program import Program
from triweld.graph.types import HALF_FLOATS
from triweld.support.errors import DTypeError


class Composite(Op):
    """An op that `define` makes of other ops. By default that gives its gradient and reference.

    If `promote`, float operands get their common dtype, 16-bit ones compute in fp32, and float
    results are rounded once. Otherwise the definition sees to dtypes itself. `in_16_bits` is a
    cheaper definition, which is accurate enough only for results that are so rounded.
    """

    def __init__(
        self,
        name: str,
        define: Callable[..., Any],
        promote: bool,
        in_16_bits: Callable[..., Any] | None = None,
        **rules: Any,
    ) -> None:
        @functools.wraps(define)
        def infer(*operands: Value, **attrs: Any) -> Any:
            return [value.type for value in self.expand(operands, attrs)]

        self.define, self.promote, self.in_16_bits = define, promote, in_16_bits or define
        self.has_reference = rules.setdefault("reference", None) is not None
        super().__init__(name, infer=infer, **rules)
        self.__doc__ = define.__doc__

    def expand(self, operands: Sequence[Value], attrs: dict[str, Any]) -> list[Value]:
        dtype = promoted_dtype(operands) if self.promote and operands else None
        if dtype in HALF_FLOATS:
            operands = [_widened_operand(value, dtype) for value in operands]
        results = (self.in_16_bits if dtype in HALF_FLOATS else self.define)(*operands, **attrs)
        results = [results] if isinstance(results, Value) else list(results)
        if dtype in HALF_FLOATS:
            return [converted(v, dtype) if v.dtype.is_floating_point else v for v in results]
        return results


def _widened_operand(value: Value, dtype: torch.dtype) -> Value:
    is_float_tensor = value.dtype.is_floating_point and not value.weak
    return widen(converted(value, dtype)) if is_float_tensor else value


def composite(
    name: str | None = None, *, promote: bool = True, **rules: Any
) -> Callable[[Callable[..., Any]], Composite]:
    """Make a function of values an op. Its keyword-only parameters are the op's attributes."""
    return lambda define: Composite(name or define.__name__, define, promote, **rules)


def require_float(name: str, x: Value) -> None:
    if not x.dtype.is_floating_point:
        raise DTypeError(f"{name} takes floats, not {x.type}", hint="cast it first")


def decomposed(program: Program, keeping: Op | None = None) -> Program:
    """The program with each composite expanded, also in groups. `keeping` stays outside them."""

    def expand(node: Node) -> Sequence[Value] | None:
        if isinstance(node.op, Composite) and node.op is not keeping:
            return node.op.expand(node.operands, node.attrs)
        body = body_of(node)
        if body is None or not _has_composites(body):
            return None
        return with_body(node, decomposed(body)).results

    while _has_composites(program, keeping):
        program = program.rebuild(expand)
    return program


def _has_composites(program: Program, kept: Op | None = None) -> bool:
    bodies = filter(None, map(body_of, program))
    is_here = any(isinstance(node.op, Composite) and node.op is not kept for node in program)
    return is_here or any(map(_has_composites, bodies))
