"""Rewrites for attention with a backward, so that its kernels do less, store less and agree."""

from __future__ import annotations

import contextlib

import torch

from triweld.fusion.attention.analysis import Analysis
from triweld.fusion.attention.factors import Factor, are_equal, factors_of
from triweld.fusion.attention.nest import HEAD_LOOPS, ScoreNest
from triweld.fusion.attention.regions import Region
from triweld.fusion.attention.rules import UNROUNDED, before_widening, is_widening
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import Work
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.matmul import last_two_swapped, matmul, swapped
from triweld.graph.ops.pointwise import converted, multiply, widen
from triweld.graph.ops.reductions import reduce_sum, reduced_shape
from triweld.graph.ops.views import expanded, is_plain_view, reshape, reshaped, transpose
from triweld.graph.program import producers
from triweld.graph.symbolic.expressions import (
    Size,
    ceil_divide,
    exact_quotient,
    product,
    variables_of,
)
from triweld.graph.symbolic.indexing import Index, Shape, flatten
from triweld.graph.types import HALF_FLOATS, widened


def unrounded_scores(region: Region) -> dict[Node, Value]:
    """New values for the 16-bit ops before the softmax, with the fp32 that a kernel keeps.

    A backward subtracts the forward's maximum from scores of its own. If a call unfuses just one of
    the two, their scores would otherwise differ by a rounding.
    """
    tiles, position = region.nests[0].index_maps, region.analysis.position
    wide: dict[Value, Value] = {}
    changes: dict[Node, Value] = {}
    for node in producers(tiles):
        if position[node] >= position[region.weights]:
            break
        x, is_narrow = node.result, node.result.dtype in HALF_FLOATS
        if node.op is matmul and is_narrow:
            wide[x] = matmul(*node.operands, **node.attrs | {"dtype": torch.float32})
        elif node.op in UNROUNDED and is_narrow:
            operands = (widen(wide.get(y, y)) if y in tiles else y for y in node.operands)
            wide[x] = widen(node.op(*operands, **node.attrs))
        elif is_plain_view(x) and node.operands[0] in wide:
            wide[x] = node.op(wide[node.operands[0]], **node.attrs)
        elif is_widening(node) and node.operands[0] in wide:
            wide[x] = wide[node.operands[0]]
        if x in wide:
            changes[node] = converted(wide[x], x.dtype)
    return changes


def rewritten_sums(region: Region) -> dict[Node, Value]:
    """New values for some of the region's sums."""
    found = {}
    for total in (x for x in region.consumers if x.op is reduce_sum):
        deltas = (_delta(total, region, nest.copy()) for nest in region.nests)
        delta = next((value for value in deltas if value is not None), None)
        if (new := _rows_first(total, region.nests[0]) if delta is None else delta) is not None:
            found[total] = converted(new, total.result.dtype)
        else:
            found |= _keys_before_the_batch(total, region) or _batch_in_parts(total, region)
    return found


def _delta(total: Node, region: Region, nest: ScoreNest) -> Value | None:
    """FlashAttention's delta: `rowsum(P * (dO @ V.T))` is `rowsum(dO * O)`, where `O = P @ V`.

    The sum's factors have to be `dO @ V.T` and exactly those of the `P` that some GEMM takes.
    """
    if not nest.admit(total) or nest.stores_tiles:
        return None
    factors = factors_of(*nest.accumulators[total][:2])
    outputs = [node for node in region.consumers if node.op is matmul and not node.operands[2:]]
    for factor in factors:
        gemm = factor.value.made_by(matmul) if factor.role == "times" else None
        rest = [other for other in factors if other is not factor]
        for output in outputs if gemm and not gemm.operands[2:] else ():
            with contextlib.suppress(NotOneKernel):
                is_of_p = nest.admit(output) and are_equal(
                    factors_of(*nest.accumulators[output][:2]), rest
                )
                value = _as_it_is_stored(output.result, region.analysis)
                if is_of_p and (delta := _row_dots(total, factor, output, value, nest)) is not None:
                    return delta
    return None


def _as_it_is_stored(x: Value, analysis: Analysis) -> Value:
    """`x` as a view of what its reshapes and transposes make of it, so that only that is stored."""
    views: list[Node] = []
    while len(users := analysis.users[x]) == 1 and users[0].op in (reshape, transpose):
        views += users
        x = users[0].result
    for view in reversed(views):
        assert view.op.gradient is not None  # which is its inverse
        x = view.op.gradient(x, view.result, *view.operands, **view.attrs)
    return x


