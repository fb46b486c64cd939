"""Rewrites of the sums in attention's backward, so that its kernels do less or store less."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from triweld.fusion.attention.factors import Factor, are_equal, factors_of
from triweld.fusion.attention.nest import HEAD_LOOPS, ScoreNest
from triweld.fusion.attention.regions import Region
from triweld.fusion.attention.rules import before_widening
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import Work
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.matmul import last_two_swapped, matmul, swapped
from triweld.graph.ops.pointwise import converted, multiply, widen
from triweld.graph.ops.reductions import reduce_sum, reduced_shape
from triweld.graph.ops.views import expanded, reshape, reshaped, transpose
from triweld.graph.symbolic.expressions import (
    Size,
    ceil_divide,
    exact_quotient,
    product,
    variables_of,
)
from triweld.graph.symbolic.indexing import Index, Shape, flatten
from triweld.graph.types import widened


def rewritten_sums(region: Region, saved: Mapping[Node, Value]) -> dict[Node, Value]:
    """New values for some of the region's sums. `saved` has the results of the forward's GEMMs."""
    found = {}
    for sink in (sink for sink in region.sinks if sink.op is reduce_sum):
        deltas = (_delta(sink, region, nest.copy(), saved) for nest in region.nests)
        delta = next((value for value in deltas if value is not None), None)
        if (new := _rows_first(sink, region.nests[0]) if delta is None else delta) is not None:
            found[sink] = converted(new, sink.result.dtype)
        else:
            found |= _keys_before_the_batch(sink, region) or _batch_in_parts(sink, region)
    return found


def _delta(
    sink: Node, region: Region, nest: ScoreNest, saved: Mapping[Node, Value]
) -> Value | None:
    """FlashAttention's delta: `rowsum(P * (dO @ V.T))` is `rowsum(dO * O)`, where `O = P @ V`.

    The sum's factors have to be `dO @ V.T` and exactly those of the `P` that some GEMM takes.
    """
    if not nest.admit(sink) or nest.stores_tiles:
        return None
    factors = factors_of(*nest.accumulators[sink][:2])
    outputs = [node for node in region.sinks if node.op is matmul and not node.operands[2:]]
    for factor in factors:
        gemm = factor.value.made_by(matmul) if factor.role == "times" else None
        rest = [other for other in factors if other is not factor]
        for output in outputs if gemm and not gemm.operands[2:] else ():
            with contextlib.suppress(NotOneKernel):
                is_of_p = nest.admit(output) and are_equal(
                    factors_of(*nest.accumulators[output][:2]), rest
                )
                value = saved.get(output, output.result)
                if is_of_p and (delta := _row_dots(sink, factor, output, value, nest)) is not None:
                    return delta
    return None


def _row_dots(sink: Node, dp: Factor, output: Node, value: Value, nest: ScoreNest) -> Value | None:
    """`rowsum(dO * value)`, if `dp` is `dO @ V.T` with the very V of the GEMM `output`."""
    gemm, at = dp.value.node, nest.index_map_of(output).at
    assert gemm is not None
    (gradient, gradient_at, _), v = nest.operands(gemm, dp.at)
    if _element(v) != _element(nest.operands(output, at)[1]):
        return None
    row = flatten(nest.index_map_of(sink).at, sink.result.shape)
    left, right = _by_rows(gradient, gradient_at, row), _by_rows(value, at, row)
    if left is None or right is None or left.type.numel != right.type.numel:
        return None
    if output.attrs["alpha"] == 0:
        return None
    dots = reduce_sum(widen(left) * widen(reshaped(right, left.shape)), axes=-1)
    scale = gemm.attrs["alpha"] / output.attrs["alpha"]
    return reshaped(dots if scale == 1 else dots * scale, sink.result.shape)


def _element(read: Read) -> tuple[Value, Size]:
    base, index, _ = before_widening(read)  # of two GEMMs that read V, one may have been narrowed
    return base, flatten(index, base.shape)


def _by_rows(matrix: Value, at: Index, row: Size) -> Value | None:
    """`matrix` with its head dimension last, if its other axes count the rows as `row` does."""
    is_transposed = not variables_of(at[-2:-1]).isdisjoint(HEAD_LOOPS)
    shape, at = swapped(matrix.shape, is_transposed), swapped(at, is_transposed)
    if flatten(at[:-1], shape[:-1]) != row or not variables_of(at[-1:]) <= set(HEAD_LOOPS):
        return None
    return transpose(matrix, order=last_two_swapped(matrix.rank)) if is_transposed else matrix


def _rows_first(sink: Node, nest: ScoreNest) -> Value | None:
    """Split a sum over several axes, as for an ALiBi slope's gradient: `j` or `m`, then all."""
    (x,), axes = sink.operands, sink.attrs["axes"]
    along = [axis for axis in axes if nest.index_maps[x].at[axis] in map(nest.loop, "jm")]
    if not along or all(x.shape[axis] == 1 for axis in axes if axis != along[-1]):
        return None
    return reduce_sum(reduce_sum(widen(x), axes=along[-1], keepdim=True), **sink.attrs)


