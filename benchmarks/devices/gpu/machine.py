"""Clocks and memory counters. All that only a GPU can run is in `Gpu`."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, record_function

from benchmarks.harness.steps import Run

SETTLING_STEPS = 12
SPIN_KERNEL, SPIN_CYCLES = "spin_kernel", 100_000  # the name is torch's
Quartiles = list[float]


class Machine:
    """A CPU in place of a GPU. It rehearses a run, and its figures mean nothing."""

    device, activity = "cpu", ProfilerActivity.CPU
    flush_bytes = 1 << 10
    least_samples, sampling_seconds = 2, 0.0

    def name(self) -> str:
        return "a rehearsal on a CPU"

    def free_bytes(self) -> int:
        return 80 * 10**9

    def start_libraries(self) -> None:
        """Train a tiny layer, so that no trial pays for the libraries' code and workspaces."""
        x = torch.ones(1, 8, 8, 8, dtype=torch.bfloat16, device=self.device, requires_grad=True)
        torch.conv2d(F.linear(x, x[0, 0], x[0, 0, 0]), x).sum().backward()

    def wait(self) -> None:
        pass

    def release(self) -> None:
        """Wait for the device, and leave the memory that is not in use to other processes."""

    def spin(self, cycles: int) -> None:
        """Keep the device busy with one kernel that touches no memory."""
        with record_function(SPIN_KERNEL):
            pass

    def is_kernel(self, event: Any) -> bool:
        return event.cpu_parent is None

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
    device, activity = "cuda", ProfilerActivity.CUDA
    flush_bytes = 256 << 20  # several times any L2 cache
    least_samples, sampling_seconds = 10, 0.1

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def wait(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        self.wait()
        torch.cuda.empty_cache()

    def spin(self, cycles: int) -> None:
        torch.cuda._sleep(cycles)

    def is_kernel(self, event: Any) -> bool:
        return event.device_type.name == "CUDA" and not event.is_user_annotation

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


class Stopwatch:
    """Times one call, on the host or on the device, so that neither includes the other."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._scratch = torch.ones(machine.flush_bytes // 4, device=machine.device)
        spin = min(self._behind(1, lambda: machine.spin(SPIN_CYCLES)) for _ in range(3))
        self._cycles_per_second = SPIN_CYCLES / spin

    def on_the_host(self, run: Callable[[], object]) -> float:
        """The seconds that it takes to queue its work on an idle device."""
        self.machine.wait()
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def on_the_device(self, run: Callable[[], object], host: float) -> float:
        """The seconds from a cold cache. The device first spins until all of it is queued."""
        return self._behind(math.ceil(2 * host * self._cycles_per_second), run)

    def _behind(self, cycles: int, run: Callable[[], object]) -> float:
        self._scratch.sum()  # a write would leave lines that the step has to write back
        self.machine.spin(cycles)
        start = self.machine.mark()
        run()
        end = self.machine.mark()
        self.machine.wait()
        return self.machine.between(start, end)


def time_steps(run: Callable[[], object], machine: Machine) -> dict[str, Quartiles]:
    """Seconds that a step keeps the "device" and the "host" busy, and the longer one: "step"."""
    watch, taken = Stopwatch(machine), []
    machine.settle(run)
    deadline = time.perf_counter() + machine.sampling_seconds
    while len(taken) < machine.least_samples or time.perf_counter() < deadline:
        host = watch.on_the_host(run)
        taken.append((watch.on_the_device(run, host), host))
    columns = zip(("device", "host", "step"), (*zip(*taken), map(max, taken)))
    return {clock: statistics.quantiles(seconds, n=4) for clock, seconds in columns}
