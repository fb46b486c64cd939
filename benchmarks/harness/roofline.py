"""The least work that a step has to do, counted by running it on meta tensors."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.memory import FusedAttention
from benchmarks.harness.steps import Step
from benchmarks.workloads import attention, layers
from benchmarks.workloads.gpu import Workload

aten = torch.ops.aten
# For each fused attention op, the position of its query and how many products it cannot avoid.
_ATTENTION_OPS = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 4),
}


class Gemm(NamedTuple):
    """`layout` has a letter for each factor: "n" if its rows are contiguous, "t" if its columns."""

    m: int
    n: int
    k: int
    layout: str


class Work(NamedTuple):
    """`bytes`: what the step is given, read once, and what it gives or updates, written once."""

    flops: int
    bytes: int
    gemms: list[Gemm]


class _Counting(TorchDispatchMode):
    """Matrix arithmetic alone. Attention counts only the scores that its mask leaves."""

    def __init__(self, mask: attention.Mask) -> None:
        super().__init__()
        self.mask, self.flops = mask, 0.0
        self.gemms: list[Gemm] = []
        self.gathered: dict[torch.Tensor, int] = {}  # the bytes that an index picks

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in (aten.mm, aten.addmm):
            a, b = args[-2:]
            layout = "".join("n" if x.stride(1) == 1 else "t" for x in (a, b))
            self.gemms.append(Gemm(a.size(0), b.size(1), a.size(1), layout))
            self.flops += 2 * a.numel() * b.size(1)
        elif op.overloadpacket in (aten._int_mm, aten._scaled_mm):  # at twice the rate of 16 bits
            self.flops += args[0].numel() * args[1].size(1)
        elif op.overloadpacket is aten._grouped_mm:
            a, b = args[:2]
            self.flops += 2 * a.size(-2) * a.size(-1) * b.size(-1)
        elif op.overloadpacket is aten.index:
            self.gathered[args[0]] = op(*args).nbytes
        elif op.overloadpacket is aten.bmm:  # but for attention's, these are negligible
            a, b = args
            share = attention.visible_share(self.mask, max(a.shape[1:]))
            self.flops += 2 * a.numel() * b.size(2) * share
        elif op.overloadpacket in _ATTENTION_OPS:
            position, products = _ATTENTION_OPS[op.overloadpacket]
            length = args[position].size(-2)
            share = attention.visible_share(self.mask, length)
            self.flops += products * 2 * args[position].numel() * length * share
        return op(*args, **(kwargs or {}))


def count(workload: Workload) -> Work:
    step = Step(workload)
    if (flops := layers.flops_by_formula(workload.function, step.tensors[0])) is not None:
        return Work(flops, sum(x.nbytes for x in (*step.tensors, step.tensors[0])), [])
    versions = {x: x._version for x in step.tensors}
    mask = attention.MASKS.get(workload.function, attention.is_not_later)
    with FusedAttention(), _Counting(mask) as counter:
        results = step()
    # Two inputs of a sum share one gradient, so results count by storage.
    written = {x.untyped_storage(): x for x in results if versions.get(x) != x._version}
    moved = [*step.tensors, *step.parameters, *step.upstream, *written.values()]
    total = sum(counter.gathered.get(x, x.nbytes) for x in moved)
    return Work(round(counter.flops), total, counter.gemms)
