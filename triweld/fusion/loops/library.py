"""What cuBLAS would take for a kernel's GEMMs, for the choices that are made ahead of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import LIBRARY_MARGIN, Work
from triweld.graph.nodes import Node
from triweld.graph.ops.matmul import contracted_size, matmul, sums_by_blocks
from triweld.graph.ops.patches import is_windowed


def bare_library_seconds(gemms: Sequence[Node], own: float, settings: FusionSettings) -> float:
    """With no epilogue, and less a margin. Infinite where a kernel of `own` seconds would stay.

    A call costs the host more than a launch does, which a short GEMM would not hide.
    """
    model = settings.model
    are_plain = all(
        x.op is matmul and not (sums_by_blocks(x) or any(map(is_windowed, x.operands)))
        for x in gemms
    )
    is_offered = isinstance(model.target, GpuTarget) and settings.gemm == "auto" and are_plain
    if not is_offered or own < 2 * model.target.library_call_seconds:
        return math.inf

    def seconds(gemm: Node) -> float:
        (x, y), size = gemm.operands[:2], model.guess(gemm.result.type.numel)
        moved = model.bytes(x) + model.bytes(y) + size * x.dtype.itemsize
        flops = 2 * size * model.guess(contracted_size(gemm))
        return model.library_seconds(Work(moved, flops=flops, dtype=x.dtype))

    return sum(map(seconds, gemms)) / LIBRARY_MARGIN
