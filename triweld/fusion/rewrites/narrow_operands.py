"""On a GPU, an fp32 GEMM of values that were widened from 16 bits runs on 16-bit tensor cores."""

from __future__ import annotations

from triweld.fusion.attention.fusing import find_attention
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.ops.matmul import matmul
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.widening import as_widened, with_narrow_operands
from triweld.graph.program import Program


@graph_pass(level=2, built_in=True)
def narrow_operands(program: Program, context: PassContext) -> Program:
    """On a GPU, multiply 16-bit values in place of their fp32 copies, and still sum in fp32."""
    settings = FusionSettings.of(context)
    operands = (x for node in program if node.op is matmul for x in node.operands[:2])
    widened = list(filter(None, map(as_widened, operands)))
    if not (widened and isinstance(settings.model.target, GpuTarget)):
        return program
    # Attention counts as one op, so there a scaling of Q or K may wait until after the GEMM.
    is_scaled = settings.fuse and any(x.scales for x in widened)
    found = find_attention(program, settings.model, {}) if is_scaled else {}
    in_attention = {node for kernels in found.values() for x in kernels for node in x.nodes}
    return with_narrow_operands(program, in_attention)
