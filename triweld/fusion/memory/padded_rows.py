"""Strides that start each row on 16 bytes, for tensors such as the logits of 50,257 tokens.

Otherwise a GPU's kernels access them an element at a time, and cuBLAS is up to 7 times slower.
"""

from __future__ import annotations

from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Value
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.patches import is_windowed
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.views import reshape
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import ceil_divide
from triweld.graph.symbolic.indexing import Shape, dense_strides, replaced


def padded_strides(shape: Shape, inner: int = -1) -> Shape:
    """Strides with the axis `inner` contiguous, and padded to a multiple of 16 elements."""
    inner %= len(shape)
    padded = replaced(shape, inner, ceil_divide(shape[inner], ALIGNMENT) * ALIGNMENT)
    return dense_strides(padded, [*(axis for axis in range(len(shape)) if axis != inner), inner])


def has_ragged_rows(x: Value, model: TimeModel) -> bool:
    """Whether its rows are not aligned, and are many and long enough to pad."""
    columns = model.guess(x.shape[-1])
    is_large = model.bytes(x) >= GpuTarget.smallest_padded_bytes
    is_long = model.guess(x.type.numel) > columns >= GpuTarget.shortest_padded_row
    return is_large and is_long and columns * x.dtype.itemsize % ALIGNMENT != 0


def padded_results(program: Program, model: TimeModel) -> dict[Value, Shape]:
    """The strides of each ragged result of a GEMM, and of what its epilogue may make of that."""
    found: set[Value] = set()
    for node in program if model.target.aligns_rows else ():
        if node.op is matmul and not any(map(is_windowed, node.operands)):
            found.update([node.result] if has_ragged_rows(node.result, model) else [])
        elif isinstance(node.op, Pointwise) or node.op is reshape:
            alike = (x for x in node.operands if x.shape[-1:] == node.result.shape[-1:])
            found.update([] if found.isdisjoint(alike) else [node.result])
    return {x: padded_strides(x.shape) for x in found.difference(program.outputs)}
