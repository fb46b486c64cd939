"""Whether a convolution is Triweld's kernel or the library's, and why."""

from __future__ import annotations

from typing import NamedTuple

import torch

from triweld.fusion.convolution.direct import is_direct
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.fusion.schedule.specialisation import ALIGNMENT
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node
from triweld.graph.ops.convolution import geometry_of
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
    return _on_a_cpu(node, model)


def _on_a_gpu(node: Node, model: TimeModel, gpu: GpuTarget) -> Choice:
    geometry, dtype = geometry_of(node), node.result.dtype
    filters, channels = (
        model.guess(n) for n in (geometry.weight[0] // geometry.groups, geometry.weight[1])
    )
    flops: float = 2 * model.guess(geometry.products)
    if is_direct(geometry):
        work = Work(instructions=flops / 2, launches=0)
    else:
        is_aligned = not any(n * dtype.itemsize % ALIGNMENT for n in (filters, channels))
        flops *= max(SMALLEST_DOT_AXIS / max(filters, 1), 1) * (
            1 if is_aligned else gpu.slow_operand_penalty
        )
        work = Work(flops=flops, dtype=dtype, launches=0)
    memory = Work(bytes=sum(map(model.bytes, (*node.operands, node.result))))
    if model.seconds(work) > model.seconds(memory):
        return Choice(
            False, "cuDNN: it is bound by arithmetic, and no measurement favours a kernel"
        )
    return Choice(True, "it is bound by memory, where fusion gains the most")


def _on_a_cpu(node: Node, model: TimeModel) -> Choice:
    return Choice(True, "the library is no faster")
