"""Who runs each group of rows on a GPU."""

from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.device import Group
from benchmarks.harness.model_check import check_model
from benchmarks.workloads import attention, launch_chain

INDUCTOR_TUNED = INDUCTOR._replace(name="inductor-max-autotune", tunes=True)
TRIWELD_TUNED = TRIWELD._replace(name="triweld-max-autotune", tunes=True)
LIBRARY_ATTENTION = Contender("sdpa", respell=attention.library_call)
FLEX = Contender("flex", "inductor", respell=attention.flex)
CUBLAS = Contender("cublas")
TRITON_LAUNCHES = Contender("triton-jit", respell=launch_chain.through_triton)
TRIWELD_LAUNCHES = Contender("triweld", respell=launch_chain.through_triweld)

_THREE = (EAGER, INDUCTOR, TRIWELD)
_FIVE = (*_THREE, INDUCTOR_TUNED, TRIWELD_TUNED)
_GEMMS = (CUBLAS, *(x._replace(avoids_the_library=True) for x in (TRIWELD, TRIWELD_TUNED)))
_ATTENTION = (*_FIVE, LIBRARY_ATTENTION, FLEX)
_LAUNCHES = (TRITON_LAUNCHES, TRIWELD_LAUNCHES)

# In the order in which they run. A whole model's check makes its own copies.
GROUPS = {
    "models": Group("Whole models, on the device", _THREE, check_model, is_whole=True),
    "workloads": Group("Workloads", _FIVE, is_whole=True, copies_inputs=True),
    "attention": Group("Attention", _ATTENTION, is_whole=True, copies_inputs=True),
    "memory": Group("Bare memory-bound kernels", (EAGER, TRIWELD), copies_inputs=True),
    "launch": Group(f"{launch_chain.LENGTH} launches, on the host", _LAUNCHES, copies_inputs=True),
    "gemm": Group("Bare bf16 GEMMs, M x N x K", _GEMMS, copies_inputs=True),
    "skinny": Group("Bare bf16 GEMMs of a few rows", _GEMMS, copies_inputs=True),
}
