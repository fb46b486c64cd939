"""How plans grow: each job at one size and at ten times that. A linear figure grows ten times."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import triweld as tw
from triweld.runtime.cuda.binary import compile_all, identity

Built = tuple[Callable[..., Tensor], list[tuple[int, ...]]]  # a function, and its inputs' shapes
GROWTH = 10


class Job(NamedTuple):
    build: Callable[[int], Built]
    count: int
    smallest_split: int  # a count just beyond what one kernel takes

    def plan(self, count: int) -> tw.Report:
        function, shapes = self.build(count)
        return tw.explain(function, *(torch.empty(shape, device="meta") for shape in shapes))


def _shuffles(count: int, between: Callable[[Tensor], Tensor], start: Callable) -> Built:
    def function(x: Tensor) -> Tensor:
        x = start(x)
        for _ in range(count):
            x = between(x.reshape(2, 3, 20, 49).transpose(1, 2).reshape(2, 60, 49))
        return x

    return function, [(2, 60, 49)]


def _concat(count: int) -> Built:
    return lambda *parts: torch.cat(parts, 1), [(256, 24)] * count


def _assignments(count: int, source: Callable[[Tensor, int], Tensor | float], step: int) -> Built:
    def function(rows: Tensor) -> Tensor:
        buffer = rows.new_zeros(count * step, rows.size(1))
        for k in range(count):
            buffer[k * step] = (rows[k] + source(buffer, k * step)).tanh()
        return buffer

    return function, [(count, 1024)]


def _dropout(count: int) -> Built:
    def function(x: Tensor, *weights: Tensor) -> Tensor:
        for weight in weights:
            x = F.dropout(F.gelu(x @ weight), 0.1)
        return x

    return function, [(512, 64), *[(64, 64)] * count]


JOBS = {
    "shuffles": Job(lambda n: _shuffles(n, torch.relu, torch.relu), 16, 10),
    "shuffles alone": Job(lambda n: _shuffles(n, lambda x: x, torch.relu), 16, 10),
    "shuffles of a softmax": Job(
        lambda n: _shuffles(n, torch.relu, lambda x: x.softmax(2)), 16, 10
    ),
    "concat": Job(_concat, 500, 40),
    "assignments": Job(lambda n: _assignments(n, lambda buffer, at: 0.0, 1), 100, 40),
    "spaced assignments": Job(lambda n: _assignments(n, lambda buffer, at: 0.0, 2), 50, 40),
    "recurrence": Job(lambda n: _assignments(n, lambda buffer, at: buffer[at - 1], 1), 100, 40),
    "layers with dropout": Job(_dropout, 8, 2),
}


def figures(job: Job, count: int) -> list[float]:
    """In the order of the table's columns."""
    report = job.plan(count)
    kernels = {identity(kernel._launch): kernel for kernel in report.kernels}.values()
    seconds = sum(record.seconds for record in report.passes)
    source = sum(len(kernel.source) for kernel in kernels) / 1e3
    largest = max(kernels, key=lambda kernel: len(kernel.source))
    start = time.perf_counter()
    compile_all([largest._launch])
    compiling = time.perf_counter() - start
    return [seconds, report.launches, report.bytes / 1e6, len(kernels), source, compiling]


def main() -> None:
    titles = "Passes, s", "Launches", "MB moved", "Kernels", "Source, kB", "Largest compiles in, s"
    print(f"| Job | Count | {' | '.join(titles)} |\n|{'---|' * (len(titles) + 2)}")
    for name, job in JOBS.items():
        counts = job.count, job.count * GROWTH
        columns = [counts, *zip(*(figures(job, count) for count in counts))]
        cells = (
            " → ".join(f"{x:,}" if isinstance(x, int) else f"{x:,.2f}" for x in pair)
            for pair in columns
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
