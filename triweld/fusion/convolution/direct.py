"""Direct convolution, for groups too narrow to fill a GEMM's tile, as in a depthwise one.

A short sum over a window is written out, in the kernel that `by_pixels` opens. A long one is a
`window_sum`, or a CPU's `strip_sum`, which also takes wide groups. The weight's gradient is a
reduction over the pixels.
"""

from __future__ import annotations

import math

from triweld.fusion.convolution.implicit_gemm import ImplicitGemm, moved
from triweld.fusion.limits import MOST_STRIP_PRODUCTS, MOST_WRITTEN_OUT_TAPS
from triweld.fusion.loops.parts import cut, unflattened
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value, as_value
from triweld.graph.ops.convolution import Geometry, convolution, geometry_of
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.patches import Axis, by_pixels, covering_windows, patches, weights_by_phase
from triweld.graph.ops.pointwise import multiply_add, select, widen
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import concat, expanded, narrow, reshaped, transpose
from triweld.graph.ops.window_sum import strip_sum, window_sum
from triweld.graph.symbolic.expressions import Size, at_most, ceil_divide, product
from triweld.graph.symbolic.indexing import Shape, dense_strides

TERMS_IN_A_ROW, MOST_SUMS = 9, 4
FEWEST_TAPS_OF_A_PATCH = 5  # along a row. The weights of fewer leave enough registers.


