"""Who runs each group of rows on a CPU."""

from collections.abc import Callable

from torch import Tensor

import triweld as tw
from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.workloads.gpu import Workload


def _bare_product(workload: Workload) -> Callable[..., Tensor]:
    """Not through `torch.compile`, whose guards are no part of a kernel."""
    b = tw.NetBuilder("product")
    x, y = (b.create_input("float32", tuple(factor.shape)) for factor in workload.inputs)
    return tw.compile(b.build(x @ y))


TORCH_MM = Contender("torch.mm")
TRIWELD_PRODUCT = Contender("triweld", respell=_bare_product)
CLONE = Contender("clone")  # allocates its result, as a kernel does
COPY = Contender("copy_")  # writes to a tensor that exists
COPIES = (CLONE, COPY)

_THREE = (EAGER, INDUCTOR, TRIWELD)
CONTENDERS = {
    "workloads": _THREE,
    "gemm": (TORCH_MM, TRIWELD_PRODUCT),
    "memory": (*COPIES, EAGER, TRIWELD),
    "bf16": _THREE,
    "dynamic": _THREE,
}
NAMES = list(dict.fromkeys(each.name for group in CONTENDERS.values() for each in group))