def _keys_before_the_batch(sink: Node, region: Region) -> dict[Node, Value]:
    """For `(tile.sum(batch) * bias).sum(keys)`, the gradient of a factor of a shared bias.

    With the keys summed first, nothing as large as the bias is stored.
    """
    (tile,), survey, value = sink.operands, region.survey, sink.result
    kept, terms = reduced_shape(tile.shape, sink.attrs["axes"], True), widen(tile)
    while len(users := survey.users[value]) == 1 and value not in survey.returned:
        (user,) = users
        if user.op is reduce_sum and _ends_in_keys(value, kept, user, region):
            rows = reduce_sum(reduce_sum(terms, axes=-1, keepdim=True), **sink.attrs)
            total = reduce_sum(reshaped(rows, (*value.shape[:-1], 1)), **user.attrs)
            return {user: converted(total, user.result.dtype)}
        if user.op not in (multiply, reshape) or _long_axes(user.result.shape) != _long_axes(kept):
            break
        factors = [x for x in user.operands if x is not value]
        if len(factors) != len(user.operands) - 1:
            break
        for x in factors:
            terms = terms * (x if x.weak else reshaped(expanded(x, user.result.shape), kept))
        value = user.result
    return {}


def _batch_in_parts(sink: Node, region: Region) -> dict[Node, Value]:
    """Split the sum for a shared bias's gradient, if its few tiles would leave a GPU idle.

    A window's bias is one tile for each head, and is summed over thousands of windows.
    """
    nest, model = region.nests[0].copy(), region.survey.model
    if not (isinstance(gpu := model.target, GpuTarget) and nest.admit(sink) and nest.stores_tiles):
        return {}
    (x,), axes, extents = sink.operands, sink.attrs["axes"], nest.extents
    blocks = product(ceil_divide(extents[loop], gpu.wgmma_rows) for loop in "mj")
    tiles = model.guess(extents["b"] * blocks)
    if not 0 < tiles < gpu.multiprocessors:
        return {}
    ops = filter(None, (value.node for value in region.nests[0].index_maps))
    instructions = model.guess(x.type.numel) * sum(map(model.instructions, ops))

    def in_parts(count: Size) -> list[Work]:
        partial_sums = model.guess(sink.result.type.numel * count) * widened(x.dtype).itemsize
        kernel = Work(partial_sums, instructions=instructions, programs=tiles * model.guess(count))
        return [kernel, Work(partial_sums)]

    axis = max(axes, key=lambda k: model.guess(x.shape[k]))
    size, most = x.shape[axis], gpu.balancing_programs * gpu.multiprocessors // tiles
    counts = [n for n in range(2, most + 1) if exact_quotient(size, n) is not None]
    parts = min([*counts, size], key=lambda count: sum(map(model.seconds, in_parts(count))))
    if not model.prefers_split(in_parts(1)[0], in_parts(parts)):
        return {}
    each = exact_quotient(size, parts)
    assert each is not None
    split = reshaped(widen(x), (*x.shape[:axis], parts, each, *x.shape[axis + 1 :]))
    partial = reduce_sum(split, axes=[k + (k >= axis) for k in axes], keepdim=True)
    total = reshaped(reduce_sum(partial, axes=axis), sink.result.shape)
    return {sink: converted(total, sink.result.dtype)}


def _ends_in_keys(value: Value, kept: Shape, total: Node, region: Region) -> bool:
    keys = region.nests[0].extents["j"]
    return value.rank - 1 in total.attrs["axes"] and value.shape[-1] == kept[-1] == keys != 1


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