def is_direct(geometry: Geometry, target: Target) -> bool:
    """Whether its groups are narrow, and its window one that the target's direct kernels take."""
    filters, channels = geometry.weight[0] // geometry.groups, geometry.weight[1]
    terms = [n * product(geometry.window) for n in (filters, channels)]
    is_narrow = all(n in range(SMALLEST_DOT_AXIS // 2) for n in (filters, channels))
    is_short = all(isinstance(n, int) and n <= target.most_direct_terms for n in terms)
    return geometry.groups > 1 and is_narrow and is_short


def summed_over_the_window(gemm: ImplicitGemm, is_inside: Value) -> Value:
    """The sum written out. It skips taps outside the image: infinity times zero would be NaN.

    A long sum is several, so that each addition need not wait for the one before.
    """
    depth = gemm.left.shape[3]
    assert isinstance(depth, int)
    sums = [as_value(0.0)] * min(math.ceil(depth / TERMS_IN_A_ROW), MOST_SUMS)
    for k in range(depth):
        left, right = (narrow(x, axis=axis, start=k, length=1) for x, axis in zip(gemm[:2], (3, 2)))
        right = select(narrow(is_inside, axis=3, start=k, length=1), widen(right), 0.0)
        sums[k % len(sums)] = multiply_add(widen(left), right, sums[k % len(sums)])
    return by_pixels(gemm.arranged(sum(sums[1:], sums[0])))


def looped_over_the_window(node: Node, lanes: int = 0) -> Value:
    """The output or the input's gradient. With `lanes`, it is for a CPU's vectors of so many."""
    geometry, (x, w) = geometry_of(node), node.operands[:2]
    groups, (batch, channels, *plane) = geometry.groups, node.result.shape
    attrs, axes = {"window": geometry.window, **geometry.sliding}, len(plane)
    made, read = channels // groups, x.shape[1] // groups
    phases: Shape
    if node.op is convolution:
        taps, phases = geometry.window, (1,) * axes
        windows = patches(x, shape=(batch, *plane, *taps, x.shape[1]), **attrs)
        windows = transpose(windows, order=(0, 2 * axes + 1, *range(1, 2 * axes + 1)))
        weights = moved(w, (1, groups, made, read, product(taps)), (0, 3, 4, 1, 2))
    else:
        sliding = map(Axis, geometry.window, *geometry.sliding.values())
        taps, phases = tuple(each.taps_in_a_phase for each in sliding), geometry.strides
        windows = covering_windows(x, shape=(batch, x.shape[1], *plane, *taps), **attrs)
        weights = weights_by_phase(w, shape=(*phases, *taps, *w.shape[:2]), **attrs)
        by_groups = product(phases), product(taps), groups, read, made
        weights = moved(weights, by_groups, (0, 3, 1, 2, 4))
    down, across = _written_out(taps[::-1] if lanes else taps, MOST_WRITTEN_OUT_TAPS)
    is_dense = lanes and groups == 1 and node.op is convolution
    if is_dense and at_most(FEWEST_TAPS_OF_A_PATCH, down) and at_most(down, geometry.strides[-1]):
        down = 2 - down % 2  # no pixels share a load, so the registers go to more filters instead
        across = product(taps) // down
    # The order in which a kernel walks the channels that it reads, and those two kinds of taps.
    window, order = ((across, down), (1, 0, 2)) if lanes else ((down, across), (0, 2, 1))
    shape = batch, channels, *plane, read * across, down
    windows = moved(
        windows, (batch, groups, 1, read, product(plane), *window), (0, 1, 2, 4, 3, 5, 6)
    )
    windows = transpose(windows, order=(0, 1, 2, 3, *(4 + k for k in order)))
    windows = reshaped(expanded(windows, (batch, groups, made, *windows.shape[3:])), shape)
    # The weights of one vector, or else of one wide group, lie together.
    block = channels if not lanes or made in range(lanes) else made if made % lanes else lanes
    block = lanes if lanes and groups == 1 else block
    sizes = product(phases), read, *window, channels
    weights = _in_blocks(moved(weights, sizes, (0, *(1 + k for k in order), 4)), block)
    summed = strip_sum if lanes else window_sum
    return summed(windows, expanded(_for_each_pixel(weights, phases, shape), shape))


def _in_blocks(weights: Value, block: Size) -> Value:
    """A copy that is stored one block of the last axis after another. The last block is padded."""
    *others, channels = weights.shape
    blocks = 1 if block == channels else ceil_divide(channels, block)
    stored = unflattened(weights, 4, (blocks, block), 0)
    stored = materialize(stored, strides=dense_strides(stored.shape, (4, 0, 1, 2, 3, 5)))
    whole = reshaped(stored, (*others, blocks * block))
    return (
        whole if whole.shape == weights.shape else narrow(whole, axis=4, start=0, length=channels)
    )


def _written_out(taps: Shape, most: int) -> tuple[Size, Size]:
    """How many taps lie along the image's rows, unless those are too many, and how many across."""
    down = taps[0] if taps[0] in range(most + 1) else 1
    return down, product(taps) // down


def _for_each_pixel(weights: Value, phases: Shape, shape: Shape) -> Value:
    """From `[phases, ..., channels]` to `shape`, in which each pixel has those of its phase."""
    (_, channels, *plane), window = shape[:-2], shape[-2:]
    weights = moved(weights, (product(phases), product(window), channels), (2, 0, 1))
    if product(phases) == 1:
        return reshaped(weights, (1, channels, *phases, *window))
    counts = list(map(ceil_divide, plane, phases))
    once = (size for phase in phases for size in (1, phase))
    repeated = (size for pair in zip(counts, phases) for size in pair)
    weights = expanded(
        reshaped(weights, (channels, *once, *window)), (channels, *repeated, *window)
    )
    weights = reshaped(weights, (1, channels, *(a * b for a, b in zip(counts, phases)), *window))
    for axis, length in enumerate(plane, 2):
        if weights.shape[axis] != length:
            weights = narrow(weights, axis=axis, start=0, length=length)
    return weights


def summed_over_the_pixels(
    gemm: ImplicitGemm, is_inside: Value, geometry: Geometry, model: TimeModel
) -> Value:
    """The weight's gradient. On a CPU, a pixel counts for a tap where that `is_inside` the image.

    On a GPU, the taps along the image's rows are reductions of one kernel. Each first adds its
    products over a strip of rows, and so they share most of their loads.
    """
    (_, groups, filters, pixels), (batch, _, rows, *others) = gemm.left.shape, geometry.output
    in_strips = model.target.convolves_in_strips
    down, across = _written_out(geometry.window, MOST_STRIP_PRODUCTS // 4 if in_strips else 0)
    assert isinstance(down, int)
    tallest = min(max(GpuTarget.tallest_strip, down), MOST_STRIP_PRODUCTS // max(down, 1))
    is_shared = down != 1 and isinstance(rows, int)
    height = max(n for n in range(1, tallest + 1) if rows % n == 0) if is_shared else 1
    strips = batch * (rows // height), height, product(others)
    columns = across * geometry.weight[1]
    left = moved(gemm.left, (groups, filters, *strips, 1, 1), (2, 4, 6, 0, 1, 3, 5))
    right, is_inside = (
        moved(x, (groups, 1, *strips, down, columns), (2, 4, 6, 0, 1, 3, 5))
        for x in (gemm.right, is_inside)
    )

    def piece(x: Value, row: int, tap: int) -> Value:
        x = narrow(narrow(x, axis=5, start=row, length=1), axis=6, start=tap, length=1)
        return widen(reshaped(x, (pixels // height, *x.shape[2:5])))

    gradients, sums = [piece(left, row, 0) for row in range(height)], []
    results = columns * groups * filters
    parts = _parts(pixels // height, results, model) if in_strips else (1, pixels)
    for tap in range(down):
        total = gradients[0] * piece(right, 0, tap)
        total = total if in_strips else select(piece(is_inside, 0, tap), total, 0.0)
        for row in range(1, height):
            total = multiply_add(gradients[row], piece(right, row, tap), total)
        sums.append(reduce_sum(unflattened(total, 0, parts, 0), axes=1))
    partial = concat(*sums, axis=1) if sums[1:] else sums[0]
    whole = reduce_sum(partial, axes=0) if parts[0] > 1 else reshaped(partial, partial.shape[1:])
    return gemm.arranged(transpose(whole, order=(1, 2, 0)))


def _parts(strips: Size, results: Size, model: TimeModel) -> tuple[int, Size]:
    """How many parts the strips are cut into so that their sums fill the chip, and their size."""
    target = model.target
    to_fill = 2 * target.balancing_programs * target.multiprocessors * target.transpose_tile
    most = model.guess(strips) // target.transpose_tile
    return cut(strips, max(min(to_fill // model.guess(results), most), 1), 1)
