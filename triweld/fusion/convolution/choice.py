"""Whether a convolution is Triweld's kernel or the library's, and why."""

from __future__ import annotations

from typing import NamedTuple

import torch

from triweld.fusion.convolution.direct import is_direct
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.fusion.schedule.specialisation import ALIGNMENT
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import SPLIT_MARGIN, TimeModel, Work
from triweld.graph.nodes import Node
from triweld.graph.ops.convolution import Geometry, convolution_input_grad, geometry_of
from triweld.graph.symbolic.expressions import product
from triweld.support.formatting import in_seconds


class Choice(NamedTuple):
    takes_the_kernel: bool
    reason: str


def choose(node: Node, settings: FusionSettings) -> Choice:
    """By the user's option, then by measurement, then by estimate."""
    if settings.convolution != "auto":
        is_kernel = settings.convolution == "triton"
        return Choice(is_kernel, f'convolution="{settings.convolution}" asks for it')
    model = settings.model
    is_a_gpu = isinstance(model.target, GpuTarget)
    may_round = is_a_gpu and model.tf32 and node.result.dtype == torch.float32
    if may_round and torch.backends.cudnn.conv.fp32_precision == "ieee":  # type: ignore[attr-defined]
        return Choice(False, "tf32 is allowed for GEMMs, but not for convolutions")
    if (times := settings.convolution_times(node, settings)) is not None:
        kernel, library = map(in_seconds, times)
        reason = f"Triweld's kernel: {kernel} measured; the library's: {library} measured"
        return Choice(times[0] < times[1], reason)
    if isinstance(model.target, GpuTarget):
        return _on_a_gpu(node, model, model.target)
    assert isinstance(model.target, CpuTarget)
    return _on_a_cpu(node, model, model.target)


def _on_a_gpu(node: Node, model: TimeModel, gpu: GpuTarget) -> Choice:
    geometry, dtype = geometry_of(node), node.result.dtype
    products, widths = model.guess(geometry.products), _widths(geometry, model)
    work = Work(instructions=products, launches=0)
    if not is_direct(geometry):
        is_aligned = not any(n * dtype.itemsize % ALIGNMENT for n in widths)
        waste = max(SMALLEST_DOT_AXIS / max(widths[0], 1), 1)
        waste *= 1 if is_aligned else gpu.slow_operand_penalty
        work = Work(flops=2 * products * waste, dtype=dtype, launches=0)
    memory = Work(bytes=sum(map(model.bytes, (*node.operands, node.result))))
    if model.seconds(work) > model.seconds(memory):
        return Choice(False, "cuDNN: it is bound by arithmetic, and has not been measured")
    return Choice(True, "it is bound by memory, where fusion gains the most")


def _on_a_cpu(node: Node, model: TimeModel, cpu: CpuTarget) -> Choice:
    """The library takes the shapes for which it was measured to be faster."""
    geometry, dtype = geometry_of(node), node.result.dtype
    filters, channels = _widths(geometry, model)
    work = Work(flops=2 * model.guess(geometry.products), dtype=dtype, launches=0)
    if model.seconds(work) < cpu.library_call_seconds:
        return Choice(True, "it is too small for the library")
    if cpu.library_speedup(dtype, model.tf32) > SPLIT_MARGIN:
        return Choice(False, "the library's GEMM is faster for this dtype")
    if geometry.groups > 1 and min(filters, channels) < cpu.narrowest_group:
        taps = model.guess(product(geometry.window))
        if is_direct(geometry) and filters == channels == 1 and taps <= cpu.most_depthwise_taps:
            return Choice(True, "the library is no faster")
        return Choice(False, "the library is faster for narrow groups and wide depthwise windows")
    if (channels if node.op is convolution_input_grad else filters) < cpu.lanes:
        return Choice(False, "the library is faster for a result with so few channels")
    return Choice(True, "the library is no faster")


def _widths(geometry: Geometry, model: TimeModel) -> tuple[int, int]:
    """The filters and the channels of one group."""
    return model.guess(geometry.weight[0] // geometry.groups), model.guess(geometry.weight[1])
