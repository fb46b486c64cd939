"""Whether the estimates give a GEMM to cuBLAS or the CPU's BLAS, and why."""

from __future__ import annotations

from collections.abc import Callable

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.loops.library import bare_library_seconds
from triweld.fusion.rewrites.library_calls import blas, cublas, cublas_seconds
from triweld.fusion.schedule.program import schedule_program
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import LIBRARY_MARGIN
from triweld.graph.nodes import Node
from triweld.graph.ops.memory import alias
from triweld.graph.ops.patches import is_windowed
from triweld.graph.program import Program
from triweld.support.formatting import in_seconds

Decision = tuple[bool, str]  # whether the library takes it, and the reason
Alternative = Callable[[], Program | None]


def is_a_convolution(launch: Launch) -> bool:
    """Whether its GEMMs are implicit ones, which have no library alternative after grouping."""
    return any(is_windowed(x) for node in launch.gemms for x in node.operands[:2])


def library_of(launch: Launch) -> str:
    return launch.specialisation.target.blas


def by_estimate(launch: Launch, alternative: Alternative) -> Decision:
    """The library takes a GEMM if it is estimated to be faster, with what it leaves to kernels."""
    schedule, library = launch.kernel.schedules[0], library_of(launch)
    if schedule.uses_int64:
        return False, f"{library} counts in 32 bits"
    target = launch.specialisation.target
    if isinstance(target, CpuTarget):
        return _on_a_cpu(launch, alternative, target)
    return _on_a_gpu(launch, alternative)


def _on_a_gpu(launch: Launch, alternative: Alternative) -> Decision:
    model = launch.specialisation.model
    own, gemms = launch.seconds, launch.gemms
    if bare_library_seconds(gemms, own, FusionSettings(model)) >= own:
        return False, "cuBLAS saves little"
    if (other := alternative()) is None:
        return False, "it updates an input in place, which a library call cannot"
    if launch.specialisation.flags.fp16_accumulation and any(map(_widens_fp16, other)):
        return False, "with fp16 accumulation allowed, cuBLAS gives no fp32 result"
    products = sum(model.bytes(x.result) for x in other if x.op is cublas)
    if products - sum(map(model.bytes, other.outputs)) > GpuTarget.largest_added_product:
        return False, "with cuBLAS, a very large product would have to be stored"
    apart = _seconds_of(other, launch)
    estimates = f"fused: {in_seconds(own)} estimated; with cuBLAS: {in_seconds(apart)} estimated"
    return apart < own * LIBRARY_MARGIN, estimates


def _widens_fp16(node: Node) -> bool:
    return node.op is cublas and node.operands[0].dtype == torch.float16 != node.result.dtype


def _seconds_of(alternative: Program, launch: Launch) -> float:
    schedule, known = launch.kernel.schedules[0], launch.specialisation
    strides = [schedule.strides[x] for x in schedule.body.inputs]
    plan, model = schedule_program(alternative, strides, known), known.model
    calls = (cublas_seconds(x, plan.strides, model) for x in alternative if x.op is cublas)
    kernels = (x for parts in plan.schedules.values() for x in parts)
    return sum(calls) + sum(model.seconds(x.scheduler.work(x.planned, model)) for x in kernels)


def _on_a_cpu(launch: Launch, alternative: Alternative, cpu: CpuTarget) -> Decision:
    """BLAS takes it only if that needs no further launch, and gains more than its call costs."""
    model, dtype = launch.specialisation.model, launch.gemms[0].operands[0].dtype
    speedup = cpu.library_speedup(dtype, model.tf32)
    if speedup <= 1:
        return False, "BLAS is no faster"
    if launch.seconds * (1 - 1 / speedup) <= cpu.library_call_seconds:
        return False, "BLAS saves little"
    other = alternative()
    steps = [node for node in other or () if node.op is not alias]
    is_one_call = len(steps) == 1 and steps[0].op is blas
    if not (is_one_call and steps[0].result.dtype == steps[0].operands[0].dtype):
        return False, "with BLAS, what is fused here would take more launches"
    faster = f"it is estimated to be {speedup - 1:.0%} faster"
    return True, f"BLAS: this GEMM is large, fusion saves no launch, and {faster}"
