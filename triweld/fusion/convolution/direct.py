"""Direct convolution, for groups too narrow to fill a GEMM's tile, as in a depthwise one.

The sum over a window is written out, in the kernel that `by_pixels` opens. The weight's
gradient is a plain reduction over the pixels.
"""

from __future__ import annotations

import math

from triweld.fusion.convolution.implicit_gemm import ImplicitGemm
from triweld.fusion.limits import MOST_DIRECT_TERMS
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.graph.nodes import Value, as_value
from triweld.graph.ops.convolution import Geometry
from triweld.graph.ops.patches import by_pixels
from triweld.graph.ops.pointwise import multiply_add, widen
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import narrow, reshaped, transpose
from triweld.graph.symbolic.expressions import product

TERMS_IN_A_ROW, MOST_SUMS = 9, 4


def is_direct(geometry: Geometry) -> bool:
    filters, channels = geometry.weight[0] // geometry.groups, geometry.weight[1]
    terms = [n * product(geometry.window) for n in (filters, channels)]
    is_narrow = all(n in range(SMALLEST_DOT_AXIS // 2) for n in (filters, channels))
    return (
        geometry.groups > 1 and is_narrow and all(n in range(MOST_DIRECT_TERMS + 1) for n in terms)
    )


def summed_over_the_window(gemm: ImplicitGemm) -> Value:
    """A long sum is several, so that each addition need not wait for the one before."""
    depth = gemm.left.shape[3]
    assert isinstance(depth, int)
    sums = [as_value(0.0)] * min(math.ceil(depth / TERMS_IN_A_ROW), MOST_SUMS)
    for k in range(depth):
        left, right = (narrow(x, axis=axis, start=k, length=1) for x, axis in zip(gemm[:2], (3, 2)))
        sums[k % len(sums)] = multiply_add(widen(left), widen(right), sums[k % len(sums)])
    return by_pixels(gemm.arranged(sum(sums[1:], sums[0])))


def summed_over_the_pixels(gemm: ImplicitGemm) -> Value:
    _, groups, filters, pixels = gemm.left.shape
    left = reshaped(gemm.left, (groups, filters, pixels, 1))
    right = reshaped(gemm.right, (groups, 1, *gemm.right.shape[2:]))
    left, right = (widen(transpose(x, order=(2, 3, 0, 1))) for x in (left, right))
    return gemm.arranged(transpose(reduce_sum(left * right, axes=0), order=(1, 2, 0)))
