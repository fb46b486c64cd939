"""One convolution as ops that kernels hold, with its operands in layouts that load well."""

from __future__ import annotations

from triweld.fusion.convolution.direct import (
    is_direct,
    looped_over_the_window,
    summed_over_the_pixels,
    summed_over_the_window,
)
from triweld.fusion.convolution.implicit_gemm import ImplicitGemm, as_a_gemm, outside_the_padding
from triweld.fusion.convolution.layouts import ChannelsLast, images_of, is_computed
from triweld.fusion.convolution.padding import with_padded_channels, without_the_padding
from triweld.fusion.convolution.strips import strip_lanes
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.convolution import convolution, convolution_weight_grad, geometry_of
from triweld.graph.ops.creation import filled_like
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.ops.views import along, reshaped
from triweld.graph.symbolic.expressions import product
from triweld.graph.symbolic.indexing import dense_strides
from triweld.graph.types import widened

_BY_TAPS = (0, 2, 1, 3)  # with the groups of each tap side by side


def as_kernel_ops(node: Node, channels_last: ChannelsLast, has_known_weights: bool) -> Value:
    """The convolution's result from such ops. The bias is added before the one rounding."""
    if any(0 in x.shape for x in node.operands):
        total = filled_like(node.result, 0)
    elif lanes := strip_lanes(node, channels_last.settings, has_known_weights):
        x, *others = node.operands
        if geometry_of(node).groups > 1:  # otherwise it is loaded one element at a time
            x = channels_last.copied(x)
        total = looped_over_the_window(node.with_operands([x, *others]), lanes)
    else:
        total = _sum_of_products(node, channels_last)
    for bias in node.operands[2:]:
        total = widen(total) + along(widen(bias), 1, total.rank)
    return converted(total, node.result.dtype)


def _sum_of_products(node: Node, channels_last: ChannelsLast) -> Value:
    geometry, operands, settings = geometry_of(node), list(node.operands), channels_last.settings
    target, has_weights = settings.model.target, len(images_of(node)) == 1
    is_narrow = is_direct(geometry, target) and settings.fuse
    is_large = _is_large(node, settings.model, is_narrow)
    if target.aligns_rows and is_large and (padded := with_padded_channels(node)):
        return without_the_padding(_sum_of_products(padded, channels_last), node)
    # With one tap, a GEMM loads either layout well.
    may_copy = (is_narrow or product(geometry.window) != 1) and is_large
    if may_copy:
        operands[: len(images_of(node))] = map(channels_last.copied, images_of(node))
    gemm = as_a_gemm(node := node.with_operands(operands))
    if is_narrow:
        return _direct(node, gemm, settings.model, is_large)
    weights = operands[1]
    may_store = has_weights and may_copy
    if may_store and (is_computed(weights) or not channels_last.is_layout_of(weights)):
        by_depth = _prefers_weights_by_depth(node, settings.model)
        gemm = _with_stored_weights(gemm, (0, 1, 3, 2) if by_depth else (0, 1, 2, 3))
    is_single = product(gemm.left.shape[:2]) == 1
    left, right = (reshaped(x, x.shape[2:]) if is_single else x for x in gemm[:2])
    return gemm.arranged(matmul(left, right, dtype=widened(left.dtype) if operands[2:] else None))


def _direct(node: Node, gemm: ImplicitGemm, model: TimeModel, is_large: bool) -> Value:
    is_inside = outside_the_padding(node)
    if node.op is convolution_weight_grad:
        return summed_over_the_pixels(gemm, is_inside.right, geometry_of(node), model)
    is_long = model.guess(gemm.left.shape[3]) > model.target.most_written_out_terms
    if model.target.convolves_in_strips and (is_large or is_long):
        return looped_over_the_window(node)
    if is_large and gemm.right.shape[0] != 1:  # in phases, each pixel loads weights of its own
        gemm = _with_stored_weights(gemm, _BY_TAPS)
    return summed_over_the_window(gemm, is_inside.left)


def _is_large(node: Node, model: TimeModel, is_narrow: bool) -> bool:
    """Whether a copy's launch takes less than loading each element of the operands alone."""
    products = model.guess(geometry_of(node).products)
    if is_narrow:  # each product has its own loads
        products *= round(model.target.access_cost)
    return model.seconds(Work(instructions=products, launches=0)) > model.target.launch_seconds


def _prefers_weights_by_depth(node: Node, model: TimeModel) -> bool:
    """Whether to store them with the depth innermost. On a CPU, that is the quicker copy."""
    if model.target.has_tensor_cores:
        return model.target.uses_tensor_cores(node.result.dtype, model.tf32)
    return node.op is convolution


def _with_stored_weights(gemm: ImplicitGemm, order: tuple[int, ...]) -> ImplicitGemm:
    strides = dense_strides(gemm.right.shape, order)
    return gemm._replace(right=materialize(gemm.right, strides=strides))
