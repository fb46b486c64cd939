"""Who runs each group of rows, and how."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triweld as tw
from benchmarks.workloads import attention, launch_chain
from benchmarks.workloads.gpu import Workload

# By (tunes, uses CUDA graphs). Both compilers take these.
_MODES = {
    (False, False): "default",
    (False, True): "reduce-overhead",
    (True, False): "max-autotune-no-cudagraphs",
    (True, True): "max-autotune",
}


class Contender(NamedTuple):
    """`respell` gives the function to run in place of the workload's, or None if it has none."""

    name: str
    backend: Any = None
    tunes: bool = False
    respell: Callable[[Workload], Callable[..., Any] | None] | None = None

    def mode(self, cuda_graphs: bool) -> str:
        return _MODES[self.tunes, cuda_graphs]


EAGER = Contender("eager")
INDUCTOR = Contender("inductor", "inductor")
INDUCTOR_TUNED = Contender("inductor-max-autotune", "inductor", tunes=True)
TRIWELD = Contender("triweld", tw.backend)
TRIWELD_TUNED = Contender("triweld-max-autotune", tw.backend, tunes=True)
LIBRARY_ATTENTION = Contender("sdpa", respell=attention.library_call)
FLEX = Contender("flex", "inductor", respell=attention.flex)
CUBLAS = Contender("cublas")
TRITON_LAUNCHES = Contender("triton-jit", respell=launch_chain.through_triton)
TRIWELD_LAUNCHES = Contender("triweld", respell=launch_chain.through_triweld)

_FIVE = (EAGER, INDUCTOR, TRIWELD, INDUCTOR_TUNED, TRIWELD_TUNED)
CONTENDERS = {
    "models": (EAGER, INDUCTOR, TRIWELD),
    "workloads": _FIVE,
    "attention": (*_FIVE, LIBRARY_ATTENTION, FLEX),
    "gemm": (CUBLAS, TRIWELD, TRIWELD_TUNED),
    "skinny": (CUBLAS, TRIWELD, TRIWELD_TUNED),
    "memory": (EAGER, TRIWELD),
    "launch": (TRITON_LAUNCHES, TRIWELD_LAUNCHES),
}
NAMES = list(dict.fromkeys(each.name for group in CONTENDERS.values() for each in group))
TUNED_NAMES = (INDUCTOR_TUNED.name, TRIWELD_TUNED.name)
