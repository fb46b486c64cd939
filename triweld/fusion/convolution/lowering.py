"""The pass that makes kernels of convolutions, and stores their images with channels last."""

from __future__ import annotations

import functools
import itertools

from triweld.fusion.convolution.choice import choose
from triweld.fusion.convolution.direct import (
    is_direct,
    summed_over_the_pixels,
    summed_over_the_window,
)
from triweld.fusion.convolution.implicit_gemm import ImplicitGemm, as_a_gemm
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.memory.order import likely_steps
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.convolution import Convolution, convolution_weight_grad, geometry_of
from triweld.graph.ops.creation import fill_constant, filled_like
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.pointwise import converted, widen
from triweld.graph.ops.views import along, reshaped, view_base
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import cse, decompose
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import product
from triweld.graph.symbolic.indexing import Shape, channels_last_strides, dense_strides, same_layout
from triweld.graph.types import widened


@graph_pass(built_in=True)
def lower_convolutions(program: Program, context: PassContext) -> Program:
    """Make each convolution an implicit GEMM, a direct sum, or a library call in a good layout."""
    primitive = decompose(program)
    nodes = [node for node in primitive if isinstance(node.op, Convolution)]
    if not nodes:
        return program
    settings = FusionSettings.of(context)
    choices = {node: choose(node, settings) for node in nodes}
    for origin, each in itertools.groupby(nodes, lambda node: node.origin):  # gradients share one
        context.remarks[origin] = "; ".join(dict.fromkeys(choices[x].reason for x in each))
    lowering = _Lowering(primitive, settings, {x for x in nodes if choices[x].takes_the_kernel})
    return cse(primitive.rebuild_with_originals(lowering.visit))


class _Lowering:
    def __init__(self, program: Program, settings: FusionSettings, kernels: set[Node]) -> None:
        self.program, self.settings, self.kernels = program, settings, kernels
        self._copy = functools.cache(lambda x, strides: materialize(x, strides=strides))
        self._buffers: set[Value] = set()  # made here, and not yet given away as a result
        convolutions = (node for node in program if isinstance(node.op, Convolution))
        wanting = (x for x in convolutions if x in kernels or self._library_gains(x))
        self._images = {x for node in wanting for x in _images_of(node)}

    def visit(self, node: Node, original: Node) -> Value | None:
        """A kernel that computes an image stores it with channels last, for all of its readers."""
        if node.op is materialize and self._is_stored_so(
            x := node.operands[0], node.attrs["strides"]
        ):
            self._buffers.remove(x)
            return x
        result = None
        if isinstance(node.op, Convolution):
            result = (
                self._as_kernel(node) if original in self.kernels else self._as_call(node, original)
            )
        if not self._images.isdisjoint(original.results):
            x = node.result if result is None else result
            if _is_computed(x) and not (x is not view_base(x) and self._has_channels_last(x)):
                self._buffers.add(result := self._copy(x, channels_last_strides(x.shape)))
        return result

    def _is_stored_so(self, x: Value, strides: Shape) -> bool:
        return x in self._buffers and same_layout(x.shape, channels_last_strides(x.shape), strides)

    def _has_channels_last(self, x: Value) -> bool:
        steps = likely_steps(x, self.settings.strides, self.settings.model)
        return steps[1] in (0, 1)

    def _as_kernel(self, node: Node) -> Value:
        geometry, operands = geometry_of(node), list(node.operands)
        if any(0 in x.shape for x in operands):
            total = widen(filled_like(node.result, 0))
        else:
            is_narrow = is_direct(geometry) and self.settings.fuse
            may_copy = (is_narrow or product(geometry.window) != 1) and self._is_worth_a_copy(node)
            for k, x in enumerate(_images_of(node)):
                if may_copy and not self._has_channels_last(x):
                    operands[k] = self._copy(x, channels_last_strides(x.shape))
            gemm = as_a_gemm(node.with_operands(operands))
            if not is_narrow:
                total = gemm.arranged(self._multiplied(node, gemm, may_copy))
            elif node.op is convolution_weight_grad:
                total = gemm.arranged(summed_over_the_pixels(gemm))
            else:
                total = gemm.arranged(summed_over_the_window(gemm))
        for bias in operands[2:]:
            total = total + along(widen(bias), 1, total.rank)
        return converted(total, node.result.dtype)

    def _is_worth_a_copy(self, node: Node) -> bool:
        """Otherwise a launch takes longer than loading each element of the operands alone."""
        model, geometry = self.settings.model, geometry_of(node)
        products = model.guess(product(geometry.output) * product(geometry.weight[1:]))
        return model.seconds(Work(instructions=products, launches=0)) > model.target.launch_seconds

    def _multiplied(self, node: Node, gemm: ImplicitGemm, may_copy: bool) -> Value:
        (left, right, _), weights, model = gemm, node.operands[1], self.settings.model
        if product(left.shape[:2]) == 1:
            left, right = (reshaped(x, x.shape[2:]) for x in (left, right))
        is_weight = node.op is not convolution_weight_grad
        if (
            is_weight
            and may_copy
            and (_is_computed(weights) or not self._has_channels_last(weights))
        ):
            is_a_gpu = isinstance(model.target, GpuTarget)
            *batch, depth, columns = range(right.rank)
            by_depth = not is_a_gpu or model.target.uses_tensor_cores(right.dtype, model.tf32)
            order = (*batch, columns, depth) if by_depth else None
            right = materialize(right, strides=dense_strides(right.shape, order))
        return matmul(left, right, dtype=widened(left.dtype) if node.operands[2:] else None)

    def _library_gains(self, node: Node) -> bool:
        """From channels last, unless that would take a copy of its result. In 1-D it has none."""
        model, wanted = self.settings.model, self._strides_wanted(node)
        if node.result.rank == 3 or wanted == dense_strides(node.result.shape):
            return False
        is_a_gpu = isinstance(model.target, GpuTarget)
        return not is_a_gpu or model.target.uses_tensor_cores(node.result.dtype, tf32=True)

    def _strides_wanted(self, node: Node) -> Shape | None:
        """If the result is only handed out."""
        users = self.program.users(node.result)
        if node.result in self.program.outputs:
            return dense_strides(node.result.shape)
        return users[0].attrs["strides"] if [x.op for x in users] == [materialize] else None

    def _as_call(self, node: Node, original: Node) -> Value:
        """torch gives channels last if an operand has them."""
        (a, b, *bias), shape = node.operands, node.result.shape
        steps = (likely_steps(x, self.settings.strides, self.settings.model) for x in (a, b))
        is_last = len(shape) > 3 and any(x[1] == 1 and any(x[2:]) for x in steps)
        attrs = node.attrs | {"layout": channels_last_strides(shape) if is_last else None}
        readers = self.program.users(original.result)
        if bias and any(is_fusible(x) and x.op is not materialize for x in readers):
            result = node.op(a, b, **attrs) + along(bias[0], 1, len(shape))
        else:
            result = node.op(a, b, *bias, **attrs)
        return materialize(result) if original.result in self.program.outputs else result


def _images_of(node: Node) -> tuple[Value, ...]:
    return node.operands[: 2 if node.op is convolution_weight_grad else 1]


def _is_computed(x: Value) -> bool:
    """By a kernel that can store it in any layout."""
    node = view_base(x).node
    return node is not None and is_fusible(node) and node.op not in (fill_constant, materialize)
