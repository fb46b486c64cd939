"""Which GEMM kernels give way to cuBLAS or the CPU's BLAS, and why."""

from __future__ import annotations

from typing import NamedTuple

from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.rewrites.library_calls import blas, cublas, with_library_gemms
from triweld.graph.ops.memory import alias
from triweld.graph.ops.patches import is_windowed
from triweld.graph.program import Program


class Decision(NamedTuple):
    """With a `program`, that runs in the place of the kernel."""

    reason: str
    program: Program | None = None


def library_alternative(launch: Launch) -> Program | None:
    """Attention has none, since that would store its scores.

    Nor have GEMMs that are grouped, that share a launch, or that are convolutions.
    """
    schedule, *others = launch.kernel.schedules
    if others or schedule.nest.kind != "matmul" or is_a_convolution(launch):
        return None
    return with_library_gemms(schedule.body, schedule.strides, launch.specialisation.model)


def is_a_convolution(launch: Launch) -> bool:
    """The choice of the library has been made for those before grouping."""
    gemms = (node for each in launch.kernel.schedules for node in each.nest.gemms)
    return any(is_windowed(x) for node in gemms for x in node.operands[:2])


def library_of(launch: Launch) -> str:
    return "BLAS" if launch.specialisation.target.name == "cpu" else "cuBLAS"


def by_estimate(launch: Launch) -> Decision:
    """The library takes a GEMM only if it needs no further launch, and is estimated to gain more
    than its call costs the host."""
    schedule, library = launch.kernel.schedules[0], library_of(launch)
    model, dtype = launch.specialisation.model, schedule.nest.gemms[0].operands[0].dtype
    speedup = model.target.library_speedup(dtype, model.tf32)
    if speedup <= 1:
        return Decision(f"{library} is no faster")
    if launch.estimated_seconds(model) * (1 - 1 / speedup) <= model.target.library_call_seconds:
        return Decision(f"{library} saves little")
    if schedule.uses_int64:
        return Decision(f"{library} counts in 32 bits")
    other = library_alternative(launch)
    steps = [node for node in other or () if node.op is not alias]
    is_one_call = len(steps) == 1 and steps[0].op in (cublas, blas)
    if not (is_one_call and steps[0].result.dtype == steps[0].operands[0].dtype):
        return Decision(f"with {library}, what is fused here would take more launches")
    faster = f"it is estimated to be {speedup - 1:.0%} faster"
    return Decision(f"{library}: this GEMM is large, fusion saves no launch, and {faster}", other)