def _row_dots(total: Node, dp: Factor, output: Node, value: Value, nest: ScoreNest) -> Value | None:
    """`rowsum(dO * value)`, if `dp` is `dO @ V.T` with the very V of the GEMM `output`."""
    gemm, at = dp.value.node, nest.index_map_of(output).at
    assert gemm is not None
    (gradient, gradient_at, _), v = nest.operands(gemm, dp.at)
    if _element(v) != _element(nest.operands(output, at)[1]):
        return None
    row = flatten(nest.index_map_of(total).at, total.result.shape)
    left, right = _by_rows(gradient, gradient_at, row), _by_rows(value, at, row)
    if left is None or right is None or left.type.numel != right.type.numel:
        return None
    if output.attrs["alpha"] == 0:
        return None
    dots = reduce_sum(widen(left) * widen(reshaped(right, left.shape)), axes=-1)
    scale = gemm.attrs["alpha"] / output.attrs["alpha"]
    return reshaped(dots if scale == 1 else dots * scale, total.result.shape)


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


def _rows_first(total: Node, nest: ScoreNest) -> Value | None:
    """Split a sum over several axes, as for an ALiBi slope's gradient: `j` or `m`, then all."""
    (x,), axes = total.operands, total.attrs["axes"]
    along = [axis for axis in axes if nest.index_maps[x].at[axis] in map(nest.loop, "jm")]
    if not along or all(x.shape[axis] == 1 for axis in axes if axis != along[-1]):
        return None
    return reduce_sum(reduce_sum(widen(x), axes=along[-1], keepdim=True), **total.attrs)


def _keys_before_the_batch(total: Node, region: Region) -> dict[Node, Value]:
    """For `(tile.sum(batch) * bias).sum(keys)`, the gradient of a factor of a shared bias.

    With the keys summed first, nothing as large as the bias is stored.
    """
    (tile,), analysis, value = total.operands, region.analysis, total.result
    kept, terms = reduced_shape(tile.shape, total.attrs["axes"], True), widen(tile)
    while len(users := analysis.users[value]) == 1 and value not in analysis.returned:
        (user,) = users
        if user.op is reduce_sum and _ends_in_keys(value, kept, user, region):
            rows = reduce_sum(reduce_sum(terms, axes=-1, keepdim=True), **total.attrs)
            new = reduce_sum(reshaped(rows, (*value.shape[:-1], 1)), **user.attrs)
            return {user: converted(new, user.result.dtype)}
        if user.op not in (multiply, reshape) or _long_axes(user.result.shape) != _long_axes(kept):
            break
        factors = [x for x in user.operands if x is not value]
        if len(factors) != len(user.operands) - 1:
            break
        for x in factors:
            terms = terms * (x if x.weak else reshaped(expanded(x, user.result.shape), kept))
        value = user.result
    return {}


def _batch_in_parts(total: Node, region: Region) -> dict[Node, Value]:
    """Split the sum for a shared bias's gradient, if its few tiles would leave a GPU idle.

    A window's bias is one tile for each head, and is summed over thousands of windows.
    """
    nest, model = region.nests[0].copy(), region.analysis.model
    if not (isinstance(gpu := model.target, GpuTarget) and nest.admit(total) and nest.stores_tiles):
        return {}
    (x,), axes, extents = total.operands, total.attrs["axes"], nest.extents
    blocks = product(ceil_divide(extents[loop], gpu.wgmma_rows) for loop in "mj")
    tiles = model.guess(extents["b"] * blocks)
    if not 0 < tiles < gpu.multiprocessors:
        return {}
    ops = filter(None, (value.node for value in region.nests[0].index_maps))
    instructions = model.guess(x.type.numel) * sum(map(model.instructions, ops))

    def in_parts(count: Size) -> list[Work]:
        partial_sums = model.guess(total.result.type.numel * count) * widened(x.dtype).itemsize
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
    new = reshaped(reduce_sum(partial, axes=axis), total.result.shape)
    return {total: converted(new, total.result.dtype)}


def _ends_in_keys(value: Value, kept: Shape, total: Node, region: Region) -> bool:
    keys = region.nests[0].extents["j"]
    return value.rank - 1 in total.attrs["axes"] and value.shape[-1] == kept[-1] == keys != 1


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
