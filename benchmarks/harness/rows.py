"""A row of the benchmark, and the bare GEMMs and kernels that every device has rows of."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.harness import roofline
from benchmarks.harness.roofline import Gemm
from benchmarks.workloads.gpu import Resize, Workload

SKINNY_ROWS = (1, 2, 4, 8, 16)
TALL, WIDE = (65536, 4096), (4096, 65536)
MEMORY_BOUND: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "add": (lambda x, y: x + y, [TALL, TALL]),
    "bias_gelu": (lambda x, bias: F.gelu(x + bias), [TALL, TALL[1:]]),
    "widen": (lambda x: x.float(), [TALL]),
    "transpose": (lambda x: x.T.contiguous(), [TALL]),
    "row_sums": (lambda x: x.sum(1), [TALL]),
    "column_sums": (lambda x: x.sum(0), [TALL]),
    "layer_norm": (lambda x, gain: F.layer_norm(x, gain.shape, gain), [TALL, TALL[1:]]),
    "long_row_sums": (lambda x: x.sum(1), [WIDE]),
}


class Row(NamedTuple):
    name: str
    group: str
    build: Callable[[Resize], Workload]
    has_counted_work: bool = True

    def matches(self, pattern: str) -> bool:
        """A pattern is a group, or a row's name with wildcards."""
        return pattern == self.group or fnmatch.fnmatchcase(self.name, pattern)

    def work(self, size: Resize = int) -> roofline.Work:
        if not self.has_counted_work:
            return roofline.Work(0, 0, [])
        with torch.device("meta"):
            workload = self.build(size)
        return roofline.count(workload)


def select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    """With no pattern, all rows are chosen."""
    if idle := [each for each in patterns if not any(row.matches(each) for row in rows)]:
        raise LookupError(f"no row or group is named {', '.join(idle)}; --list shows them")
    return [row for row in rows if any(row.matches(each) for each in patterns or ["*"])]


def bare_gemm(gemm: Gemm, size: Resize, dtype: torch.dtype = torch.bfloat16) -> Workload:
    def factor(rows: int, columns: int, layout: str) -> torch.Tensor:
        if layout == "n":
            return torch.randn(size(rows), size(columns), dtype=dtype)
        return torch.randn(size(columns), size(rows), dtype=dtype).T

    factors = [factor(gemm.m, gemm.k, gemm.layout[0]), factor(gemm.k, gemm.n, gemm.layout[1])]
    return Workload(lambda a, b: a @ b, factors)
