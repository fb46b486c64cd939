"""Storing a GEMM's operand in a layout that a GPU loads well, where that gains more than it costs.

- Rows that do not start on 16 bytes are loaded an element at a time. They get a padded stride.
- So is an operand in tf32 or in 8 bits that is not contiguous along `k`.
- In full fp32, all lanes read a right operand that is contiguous along `k` from the same banks.

A kernel that computes the operand just stores it so. Any other operand is copied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from triweld.fusion.grouping.anchors import AnchorSweep
from triweld.fusion.loops.elementwise import computes
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.loops.operands import fused_operands
from triweld.fusion.memory.order import likely_steps
from triweld.fusion.schedule.specialisation import ALIGNMENT
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import SPLIT_MARGIN, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.patches import is_windowed
from triweld.graph.ops.pointwise import add, cast
from triweld.graph.ops.views import view_base
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import ceil_divide
from triweld.graph.symbolic.indexing import Shape, dense_strides, replaced


@graph_pass(level=2, built_in=True)
def lay_out_operands(program: Program, context: PassContext) -> Program:
    """Pad or transpose the operands that a GEMM would load slowly."""
    settings = FusionSettings.of(context)
    if not isinstance(gpu := settings.model.target, GpuTarget):
        return program
    bare = functools.cache(lambda: _bare_gemms(program))
    gemms = (node for node in program if node.op is matmul and 0 not in node.result.shape)
    wanted = {node: _better_strides(node, settings, gpu, bare) for node in gemms}
    fused = fused_operands(program, settings)
    for node, layouts in wanted.items():
        wanted[node] = {
            k: x for k, x in layouts.items() if view_base(node.operands[k]) not in fused
        }
    stored = functools.cache(lambda x, strides: materialize(x, strides=strides))

    def visit(node: Node, original: Node) -> Value | None:
        if not (layouts := wanted.get(original)):
            return None
        operands = (
            stored(x, layouts[k]) if k in layouts else x for k, x in enumerate(node.operands)
        )
        return node.with_operands(list(operands)).result

    return program.rebuild_with_originals(visit) if any(wanted.values()) else program


def _better_strides(
    gemm: Node, settings: FusionSettings, gpu: GpuTarget, bare: Callable[[], set[Node]]
) -> dict[int, Shape]:
    """By the position of the operand."""
    model, dtype = settings.model, gemm.operands[0].dtype
    flops = 2 * model.guess(gemm.result.type.numel * contracted_size(gemm))
    arithmetic = model.seconds(Work(flops=flops, dtype=dtype, launches=0))
    if arithmetic < gpu.launch_seconds:
        return {}
    gain = arithmetic - arithmetic / gpu.library_speedup(dtype, model.tf32)
    is_large = gain > gpu.library_call_seconds
    is_library = settings.gemm == "library" or (
        settings.gemm == "auto" and is_large and gemm in bare()
    )
    found, operands = {}, gemm.operands[:2]
    for side, x in enumerate(operands):
        steps = likely_steps(x, settings.strides, model)
        if min(map(model.guess, x.shape[-2:])) < ALIGNMENT or 0 in steps[-2:] or is_windowed(x):
            continue
        depth = x.rank - 1 - (gemm.attrs["transpose_y" if side else "transpose_x"] != bool(side))
        inner = wanted = x.rank - 2 if steps[-2] == 1 else x.rank - 1
        if dtype.itemsize != 2 and not is_library:
            if gpu.uses_tensor_cores(dtype, model.tf32):
                wanted = depth if gpu.has_tma else inner
            elif side:
                wanted = 2 * x.rank - 3 - depth
        others = (step * dtype.itemsize for axis, step in enumerate(steps) if axis != inner)
        if steps[inner] == 1 and wanted == inner and not any(n % ALIGNMENT for n in others):
            continue
        base = view_base(x)
        is_free = base.node is not None and is_fusible(base.node) and not base.made_by(materialize)
        copy = Work(bytes=model.bytes(x) * (1 if is_free else 2), launches=int(not is_free))
        loop = Work(bytes=sum(map(model.bytes, operands)), flops=flops, dtype=dtype)
        slow = loop._replace(flops=flops * gpu.slow_operand_penalty)
        if (model.seconds(loop) + model.seconds(copy)) * SPLIT_MARGIN < model.seconds(slow):
            found[side] = _padded_strides(x, wanted)
    return found


def _padded_strides(x: Value, inner: int) -> Shape:
    shape = replaced(x.shape, inner, ceil_divide(x.shape[inner], ALIGNMENT) * ALIGNMENT)
    return dense_strides(shape, [*(axis for axis in range(x.rank) if axis != inner), inner])


def _bare_gemms(program: Program) -> set[Node]:
    """Those whose kernels would do no more than add a bias, and so are likely the library's."""
    sweep = AnchorSweep(program, fuse=True)
    gemms = {cluster: node for node, cluster in sweep.cluster_of.items() if node.op is matmul}
    for value, cluster in sweep.owner.items():
        node = value.node
        if node is not None and node is not gemms.get(cluster) and computes(node):
            is_a_bias = node.op is add and min(x.rank for x in node.operands) == 1
            if not (is_a_bias or node.op is cast):
                gemms.pop(cluster, None)
    return set(gemms.values())
