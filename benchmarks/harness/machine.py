"""Clocks and memory counters. All that only a GPU can run is in `Gpu`."""

import gc
import math
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton

import triweld as tw
from benchmarks.harness.steps import Run
from benchmarks.workloads import gpu

SETTLING_STEPS = 12
MOST_FLUSHES = 64
Quartiles = list[float]


class Machine:
    """A CPU, at small sizes. It rehearses a run, and its figures mean nothing."""

    device = "cpu"
    flush_bytes = 1 << 10
    least_samples, sampling_seconds = 2, 0.0
    size = staticmethod(gpu.small)

    def name(self) -> str:
        return "a rehearsal on a CPU"

    def wait(self) -> None:
        pass

    def mark(self) -> Any:
        """The moment at which the device gets here."""
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return end - start

    def held_bytes(self) -> int:
        return 0

    def peak_bytes(self, run: Run) -> int:
        return 0

    def captured(self, run: Run) -> Run:
        return run

    def settle(self, run: Callable[[], object]) -> None:
        """Reach the steady state, again after anything else was allocated."""


class Gpu(Machine):
    device = "cuda"
    flush_bytes = 256 << 20  # several times any L2 cache
    least_samples, sampling_seconds = 10, 0.4
    size = int

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1e3

    def held_bytes(self) -> int:
        gc.collect()
        return torch.cuda.memory_allocated()

    def peak_bytes(self, run: Run) -> int:
        """A CUDA graph allocates nothing when it is replayed, so its whole pool counts."""
        gc.collect()
        self.settle(run)
        pools = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
        idle = sum(each["total_size"] - each["allocated_size"] for each in pools)
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() + idle

    def captured(self, run: Run) -> Run:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.wait()
        with torch.cuda.stream(stream):
            run()  # libraries set up a stream's workspace at its first use
        with torch.cuda.graph(graph, stream=stream):
            results = run()
        return lambda: graph.replay() or results

    def settle(self, run: Callable[[], object]) -> None:
        for _ in range(SETTLING_STEPS):  # a CUDA graph is replayed only after several steps
            run()


def time_steps(run: Callable[[], object], machine: Machine) -> dict[str, Quartiles]:
    """Seconds that a step keeps the "device" and the "host" busy, and the longer of them: "step".

    Each sample is queued behind enough flushes of the cache that the device never waits for the
    host, so the two are measured apart.
    """
    scratch = torch.empty(machine.flush_bytes, dtype=torch.uint8, device=machine.device)

    def sample(timed: Callable[[], object], flushes: int) -> tuple[float, float]:
        for _ in range(flushes):
            scratch.zero_()
        start, began = machine.mark(), time.perf_counter()
        timed()
        host, end = time.perf_counter() - began, machine.mark()
        machine.wait()
        return machine.between(start, end), host

    def samples(flushes: int, least: int, seconds: float) -> list[tuple[float, float]]:
        taken, deadline = [], time.perf_counter() + seconds
        while len(taken) < least or time.perf_counter() < deadline:
            taken.append(sample(run, flushes))
        return taken

    machine.settle(run)
    machine.wait()
    flush = min(sample(scratch.zero_, 1)[0] for _ in range(3))
    host = min(host for _, host in samples(0, 1, machine.sampling_seconds / 4))
    flushes = min(1 + math.ceil(2 * host / flush), MOST_FLUSHES)
    taken = samples(flushes, machine.least_samples, machine.sampling_seconds)
    columns = zip(("device", "host", "step"), (*zip(*taken), map(max, taken)))
    return {clock: statistics.quantiles(seconds, n=4) for clock, seconds in columns}


def versions() -> str:
    return (
        f"Triweld {tw.__version__}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, Python {platform.python_version()}"
    )


def describe(machine: Machine) -> dict[str, Any]:
    """The card, the versions, and the ceilings: a large copy and a large bf16 product."""
    size = machine.size
    with torch.device(machine.device):
        source = torch.randn(size(65536), size(8192), dtype=torch.bfloat16)
        a, b = torch.randn(2, size(8192), size(8192), dtype=torch.bfloat16)
    target = torch.empty_like(source)
    copy = time_steps(lambda: target.copy_(source), machine)["device"][1]
    product = time_steps(lambda: a @ b, machine)["device"][1]
    return {
        "name": machine.name(),
        "versions": versions(),
        "bytes_per_second": 2 * source.nbytes / copy,
        "flops_per_second": 2 * len(a) ** 3 / product,
    }
