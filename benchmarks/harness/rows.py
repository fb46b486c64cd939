"""The benchmark's rows: whole models, workloads, and bare GEMMs, kernels and launches."""

import fnmatch
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.harness import roofline
from benchmarks.harness.roofline import Gemm
from benchmarks.workloads import gpu, launch_chain, whole_models
from benchmarks.workloads.gpu import Resize, Workload

# In the order in which they run.
GROUPS = ("models", "workloads", "attention", "memory", "launch", "gemm", "skinny")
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

    def matches(self, pattern: str) -> bool:
        """A pattern is a group, or a row's name with wildcards."""
        return pattern == self.group or fnmatch.fnmatchcase(self.name, pattern)

    def work(self, size: Resize = int) -> roofline.Work:
        """None is counted for a whole model: torch has no autocast for meta tensors."""
        if self.group == "models":
            return roofline.Work(0, 0, [])
        with torch.device("meta"):
            workload = self.build(size)
        return roofline.count(workload)


def all_rows() -> list[Row]:
    rows = [
        Row(
            name,
            "attention" if "attention" in name and name not in gpu.INFERENCE else "workloads",
            partial(gpu.build, name),
        )
        for name in gpu.NAMES
    ]
    trained = (
        row
        for row in rows
        if row.group == "workloads" and row.name not in gpu.INFERENCE | gpu.STRUCTURED
    )
    gemms = {row.name: row.work().gemms for row in trained}
    # Decoding runs the forward of a language model's layers on a few tokens.
    layers = [gemm for gemm in gemms["llama_block_train"] if gemm.layout == "nt"]
    skinny = [gemm._replace(m=m) for m in SKINNY_ROWS for gemm in layers]
    for group, shapes in (("gemm", chain(*gemms.values())), ("skinny", skinny)):
        rows += [
            Row("{}_{}x{}x{}_{}".format(group, *gemm), group, partial(bare_gemm, gemm))
            for gemm in dict.fromkeys(shapes)
        ]
    rows += [Row(name, "models", partial(whole_models.build, name)) for name in whole_models.NAMES]
    rows += [Row(name, "memory", partial(memory_bound, name)) for name in MEMORY_BOUND]
    rows.append(Row("launch_chain", "launch", launch_chain.build))
    return sorted(rows, key=lambda row: GROUPS.index(row.group))


def select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    """With no pattern, all rows are chosen."""
    if idle := [each for each in patterns if not any(row.matches(each) for row in rows)]:
        raise LookupError(f"no row or group is named {', '.join(idle)}; --list shows them")
    return [row for row in rows if any(row.matches(each) for each in patterns or ["*"])]


def bare_gemm(gemm: Gemm, size: Resize, dtype: torch.dtype = torch.bfloat16) -> Workload:
    def factor(rows: int, columns: int, layout: str) -> torch.Tensor:
        if layout == "n":
            return _data(size, rows, columns, dtype=dtype)
        return _data(size, columns, rows, dtype=dtype).T

    factors = [factor(gemm.m, gemm.k, gemm.layout[0]), factor(gemm.k, gemm.n, gemm.layout[1])]
    return Workload(lambda a, b: a @ b, factors)


def memory_bound(name: str, size: Resize) -> Workload:
    function, shapes = MEMORY_BOUND[name]
    return Workload(function, [_data(size, *shape) for shape in shapes])


def _data(size: Resize, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*map(size, shape), dtype=dtype)
