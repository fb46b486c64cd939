"""Timing one contender alone on a GPU, while the other workers wait."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton.testing
from torch._inductor.runtime.benchmarking import benchmarker

import triweld as tw
from benchmarks.devices.gpu import kernel_times
from benchmarks.devices.gpu.machine import Gpu, Machine, time_steps
from benchmarks.harness.contenders import TRIWELD
from benchmarks.harness.device import Runs, Timer, versions
from benchmarks.harness.results import Findings
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Run, Step
from benchmarks.harness.turns import Turns
from benchmarks.workloads.gpu import Workload


class GpuTimer(Timer):
    alternates = False

    def __init__(self, is_rehearsal: bool) -> None:
        super().__init__(is_rehearsal)
        self.machine = Machine() if is_rehearsal else Gpu()

    def environment(self, runs_inductor: bool) -> dict[str, str]:
        return {
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check starts CUDA, which ruins forks
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a worker has one core
            "OMP_NUM_THREADS": "1",
        }

    def describe(self, runs_inductor: bool, turns: Turns) -> Iterator[dict[str, Any]]:
        """Name the card, and measure its ceilings: a large copy and a large bf16 product."""
        machine, size, free = self.machine, self.size, self.machine.free_bytes()
        with torch.device(machine.device):
            source = torch.randn(size(65536), size(8192), dtype=torch.bfloat16)
            a, b = torch.randn(2, size(8192), size(8192), dtype=torch.bfloat16)
        target = torch.empty_like(source)
        with turns.alone(machine.wait):
            copy = time_steps(lambda: target.copy_(source), machine)["device"][1]
            product = time_steps(lambda: a @ b, machine)["device"][1]
        bandwidth, rate = 2 * source.nbytes / copy, 2 * len(a) ** 3 / product
        yield {
            "name": machine.name(),
            "versions": versions(),
            "free_bytes": free,
            "bytes_per_second": bandwidth,
            "flops_per_second": rate,
            "ceilings": f"A copy moves {bandwidth / 1e9:,.0f} GB/s, "
            f"and a bf16 product runs at {rate / 1e12:,.0f} TFLOP/s.",
        }

    def build(self, row: Row, measures_peak: bool) -> Workload:
        self.machine.start_libraries()
        with torch.device(self.machine.device):
            return row.build(self.size)

    @contextlib.contextmanager
    def compiling(self, caches: Path | None, turns: Turns) -> Iterator[dict[str, int]]:
        """Count new binaries and timings, and have a compiler wait for the device to time one."""

        def in_turn(timer: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(timer)
            def waiting(*args: Any, **kwargs: Any) -> Any:
                with turns.on_the_device(self.wait):
                    return timer(*args, **kwargs)

            return waiting

        counts, kernels, elapsed = {}, _compiled_kernels(caches), torch.cuda.Event.elapsed_time
        with (
            mock.patch.object(benchmarker, "benchmark_gpu", in_turn(benchmarker.benchmark_gpu)),
            mock.patch.object(triton.testing, "do_bench", in_turn(triton.testing.do_bench)),
            mock.patch.object(
                torch.cuda.Event, "elapsed_time", autospec=True, side_effect=elapsed
            ) as timing,
        ):
            yield counts
        counts["kernels_compiled"] = len(_compiled_kernels(caches) - kernels)
        counts["timings_taken"] = timing.call_count

    def peak_meter(self, step: Step) -> Callable[[Run], int]:
        held = self.machine.held_bytes()

        def peak_bytes(run: Run) -> int:
            upstream = sum(x.nbytes for x in step.upstream)
            return max(self.machine.peak_bytes(run) - held - upstream, 0)

        return peak_bytes

    def time(
        self, row: Row, workload: Workload, prepare: Callable[[], Runs], turns: Turns
    ) -> Iterator[Findings]:
        machine = self.machine
        for name, run in prepare().items():
            with turns.alone(machine.release):
                yield {name: {"seconds": time_steps(run, machine)}}
            # The profiler is slow to start, and slows every launch from then on.
            kernel_times.start_profiler(machine)
            with turns.alone(machine.release):
                profile = kernel_times.record(run, machine)
            yield {name: {"kernels": kernel_times.launches_in(profile, machine)}}
            if name == TRIWELD.name and row.group == "workloads" and not row.work(self.size).flops:
                function, inputs, train = workload  # its traffic is set beside a copy's
                yield {name: {"planned_bytes": tw.explain(function, *inputs, train=train).bytes}}

    def steady(self, step: Step, cuda_graphs: bool) -> Run:
        def as_new_iteration() -> list[torch.Tensor]:
            torch.compiler.cudagraph_mark_step_begin()
            return step()

        if not step.backend:
            step()  # a graph cannot capture what a first step sets up
        if not cuda_graphs:
            return step
        return as_new_iteration if step.backend else self.machine.captured(step)

    def settle(self, run: Callable[[], object]) -> None:
        self.machine.settle(run)

    def wait(self) -> None:
        self.machine.wait()

    def release(self) -> None:
        self.machine.release()


def _compiled_kernels(caches: Path) -> set[tuple[Path, int]]:
    """Files show what a compiler's own worker processes made, too."""
    return {(path, path.stat().st_ino) for path in caches.rglob("*.cubin")}
