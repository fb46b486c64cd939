"""Which convolutions a CPU sums in its registers, as a `strip_sum`.

Such a kernel packs no patches, skips the padding, and runs its epilogue before it stores anything.
But it needs its weights laid out for it, which a GEMM does as it goes.
"""

from __future__ import annotations

import math

import torch

from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.time_model import Work
from triweld.graph.nodes import Node
from triweld.graph.ops.convolution import convolution, convolution_weight_grad, geometry_of
from triweld.graph.symbolic.expressions import product


def strip_lanes(node: Node, settings: FusionSettings, has_known_weights: bool) -> int:
    """The lanes of the vectors that it is summed in, or zero if another kernel suits it better."""
    model, geometry, dtype = settings.model, geometry_of(node), node.result.dtype
    cpu, (batch, channels, *plane) = model.target, node.result.shape
    if not (isinstance(cpu, CpuTarget) and settings.fuse) or node.op is convolution_weight_grad:
        return 0
    made, read = channels // geometry.groups, node.operands[0].shape[1] // geometry.groups
    if dtype == torch.float64 or not (isinstance(made, int) and isinstance(read, int)):
        return 0
    products = Work(instructions=model.guess(geometry.products), launches=0)
    if not (made and (has_known_weights or model.seconds(products) > cpu.launch_seconds / 4)):
        return 0  # laying out the weights would take a launch
    if geometry.groups > 1 and cpu.lanes // 2 % made == 0:  # a vector holds several groups
        return cpu.lanes * (read <= made)
    if dtype != torch.float32 or 2 * made < math.ceil(made / cpu.lanes) * cpu.lanes:
        return 0
    # A strided convolution's input gradient has phases, which a strip must begin in step with.
    phases = (1,) if node.op is convolution else geometry.strides
    if geometry.groups > 1 and min(made, read) < 2 * cpu.narrowest_group:  # no GEMM fills up
        return cpu.lanes * (plane[-1] % phases[-1] == 0)
    # With one tap, a GEMM copies nothing, and its epilogue can begin a batch norm's statistics.
    pixels = model.guess(batch * product(plane)) * (product(geometry.window) != 1)
    pays = (has_known_weights or pixels >= cpu.pixels_to_lay_out) and product(phases) == 1
    return cpu.lanes * (pays and model.guess(plane[-1]) >= cpu.shortest_strip)
