"""Timing a row's contenders in alternating rounds, in a process that has the CPU to itself."""

import contextlib
import platform
import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.devices.cpu import arithmetic, peak
from benchmarks.devices.cpu.groups import FROZEN_INDUCTOR, FROZEN_TRIWELD, SERVED
from benchmarks.devices.cpu.rounds import alternate, in_stretches
from benchmarks.harness.contenders import INDUCTOR
from benchmarks.harness.device import Runs, Timer, versions
from benchmarks.harness.results import Findings
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Run, Step
from benchmarks.harness.trials import use_caches
from benchmarks.harness.turns import Turns
from benchmarks.workloads import models
from benchmarks.workloads.gpu import Workload
from triweld.runtime.cpu import buffers

LEAST_ROUNDS = 6
SAMPLING_SECONDS = {"workloads": 3.0, "gemm": 0.6, "memory": 1.5, "bf16": 1.5, "dynamic": 1.5}
SAMPLING_SECONDS |= {"structured": 3.0, "images": 8.0, "narrow": 3.0, "generate": 0.0}
SAMPLING_SECONDS |= {"families": 3.0, "lstm": 1.0, "models": 10.0, "untuned": 4.0}
THREAD_PASSES = 3  # thread counts alternate in stretches, since idle threads take time to wake
PROBING_VARIABLE = "TRIWELD_BENCH_PROBES_THE_CPU"  # read by `harness.preload`


class CpuTimer(Timer):
    """Times calls by the wall clock, and peaks by the resident size.

    Inductor probes the CPU and precompiles its header beforehand. A user pays for that once for a
    machine, so counting it in each row would flatter Triweld.
    """

    alternates = True

    def environment(self, runs_inductor: bool) -> dict[str, str]:
        return {PROBING_VARIABLE: "1"} if runs_inductor else {}

    def describe(self, runs_inductor: bool, turns: Turns) -> Iterator[dict[str, Any]]:
        """Name the processor. It gives no free bytes, so that each trial runs alone."""
        with turns.alone(self.wait):
            if runs_inductor:
                precompile_the_header()
            found = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            model, threads = found[0] if found else platform.machine(), torch.get_num_threads()
        name = f"{model}, {torch.backends.cpu.get_cpu_capability()}, {threads} threads"
        name = f"a rehearsal on {name}" if self.is_rehearsal else name
        yield {"name": name, "versions": versions(), "free_bytes": 0}

    def build(self, row: Row, measures_peak: bool) -> Workload:
        if measures_peak:
            peak.unmap_freed_blocks()
        workload = row.build(self.size)
        Step(workload, shares=True)()
        return workload

    @contextlib.contextmanager
    def compiling(self, caches: Path | None, turns: Turns) -> Iterator[dict[str, int]]:
        """Count the commands that build a shared library, as one compiled kernel each."""
        counts, commands, start_process = {}, [], subprocess.Popen.__init__

        def noting(process: subprocess.Popen, args: Any, *rest: Any, **options: Any) -> None:
            commands.append(args if isinstance(args, list | tuple) else str(args).split())
            start_process(process, args, *rest, **options)

        with mock.patch.object(subprocess.Popen, "__init__", noting):
            yield counts
        counts["kernels_compiled"] = sum("-shared" in each for each in commands)

    def peak_meter(self, step: Step) -> Callable[[Run], int]:
        def peak_bytes(run: Run) -> int:
            run()
            buffers.release()  # so that Triweld's pool fills again, and counts
            return peak.peak_bytes(run)

        return peak_bytes

    def time(
        self, row: Row, workload: Workload, prepare: Callable[[], Runs], turns: Turns
    ) -> Iterator[Findings]:
        seconds = 0.0 if self.is_rehearsal else SAMPLING_SECONDS[row.group]
        if row.group == "gemm":
            yield _time_by_threads(prepare, seconds)
            return
        runs, take_turns = prepare(), in_stretches if row.group in SERVED else alternate
        with torch.compiler.set_stance(
            "fail_on_recompile" if row.group == "generate" else "default"
        ):
            taken = take_turns(runs, LEAST_ROUNDS, seconds)
        yield {name: {"seconds": {"wall": statistics.quantiles(taken[name])}} for name in runs}
        if row.group in SERVED:
            at_the_peak = arithmetic.flops_of(workload) / arithmetic.peak_flop_rate()
            yield {x: {"share_of_peak": at_the_peak / statistics.median(taken[x])} for x in runs}
            for name in runs.keys() & {FROZEN_INDUCTOR.name, FROZEN_TRIWELD.name}:
                buffers.release()
                yield {name: {"peak_bytes": peak.peak_of_tensors(runs[name])}}


def precompile_the_header() -> None:
    """Have Inductor compile something. It keeps its header outside its cache."""
    with tempfile.TemporaryDirectory(prefix="triweld-bench-") as caches:
        use_caches(Path(caches))
        Step(Workload(models.softmax, [torch.randn(64, 64)]), INDUCTOR.backend)()


def _time_by_threads(prepare: Callable[[], Runs], seconds: float) -> Findings:
    """Time bare calls on torch's usual number of threads, on two and on one, compiled for each."""
    usual, runs = torch.get_num_threads(), {}
    for count in dict.fromkeys((usual, 2, 1)):
        with _threads(count):
            steps = prepare()
        runs[count] = {name: partial(step.function, *step.inputs) for name, step in steps.items()}
    samples: dict[tuple[str, int], list[float]] = defaultdict(list)
    for count in [*runs] * THREAD_PASSES:
        with _threads(count):
            stretch = alternate(runs[count], LEAST_ROUNDS // THREAD_PASSES, seconds / THREAD_PASSES)
        for name, taken in stretch.items():
            samples[name, count] += taken
    found = {}
    for name in steps:  # those that were right on every count
        by_threads = {str(count): statistics.quantiles(samples[name, count]) for count in runs}
        found[name] = {"seconds": {"wall": by_threads[str(usual)]}, "threads": by_threads}
    return found


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
