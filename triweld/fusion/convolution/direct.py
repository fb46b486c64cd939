"""Direct convolution, for groups too narrow to fill a GEMM's tile, as in a depthwise one.

The sum over a window is written out, so it fits into any kernel. The weight's gradient is a plain
reduction over the pixels.
"""

from __future__ import annotations

from triweld.fusion.convolution.implicit_gemm import ImplicitGemm
from triweld.fusion.limits import MOST_DIRECT_TERMS
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.graph.nodes import Value
from triweld.graph.ops.convolution import Geometry
from triweld.graph.ops.pointwise import multiply_add, widen
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import narrow, reshaped, transpose
from triweld.graph.symbolic.expressions import product


def is_direct(geometry: Geometry) -> bool:
    filters, channels = geometry.weight[0] // geometry.groups, geometry.weight[1]
    terms = [n * product(geometry.window) for n in (filters, channels)]
    is_narrow = all(n in range(SMALLEST_DOT_AXIS // 2) for n in (filters, channels))
    return (
        geometry.groups > 1 and is_narrow and all(n in range(MOST_DIRECT_TERMS + 1) for n in terms)
    )


def summed_over_the_window(gemm: ImplicitGemm) -> Value:
    depth = gemm.left.shape[3]
    assert isinstance(depth, int)
    pairs = (
        [widen(narrow(x, axis=axis, start=k, length=1)) for x, axis in zip(gemm[:2], (3, 2))]
        for k in range(depth)
    )
    total: Value | float = 0.0
    for left, right in pairs:
        total = multiply_add(left, right, total)
    assert isinstance(total, Value)
    return total


def summed_over_the_pixels(gemm: ImplicitGemm) -> Value:
    _, groups, filters, pixels = gemm.left.shape
    left = reshaped(gemm.left, (groups, filters, pixels, 1))
    right = reshaped(gemm.right, (groups, 1, *gemm.right.shape[2:]))
    left, right = (widen(transpose(x, order=(2, 3, 0, 1))) for x in (left, right))
    return transpose(reduce_sum(left * right, axes=0), order=(1, 2, 0))
