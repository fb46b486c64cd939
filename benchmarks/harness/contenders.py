"""A contender is one way to run a workload. These three are on every device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triweld as tw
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
    avoids_the_library: bool = False  # or cuBLAS would race itself
    is_checked: bool = True
    is_yardstick: bool = False  # it does other work than the row's, so speeds do not compare

    def settings(self, cuda_graphs: bool) -> dict[str, Any]:
        """The arguments for `torch.compile`."""
        mode = {"mode": _MODES[self.tunes, cuda_graphs]}
        return {"options": mode | {"gemm": "triton"}} if self.avoids_the_library else mode

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("triweld")


EAGER = Contender("eager")
INDUCTOR = Contender("inductor", "inductor")
TRIWELD = Contender("triweld", tw.backend)
