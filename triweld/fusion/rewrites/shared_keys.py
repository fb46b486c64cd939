"""Query heads that share their keys and values become the rows of one head, and so read them once.

This holds however the model says so: by a broadcast, `expand`, `repeat_interleave` or an index.
"""

from __future__ import annotations

import contextlib

from triweld.fusion.attention.legality import AttentionNest, match_attention
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.loops.operands import leaves_of
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.matmul import last_two_swapped, matmul
from triweld.graph.ops.views import expanded, narrow, reshaped, transpose
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import (
    exact_quotient,
    product,
    substitute,
    variable,
    variables_of,
)


def with_shared_keys(body: Program, nest: AttentionNest, model: TimeModel) -> Program:
    """The body with such heads merged. Its GEMMs have to have the queries on the left."""
    most = model.target.most_decoding_rows // max(model.guess(nest.extents["m"]), 1)
    group = next((n for n in range(most, 1, -1) if _share_their_keys(nest, n)), None)
    if group is not None:
        changed = body.rebuild(lambda x: _by_groups(x, group) if x.op is matmul else None)
        with contextlib.suppress(NotOneKernel):
            match_attention(changed)
            return changed
    return body


def batched_operand(gemm: Node, side: int) -> Value:
    """An operand as it is multiplied, with the result's batch as one axis."""
    x, batch = gemm.operands[side], gemm.result.shape[:-2]
    if gemm.attrs["transpose_y" if side else "transpose_x"]:
        x = transpose(x, order=last_two_swapped(x.rank))
    return reshaped(expanded(x, (*batch, *x.shape[-2:])), (product(batch), *x.shape[-2:]))


def _share_their_keys(nest: AttentionNest, group: int) -> bool:
    if (groups := exact_quotient(nest.extents["b"], group)) is None:
        return False
    batch = {"b": variable("group", groups) * group + variable("member", group)}
    streamed = (nest.operands(x, nest.index_map_of(x).at)[1] for x in nest.gemms)
    reads = (Read(value, tuple(substitute(i, batch) for i in at)) for value, at, _ in streamed)
    return not any("member" in variables_of(at) for _, at in leaves_of(reads, lambda _: False))


def _by_groups(gemm: Node, group: int) -> Value:
    left, right = batched_operand(gemm, 0), batched_operand(gemm, 1)
    groups, (rows, depth), matrix = left.shape[0] // group, left.shape[1:], right.shape[1:]
    first = narrow(reshaped(right, (groups, group, *matrix)), axis=1, start=0, length=1)
    left, right = reshaped(left, (groups, group * rows, depth)), reshaped(first, (groups, *matrix))
    result = matmul(left, right, alpha=gemm.attrs["alpha"], dtype=gemm.result.dtype)
    return reshaped(result, gemm.result.shape)
