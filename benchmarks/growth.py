"""How plans grow: each job at one size and at ten times that. A linear figure grows ten times.

The second table has the processor time of whole runs on the CPU, each from an empty cache.
"""

import functools
import gc
import os
import resource
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import triweld as tw
from triweld.runtime.cuda.binary import compile_all, identity
from triweld.tools.explain.report import Report

Built = tuple[Callable[..., Tensor], list[tuple[int, ...]]]  # a function, and its inputs' shapes
GROWTH = 10


class Job(NamedTuple):
    build: Callable[[int], Built]
    count: int
    smallest_split: int  # a count just beyond what one kernel takes

    def plan(self, count: int) -> Report:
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


def _products(count: int) -> Built:
    def function(x: Tensor, weights: Tensor) -> Tensor:
        return functools.reduce(torch.add, (x[k] @ weights[k] for k in range(count)))

    return function, [(count, 32, 16), (count, 16, 32)]


def _stacked_cache(count: int) -> Built:
    def function(cache: Tensor, x: Tensor) -> Tensor:
        for k in range(count):
            cache[k][5] = x
            x = cache[k, :8].sum(0).tanh()
        return x

    return function, [(count, 1024, 64), (64,)]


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
    "sum of products": Job(_products, 20, 17),
    "stacked cache": Job(_stacked_cache, 8, 2),
}


def _training_step(count: int) -> None:
    b = tw.NetBuilder()
    y = b.create_input("float32", (16, 32))
    weights = [b.parameter(torch.randn(32, 32) / 6, f"w{k}") for k in range(count)]
    for weight in weights:
        y = y + b.gelu(y @ weight)
    loss = b.reduce_mean(y)
    for k, gradient in enumerate(b.grad(loss, weights)):
        b.set_parameter(weights[k] - 0.1 * gradient, f"w{k}")
    tw.compile(b.build(loss))(torch.ones(16, 32))


def _chain_of_sines(count: int) -> None:
    b = tw.NetBuilder()
    y = x = b.create_input("float32", (1000,))
    for _ in range(count):
        y = b.sin(y) * 0.9 + x
    tw.compile(b.build(b.grad(y, [x])))(torch.ones(1000))


def _gradient_of_slices(count: int) -> None:
    b = tw.NetBuilder()
    x = b.create_input("float32", (count, 1024))
    rows = b.concat([b.tanh(x[k]) for k in range(count)], 0)
    tw.compile(b.build(b.grad(rows, [x])))(torch.ones(count, 1024))


def _growing_stride(count: int) -> None:
    b = tw.NetBuilder()
    run = tw.compile(b.build(b.softmax(b.create_input("float32", (4, 48)), 1)))
    for length in range(1, count + 1):
        run(torch.ones(4, length, 48)[:, -1])


RUNS = {
    "layers of a training step": (_training_step, 40),
    "gradient of a chain of sines": (_chain_of_sines, 12),
    "gradient of slices": (_gradient_of_slices, 50),
    "calls with a growing stride": (_growing_stride, 20),
}


def processor_seconds(run: Callable[[int], None], count: int) -> float:
    """With those of the C compiler."""

    def now() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRIWELD_CACHE_DIR=cache),
    ):
        gc.collect()  # a library that is still loaded would not be built again
        start = now()
        run(count)
        return now() - start


def figures(job: Job, count: int) -> list[float]:
    """In the order of the table's columns."""
    report = job.plan(count)
    kernels = {identity(kernel._launch.source): kernel for kernel in report.kernels}.values()
    seconds = sum(record.seconds for record in report.passes)
    source = sum(len(kernel.source) for kernel in kernels) / 1e3
    largest = max(kernels, key=lambda kernel: len(kernel.source))
    start = time.perf_counter()
    compile_all([largest._launch.source])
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
    print("\n| Run | Count | Seconds |\n|---|---|---|")
    _training_step(1)  # what a process does once
    for name, (run, count) in RUNS.items():
        few, many = (processor_seconds(run, n) for n in (count, count * GROWTH))
        print(f"| {name} | {count} → {count * GROWTH} | {few:.2f} → {many:.2f} |", flush=True)


if __name__ == "__main__":
    main()
