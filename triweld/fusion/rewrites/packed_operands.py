"""A GEMM whose fused operand has several elements in each byte or word that it loads.

Its loop then runs over the packed words, with one `tl.dot` for each field of them. That only
reorders the sum over `k`, and each word is loaded once.
"""

from __future__ import annotations

import functools

from triweld.fusion.loops.operands import Prologue, fused_operands, leaves_of
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import (
    Packing,
    contracted_size,
    has_grouped_depth,
    is_gemm,
    matmul_steps,
)
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.parts import loaded_base
from triweld.graph.ops.views import reshaped
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, divisors_of, exact_quotient, variables_of
from triweld.graph.symbolic.indexing import counters, dense_strides, flatten

FIELDS = (8, 4, 2)


@graph_pass(level=2, built_in=True)
def unpack_operands(program: Program, context: PassContext) -> Program:
    """Loop over a packed operand's words, and store the other operand in that order."""
    settings = FusionSettings.of(context)
    fused, wanted = fused_operands(program, settings), dict[Node, tuple[int, Packing]]()
    for node in (x for x in program if fused and is_gemm(x) and not has_grouped_depth(x)):
        for side, prologue in enumerate(fused.get(loaded_base(x)) for x in node.operands[:2]):
            if prologue and (packing := _packing(node, side, prologue, settings.model)):
                wanted[node] = side, packing
    by_fields = functools.cache(_stored_by_fields)

    def visit(node: Node, original: Node) -> Value | None:
        if original not in wanted:
            return None
        (side, packing), operands = wanted[original], list(node.operands)
        other = operands[1 - side]
        if packing.run * other.dtype.itemsize < settings.model.target.sector_bytes:
            is_depth_last = node.attrs["transpose_x" if side else "transpose_y"] != bool(side)
            operands[1 - side] = by_fields(other, packing) if is_depth_last else other
        return node.op(*operands, **node.attrs | {"packing": packing})

    return program.rebuild_with_originals(visit) if wanted else program


def _packing(gemm: Node, side: int, prologue: Prologue, model: TimeModel) -> Packing | None:
    """A packing under which all fields come from the same element of the largest tensor."""
    at = counters(gemm.result.shape)
    largest, depth = max(prologue.sources, key=model.bytes, default=None), contracted_size(gemm)

    def elements(packing: Packing) -> set[Size]:
        reads = (pair[side] for pair in matmul_steps(gemm, at, "k", packing))
        leaves = leaves_of(reads, prologue.sources.__contains__)
        return {flatten(index, x.shape) for x, index in leaves if x is largest}

    plain = elements(Packing())
    if "k" not in variables_of(plain):
        return None
    periods = {n for n in (depth, *divisors_of(plain, "k")) if isinstance(n, int)}
    for fields in FIELDS:
        for run in sorted({1, *periods, *(n // fields for n in periods)} - {0}):
            if exact_quotient(depth, fields * run) and len(elements(Packing(fields, run))) == 1:
                return Packing(fields, run)
    return None


def _stored_by_fields(x: Value, packing: Packing) -> Value:
    """A copy of `x` with the elements for the first field first, along its last axis."""
    *rows, depth = x.shape
    split = reshaped(x, (*rows, depth // (packing.fields * packing.run), *packing))
    *outer, group, field, lane = range(split.rank)
    strides = dense_strides(split.shape, (*outer, field, group, lane))
    return reshaped(materialize(split, strides=strides), x.shape)
