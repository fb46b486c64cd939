"""Folding transposes, batch broadcasts and the scale of a result into a matmul.

An operand's scale stays where it is, since it may be what keeps the sum in range.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from triweld.graph.nodes import Literal, Value
from triweld.graph.ops.arithmetic import scale
from triweld.graph.ops.matmul import last_two_swapped, matmul
from triweld.graph.ops.pointwise import divide, multiply
from triweld.graph.ops.views import broadcast_to, transpose
from triweld.graph.passes.rewriting import Capture, Pattern, RuleSet
from triweld.graph.symbolic.indexing import Axes, broadcast_shapes
from triweld.graph.types import widened

X, Y, ORDER, FACTOR = map(Capture, ("x", "y", "order", "factor"))
PRODUCT = Pattern(matmul, X, Y, only_use=True, name="product")
LARGEST_SCALE = 2**16

fold_transposes = RuleSet("fold_transposes", built_in=True)


def _attrs(product: Value) -> dict[str, Any]:
    assert product.node is not None
    return product.node.attrs


def _swaps_last_two(order: Axes) -> bool:
    return len(order) >= 2 and order == last_two_swapped(len(order))


@fold_transposes.rule(Pattern(matmul, Pattern(transpose, X, order=ORDER), Y), where=_swaps_last_two)
def fold_left_transpose(root: Value, x: Value, y: Value) -> Value:
    return matmul(x, y, **_attrs(root) | {"transpose_x": not _attrs(root)["transpose_x"]})


@fold_transposes.rule(Pattern(matmul, X, Pattern(transpose, Y, order=ORDER)), where=_swaps_last_two)
def fold_right_transpose(root: Value, x: Value, y: Value) -> Value:
    return matmul(x, y, **_attrs(root) | {"transpose_y": not _attrs(root)["transpose_y"]})


@fold_transposes.rule(Pattern(transpose, PRODUCT, order=ORDER), where=_swaps_last_two)
def fold_result_transpose(product: Value, x: Value, y: Value) -> Value:
    attrs = _attrs(product)
    flags = {"transpose_x": not attrs["transpose_y"], "transpose_y": not attrs["transpose_x"]}
    return matmul(y, x, **attrs | flags)


@fold_transposes.rule(
    Pattern(matmul, Pattern(broadcast_to, X), Y), Pattern(matmul, X, Pattern(broadcast_to, Y))
)
def fold_batch_broadcast(root: Value, x: Value, y: Value) -> Value | None:
    assert root.node is not None
    keeps_matrices = [v.shape[-2:] for v in root.node.operands] == [x.shape[-2:], y.shape[-2:]]
    if not keeps_matrices or broadcast_shapes(x.shape[:-2], y.shape[:-2]) != root.shape[:-2]:
        return None
    return matmul(x, y, **_attrs(root))


def _multiplier(scaled: Value, factor: Any) -> float | None:
    """The number that `scaled` multiplies by. A division has one only if it is exact."""
    number = factor.number if isinstance(factor, Literal) else factor
    if not isinstance(number, int | float) or not is_moderate(number):
        return None
    if scaled.made_by(divide):
        return 1 / number if _only_moves_exponent(number, scaled.dtype) else None
    return number


def is_moderate(factor: float) -> bool:
    """Whether a scale is near enough to 1 to be applied in one step with another."""
    return 1 / LARGEST_SCALE <= abs(factor) <= LARGEST_SCALE


def _only_moves_exponent(factor: float, dtype: torch.dtype) -> bool:
    """Whether scaling by `factor` is exact. In fp16 and fp8 even a power of two may overflow."""
    return (
        dtype in (torch.bfloat16, torch.float32, torch.float64)
        and abs(math.frexp(factor)[0]) == 0.5
    )


@fold_transposes.rule(
    Pattern(multiply, PRODUCT, FACTOR),
    Pattern(divide, PRODUCT, FACTOR),
    Pattern(scale, PRODUCT, scale=FACTOR, bias=0.0),
)
def fold_result_scale(root: Value, product: Value, x: Value, y: Value, factor: Any) -> Value | None:
    multiplier = _multiplier(root, factor)
    if multiplier is None:
        return None
    # If the product is the accumulator itself, any factor is rounded once either way.
    is_unrounded = _attrs(product)["alpha"] == 1 and product.dtype == widened(x.dtype)
    if not is_unrounded and not _only_moves_exponent(multiplier, product.dtype):
        return None
    alpha = _attrs(product)["alpha"] * multiplier
    return matmul(x, y, **_attrs(product) | {"alpha": alpha}) if is_moderate(alpha) else None
