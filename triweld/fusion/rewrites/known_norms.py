"""A batch norm with known statistics as one multiply-add.

The scale does not go on into the weights of a convolution or a GEMM before it. That one's result is
a value that the program names, and so has to be computed and rounded. It would save nothing either:
an epilogue multiplies as it adds.
"""

from __future__ import annotations

from typing import NamedTuple

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.pointwise import add, converted, multiply, multiply_add, subtract
from triweld.graph.passes.base import graph_pass
from triweld.graph.passes.folding import known_values
from triweld.graph.program import Program


class _Norm(NamedTuple):
    """`(x - mean) * scale`. A scale of None is 1."""

    x: Value
    mean: Value
    scale: Value | None = None


def _is_of_a_batch_norm(node: Node) -> bool:
    """Only inside one op may roundings move. The same arithmetic in a user's own ops stays."""
    return node.origin is not None and "batchnorm" in node.origin.op.replace("_", "")


@graph_pass(level=2, built_in=True, applies=lambda program: any(map(_is_of_a_batch_norm, program)))
def fold_batch_norms(program: Program) -> Program:
    """Turn `(x - mean) * a * b + bias`, where only `x` varies, into `x * scale + shift`."""
    known = known_values(program)
    norms: dict[Value, _Norm] = {}

    def visit(node: Node, original: Node) -> Value | None:
        is_a_step = node.op in (subtract, multiply, add) and _is_of_a_batch_norm(original)
        if not is_a_step or [x in known for x in original.operands] != [False, True]:
            return None
        dtype = node.result.dtype
        x, factor = (converted(each, dtype) for each in node.operands)
        if node.op is subtract:
            norms[original.result] = _Norm(x, factor)
            return None
        if (norm := norms.get(original.operands[0])) is None or norm.x.dtype != dtype:
            return None
        x, mean, scale = norm
        if node.op is add:
            return None if scale is None else multiply_add(x, scale, factor - mean * scale)
        scale = factor if scale is None else scale * factor
        norms[original.result] = _Norm(x, mean, scale)
        return multiply_add(x, scale, -mean * scale)

    return program.rebuild_with_originals(visit)
