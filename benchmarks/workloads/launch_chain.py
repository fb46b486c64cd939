"""A chain of tiny kernels, to show what one launch costs the host."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

import triweld as tw
from benchmarks.workloads.gpu import Resize, Workload
from triweld.runtime.interpreter.kernel import InterpretedKernel

LENGTH = 128  # far fewer than the driver queues before it makes the host wait
WIDTH = 256


def chain(x: Tensor, y: Tensor) -> Tensor:
    for _ in range(LENGTH):
        x = x + y
    return x


def build(size: Resize) -> Workload:
    return Workload(chain, [torch.randn(WIDTH), torch.randn(WIDTH)])


@triton.jit
def _add(x, y, out, width: tl.constexpr):  # noqa: ANN001, ANN202
    at = tl.arange(0, width)
    tl.store(out + at, tl.load(x + at) + tl.load(y + at))


def through_triton(workload: Workload) -> Callable[..., Tensor]:
    """Only launches: it allocates once for the whole chain."""
    kernel = _add if workload.inputs[0].is_cuda else InterpretedKernel(_add)

    def run(x: Tensor, y: Tensor) -> Tensor:
        out = x.clone()
        for _ in range(LENGTH):
            kernel[(1,)](out, y, out, WIDTH)
        return out

    return run


def through_triweld(workload: Workload) -> Callable[..., Tensor]:
    """A whole call, with its guards and its buffers."""
    b = tw.NetBuilder("chain")
    program = b.build(chain(*(b.create_input("float32", (WIDTH,), name) for name in "xy")))
    if (launches := tw.explain(program, fuse=False).launches) != LENGTH:
        raise RuntimeError(f"the chain has {launches} launches instead of {LENGTH}")
    compiled = tw.compile(program, fuse=False)
    return lambda x, y: compiled(x, y)  # a step copies its function unless it is a plain one
