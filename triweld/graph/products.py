"""The gradients of `reduce_prod` and `cumprod`, which are right at zeros to any order.

A first derivative divides as eager does, and masks the zeros. That formula has wrong derivatives
at a zero, so it is differentiated as an equal one with only sums and products.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from triweld.graph.autodiff import operand_gradients
from triweld.graph.nodes import Value
from triweld.graph.ops.composite import Composite, composite
from triweld.graph.ops.pointwise import converted, equal, not_equal, select
from triweld.graph.ops.reductions import (
    cumprod,
    cumsum,
    positions,
    reduce_prod,
    reduce_sum,
    reduced_shape,
    sum_from_the_end,
)
from triweld.graph.ops.views import expanded, flip, reshaped
from triweld.graph.scans import combiner_text, scanned, shifted
from triweld.graph.symbolic.indexing import Axes


def _gradient_of(op: Composite) -> Callable[..., Any]:
    return lambda dy, y, *operands, **attrs: operand_gradients(op.apply(*operands, **attrs), [dy])


def _product_before(x: Value, axis: int) -> Value:
    """The exclusive scan."""
    return cumprod(select(positions(x, axis) > 0, shifted(x, axis, forward=True), 1.0), axis=axis)


@composite()
def smooth_prod_grad(dy: Value, x: Value, *, axes: Axes) -> Value:
    dx = expanded(dy, x.shape)
    for axis in axes:
        after = flip(_product_before(flip(x, axes=axis), axis), axes=axis)
        dx, x = dx * (_product_before(x, axis) * after), reduce_prod(x, axes=axis, keepdim=True)
    return dx


@composite()
def smooth_cumprod_grad(dy: Value, x: Value, *, axis: int) -> Value:
    """The adjoint of each product is its `dy`, plus the next one's times the next element."""
    compose = combiner_text([x.dtype] * 2, lambda a, b: [a[0] * b[0], b[0] * a[1] + b[1]])
    steps = [flip(each, axes=axis) for each in (shifted(x, axis, forward=False), dy)]
    return _product_before(x, axis) * flip(scanned(steps, compose, axis)[1], axes=axis)


@composite(gradient=_gradient_of(smooth_prod_grad))
def prod_grad(dy: Value, x: Value, *, axes: Axes) -> Value:
    """`dy`, which has kept the axes, times the product of the other elements."""
    is_zero = equal(x, 0)
    safe = select(is_zero, 1.0, x)
    others = reduce_prod(safe, axes=axes, keepdim=True) / safe
    other_zeros = reduce_sum(is_zero, axes=axes, keepdim=True) - converted(is_zero, torch.int64)
    return dy * select(equal(other_zeros, 0), others, 0.0)


@composite(gradient=_gradient_of(smooth_cumprod_grad))
def cumprod_grad(dy: Value, x: Value, *, axis: int) -> Value:
    zeros_so_far = cumsum(equal(x, 0), axis=axis)
    is_first_zero = equal(x, 0) & equal(zeros_so_far, 1)
    before = sum_from_the_end(dy * cumprod(x, axis=axis), axis) / select(not_equal(x, 0), x, 1.0)
    at_zero = sum_from_the_end(dy * cumprod(select(is_first_zero, 1.0, x), axis=axis), axis)
    return select(equal(zeros_so_far, 0), before, select(is_first_zero, at_zero, 0.0))


cumprod.gradient = lambda dy, y, x, *, axis: cumprod_grad(dy, x, axis=axis)
reduce_prod.gradient = lambda dy, y, x, *, axes, keepdim: prod_grad(
    reshaped(dy, reduced_shape(x.shape, axes, True)), x, axes=axes
)
