"""What cuBLAS would take for a kernel's GEMMs, for the choices that are made ahead of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import LIBRARY_MARGIN, TimeModel, Work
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
    calls = (library_work(x, x.operands[0].dtype, model) for x in gemms)
    return sum(map(model.library_seconds, calls)) / LIBRARY_MARGIN


def library_work(gemm: Node, stored: torch.dtype, model: TimeModel) -> Work:
    """That of one call, which reads both operands and stores its result in the dtype `stored`."""
    (x, y), size = gemm.operands[:2], model.guess(gemm.result.type.numel)
    moved = model.bytes(x) + model.bytes(y) + size * stored.itemsize
    return Work(moved, flops=2 * size * model.guess(contracted_size(gemm)), dtype=x.dtype)
