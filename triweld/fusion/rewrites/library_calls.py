"""The library alternative to a GEMM kernel: BLAS for the GEMMs, and kernels for what is left."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops import torch_calls
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import alias
from triweld.graph.ops.pointwise import add, cast, converted
from triweld.graph.ops.views import look_through_views
from triweld.graph.passes.manager import PassManager
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import at_most, substitute, variable
from triweld.graph.symbolic.indexing import Shape, offset_of
from triweld.graph.types import TensorType, accumulated, widened


def _cublas_type(
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    transpose_x: bool,
    transpose_y: bool,
    dtype: torch.dtype,
) -> TensorType:
    return matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y, dtype=dtype).type


cublas = Op("cublas", infer=_cublas_type, reference=torch_calls.library_gemm, library=True)
blas = Op("blas", infer=_cublas_type, reference=torch_calls.library_gemm, library=True)


def with_library_gemms(
    body: Program, strides: Mapping[Value, Shape], model: TimeModel
) -> Program | None:
    """A grouped program that computes what `body` does from inputs of those strides."""
    if any(overwritten(value) is not None for value in body.outputs):
        return None

    def call(gemm: Node, *bias: Value, dtype: torch.dtype) -> Value:
        operands = (_without_a_copy(x, strides) for x in gemm.operands[:2])
        transposes = {name: gemm.attrs[name] for name in ("transpose_x", "transpose_y")}
        library = blas if isinstance(model.target, CpuTarget) else cublas
        return library(*operands, *bias, **transposes, dtype=dtype)

    def with_bias(node: Node) -> Value | None:
        found = _gemm_and_bias(node)
        return found and call(*found, dtype=node.result.dtype)

    def alone(node: Node) -> Value | None:
        if node.op is not matmul:
            return None
        alpha, accumulator, narrow = node.attrs["alpha"], node.operands[2:], node.operands[0].dtype
        is_rounded_at_once = alpha == 1 and not accumulator and node.result.dtype == narrow
        is_rounded_at_once &= narrow.itemsize > 1
        gemm = call(node, dtype=narrow if is_rounded_at_once else accumulated(narrow))
        gemm = gemm if alpha == 1 else gemm * alpha
        return converted(sum(accumulator, gemm), node.result.dtype)

    passes = PassManager(["split_reductions", "cluster"], settings=FusionSettings(model).by_name())
    return passes.run(body.rebuild(with_bias).rebuild(alone))


def _gemm_and_bias(node: Node) -> tuple[Node, Value] | None:
    """cuBLAS adds a bias before it rounds, as `linear` does."""
    total = (node.operands[0] if node.op is cast else node.result).made_by(add)
    for first, second in (total.operands, total.operands[::-1]) if total else ():
        gemm, widening = first.made_by(matmul), second.made_by(cast)
        bias = widening.operands[0] if widening else second
        if gemm and bias.node is None and not bias.weak and first.shape[1:] == bias.shape:
            is_plain = len(gemm.operands) == first.rank == 2 and gemm.attrs["alpha"] == 1
            dtypes = {bias.dtype, node.result.dtype, gemm.operands[0].dtype}
            if (
                is_plain
                and len(dtypes) == 1
                and bias.dtype.itemsize > 1
                and first.dtype == widened(bias.dtype)
            ):
                return gemm, bias
    return None


def _without_a_copy(x: Value, strides: Mapping[Value, Shape]) -> Value:
    """A view of an input as an alias of it, where strides can express that view."""
    at = tuple(variable(f"axis{k}", size) if size != 1 else 0 for k, size in enumerate(x.shape))
    base, index = look_through_views(x, at)
    if base is x or base.node is not None:
        return x
    layout = strides_of(base, strides)
    offset, origin = offset_of(index, layout), {f"axis{k}": 0 for k in range(x.rank)}
    start = substitute(offset, origin)
    steps = tuple(substitute(offset, origin | {name: 1}) - start for name in origin)
    if offset != start + offset_of(at, steps) or not all(at_most(0, n) for n in steps):
        return x
    return alias(base, shape=x.shape, strides=steps, offset=start, of=layout)
