"""Who runs each group of rows on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

import triweld as tw
from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.workloads.gpu import Workload


def _bare_product(workload: Workload) -> Callable[..., Tensor]:
    """Not through `torch.compile`, whose guards are no part of a kernel."""
    b = tw.NetBuilder("product")
    x, y = (b.create_input("float32", tuple(factor.shape)) for factor in workload.inputs)
    return tw.compile(b.build(x @ y))


def _in_fp32(workload: Workload) -> Callable[..., Tensor]:
    """The linear layer that a narrow one stands for."""
    x, codes, *_ = workload.inputs
    weight = torch.randn(len(codes), x.size(1))
    return lambda x, *_: x @ weight.T


EAGER_FP32 = Contender("eager-fp32", respell=_in_fp32)
TRIWELD_INT8 = Contender("triweld-int8", tw.backend)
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
    "structured": _THREE,
    "images": _THREE,
    "narrow": (EAGER_FP32, INDUCTOR, TRIWELD),
    "generate": (*_THREE, TRIWELD_INT8),
}
NAMES = list(dict.fromkeys(each.name for group in CONTENDERS.values() for each in group))
