"""Rewrites of attention's backward that let its kernels do less, or store less."""

from __future__ import annotations

from collections.abc import Mapping

from triweld.fusion.attention.factors import are_equal, factors_of
from triweld.fusion.attention.nest import Mismatch, ScoreNest
from triweld.fusion.attention.regions import Region
from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops.matmul import last_two_swapped, matmul, swapped
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import look_through_views, reshaped, transpose
from triweld.graph.symbolic.expressions import Size, variables_of
from triweld.graph.symbolic.indexing import Index, flatten

# Tells a backward that a product it never runs has the value that the forward saved.
same_as = Op(
    "same_as",
    infer=lambda product, saved: [],
    reference=lambda product, saved: [],
    effect=True,
    library=True,
)


def rewritten(region: Region, saved: Mapping[Node, Value]) -> dict[Node, Value]:
    """New values for some of the region's sums, in terms of the program's own values."""
    found = {}
    for sink in region.sinks:
        if sink.op is reduce_sum:
            outputs = (_from_the_output(sink, region, nest.copy(), saved) for nest in region.nests)
            new = next((value for value in outputs if value is not None), None)
            new = _rows_first(sink, region.nests[0]) if new is None else new
            found.update({} if new is None else {sink: converted(new, sink.result.dtype)})
    return found


def _from_the_output(
    total: Node, region: Region, nest: ScoreNest, saved: Mapping[Node, Value]
) -> Value | None:
    """A softmax's gradient sums `w * (a @ v.T)` over the keys. That is `a` dotted with `w @ v`."""
    if not nest.admit(total) or nest.has_one_tile:
        return None
    factors = factors_of(*nest.totals[total][:2])
    products = [sink for sink in region.sinks if sink.op is matmul and not sink.operands[2:]]
    for factor in factors:
        inner = factor.value.made_by(matmul) if factor.kind == "times" else None
        if inner is None or inner.operands[2:]:
            continue
        rest = [other for other in factors if other is not factor]
        for product in products:
            try:
                if not (
                    nest.admit(product) and are_equal(factors_of(*nest.totals[product][:2]), rest)
                ):
                    continue
                at = nest.places[product.result].at
                (a, a_at, _), ours = nest.factors(inner, factor.at)
                theirs = nest.factors(product, at)[1]
            except Mismatch:
                continue
            row = flatten(nest.places[total.result].at, total.result.shape)
            output = saved.get(product, product.result)
            pair = [_by_rows(a, a_at, row), _by_rows(output, at, row)]
            is_shared = _element(*ours[:2]) == _element(*theirs[:2])
            if is_shared and pair[0] is not None and pair[1] is not None:
                if a.type.numel != output.type.numel or product.attrs["alpha"] == 0:
                    continue
                dots = reduce_sum(widen(pair[0]) * widen(reshaped(pair[1], pair[0].shape)), axes=-1)
                scale = inner.attrs["alpha"] / product.attrs["alpha"]
                return reshaped(dots if scale == 1 else dots * scale, total.result.shape)
    return None


def _element(value: Value, at: Index) -> tuple[Value, Size]:
    base, index = look_through_views(value, at)
    return base, flatten(index, base.shape)


def _by_rows(matrix: Value, at: Index, row: Size) -> Value | None:
    """`matrix` with its head as the last axis, if its other axes count the rows as `row` does."""
    is_turned = bool(variables_of(at[-2:-1]) & {"d", "e"})
    shape, at = swapped(matrix.shape, is_turned), swapped(at, is_turned)
    if flatten(at[:-1], shape[:-1]) != row or not variables_of(at[-1:]) <= {"d", "e"}:
        return None
    return transpose(matrix, order=last_two_swapped(matrix.rank)) if is_turned else matrix


def _rows_first(total: Node, nest: ScoreNest) -> Value | None:
    """A sum over keys or queries and more, as for a slope's gradient, starts with one of those."""
    (x,), axes = total.operands, total.attrs["axes"]
    along = [axis for axis in axes if nest.places[x].at[axis] in map(nest.loop, "jm")]
    if not along or all(x.shape[axis] == 1 for axis in axes if axis != along[-1]):
        return None
    return reduce_sum(reduce_sum(widen(x), axes=along[-1], keepdim=True), **total.attrs)
