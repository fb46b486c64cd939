"""Storing a GEMM's operand in a layout that a GPU loads well, where that gains more than it costs.

- Rows that do not start on 16 bytes are loaded an element at a time. They get a padded stride.
- So is an operand in 8 bits that is not contiguous along `k`.
- In full fp32, all lanes read a right operand that is contiguous along `k` from the same banks.

A kernel that computes the operand just stores it so. Any other operand is copied, and a known one
only once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from triweld.fusion.loops.gemm import average_extents
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.loops.library import bare_library_seconds
from triweld.fusion.loops.operands import fused_operands
from triweld.fusion.memory.order import likely_steps
from triweld.fusion.memory.padded_rows import padded_strides
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT
from triweld.fusion.targets.time_model import SPLIT_MARGIN, TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.patches import is_windowed
from triweld.graph.ops.views import view_base
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape


@graph_pass(level=2, built_in=True)
def lay_out_operands(program: Program, context: PassContext) -> Program:
    """Pad or transpose the operands that a GEMM would load slowly."""
    settings = FusionSettings.of(context)
    if not isinstance(gpu := settings.model.target, GpuTarget):
        return program
    gemms = (node for node in program if node.op is matmul and 0 not in node.result.shape)
    fused, known = fused_operands(program, settings), settings.known_in(program)
    wanted = {node: _better_strides(node, fused, known, settings, gpu) for node in gemms}
    stored = functools.cache(lambda x, strides: materialize(x, strides=strides))

    def visit(node: Node, original: Node) -> Value | None:
        if not (layouts := wanted.get(original)):
            return None
        operands = list(node.operands)
        for k, strides in layouts.items():
            operands[k] = stored(operands[k], strides)
        return node.with_operands(operands).result

    return program.rebuild_with_originals(visit) if any(wanted.values()) else program


def _better_strides(
    gemm: Node,
    fused: Collection[Value],
    known: Collection[Value],
    settings: FusionSettings,
    gpu: GpuTarget,
) -> dict[int, Shape]:
    """The strides to store operands with, by their position."""
    model, dtype, operands = settings.model, gemm.operands[0].dtype, gemm.operands[:2]
    flops = 2 * model.guess(gemm.result.type.numel * contracted_size(gemm))
    loop = Work(bytes=sum(map(model.bytes, operands)), flops=flops, dtype=dtype)
    if model.seconds(loop._replace(launches=0)) < gpu.launch_seconds / 2:
        return {}
    # Without tensor cores cuBLAS is the quicker, and it transposes an operand as it loads it. So it
    # takes a long GEMM unless that is shallow, and a pass over its result would cost more.
    seconds, has_banks = model.seconds(loop), not gpu.uses_tensor_cores(dtype, model.tf32)
    is_deep = seconds - seconds / SPLIT_MARGIN > model.seconds(Work(2 * model.bytes(gemm.result)))
    is_long = bare_library_seconds([gemm], seconds, settings) < math.inf
    is_library = settings.gemm == "library" or (has_banks and is_long and is_deep)
    found = {}
    for side, x in enumerate(operands):
        steps = likely_steps(x, settings.strides, model)
        if 0 in steps[-2:] or is_windowed(x) or (view_base(x) in fused and x not in known):
            continue
        depth = x.rank - 1 - (gemm.attrs["transpose_y" if side else "transpose_x"] != bool(side))
        inner = wanted = x.rank - 2 if steps[-2] == 1 else x.rank - 1
        if dtype.itemsize == 1 and gpu.has_tma:
            wanted = depth
        elif has_banks and side and not is_library:
            wanted = 2 * x.rank - 3 - depth
        others = (step * dtype.itemsize for axis, step in enumerate(steps) if axis != inner)
        if steps[inner] == 1 and wanted == inner and not any(n % ALIGNMENT for n in others):
            continue
        if model.guess(x.shape[wanted]) < ALIGNMENT // 2:
            continue
        base = view_base(x)
        is_free = base.node is not None and is_fusible(base.node) and not base.made_by(materialize)
        copy = Work(bytes=model.bytes(x) * (1 if is_free else 2), launches=int(not is_free))
        slow = model.seconds(_with_slow_loads(loop, gemm, side, model, gpu))
        if (model.seconds(loop) + model.seconds(copy) * (x not in known)) * SPLIT_MARGIN < slow:
            found[side] = padded_strides(x.shape, wanted)
    return found


def _with_slow_loads(loop: Work, gemm: Node, side: int, model: TimeModel, gpu: GpuTarget) -> Work:
    """The loop's work if each tile loads that operand an element at a time, with no pipeline."""
    batch, *sides, depth = map(model.guess, average_extents(gemm).values())
    tiles = [math.ceil(n / gpu.typical_gemm_tile) for n in sides]
    waves = math.ceil(batch * math.prod(tiles) / gpu.programs_to_fill)
    waiting = waves * depth / gpu.unaligned_depth * gpu.costs.wait_seconds
    loads = batch * sides[side] * depth * tiles[1 - side] * gpu.costs.global_access
    if not gpu.uses_tensor_cores(loop.dtype, model.tf32):
        loads += loop.flops * gpu.costs.bank_conflict
    slowed = loop._replace(flops=loop.flops * gpu.slow_operand_penalty)
    return slowed._replace(instructions=max(loads, waiting * gpu.scalar_rate))
