"""A matmul group done the other way: a BLAS for its products, and kernels for what is left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.fusion.targets.target import Cpu
from triweld.fusion.targets.time_model import CostModel
from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import alias
from triweld.graph.ops.pointwise import add, cast, converted
from triweld.graph.ops.views import look_through_views
from triweld.graph.passes.manager import PassManager
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import substitute, variable
from triweld.graph.symbolic.indexing import Shape, offset_of
from triweld.graph.types import TensorType, widened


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


def _cublas(x: torch.Tensor, y: torch.Tensor, *bias: torch.Tensor, **attrs: Any) -> torch.Tensor:
    x, y = x.mT if attrs["transpose_x"] else x, y.mT if attrs["transpose_y"] else y
    dtype = attrs["dtype"]
    if bias:
        return torch.addmm(bias[0], x, y)
    if dtype != x.dtype and x.is_cuda and x.ndim == y.ndim == 2:
        return torch.mm(x, y, out_dtype=dtype)
    return x.to(dtype) @ y.to(dtype)


cublas = Op("cublas", infer=_cublas_type, reference=_cublas, library=True)
blas = Op("blas", infer=_cublas_type, reference=_cublas, library=True)  # the same, on a CPU


def with_cublas(body: Program, strides: Mapping[Value, Shape], costs: CostModel) -> Program | None:
    """A grouped program that computes what `body` does from inputs of those strides."""
    is_in_place = any(overwritten(value) is not None for value in body.outputs)
    if is_in_place or not any(node.op is matmul for node in body):
        return None

    def call(product: Node, *bias: Value, dtype: torch.dtype) -> Value:
        factors = (_without_a_copy(x, strides) for x in product.operands[:2])
        transposes = {name: product.attrs[name] for name in ("transpose_x", "transpose_y")}
        library = blas if isinstance(costs.target, Cpu) else cublas
        return library(*factors, *bias, **transposes, dtype=dtype)

    def with_bias(node: Node) -> Value | None:
        found = _product_and_bias(node)
        return found and call(*found, dtype=node.result.dtype)

    def alone(node: Node) -> Value | None:
        if node.op is not matmul:
            return None
        alpha, totals, narrow = node.attrs["alpha"], node.operands[2:], node.operands[0].dtype
        is_rounded_at_once = alpha == 1 and not totals and node.result.dtype == narrow
        product = call(node, dtype=narrow if is_rounded_at_once else widened(narrow))
        product = product if alpha == 1 else product * alpha
        return converted(sum(totals, product), node.result.dtype)

    passes = PassManager(["split_reductions", "cluster"], settings=costs.settings)
    return passes.run(body.rebuild(with_bias).rebuild(alone))


def _product_and_bias(node: Node) -> tuple[Node, Value] | None:
    """cuBLAS adds a bias before it rounds, as `linear` does."""
    total = (node.operands[0] if node.op is cast else node.result).made_by(add)
    for first, second in (total.operands, total.operands[::-1]) if total else ():
        product, widening = first.made_by(matmul), second.made_by(cast)
        bias = widening.operands[0] if widening else second
        if product and bias.node is None and not bias.weak and first.shape[1:] == bias.shape:
            is_plain = len(product.operands) == first.rank == 2 and product.attrs["alpha"] == 1
            dtypes = {bias.dtype, node.result.dtype, product.operands[0].dtype}
            if is_plain and len(dtypes) == 1 and first.dtype == widened(bias.dtype):
                return product, bias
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
    if offset != start + offset_of(at, steps) or any(isinstance(n, int) and n < 0 for n in steps):
        return x
    return alias(base, shape=x.shape, strides=steps, offset=start, of=layout)
