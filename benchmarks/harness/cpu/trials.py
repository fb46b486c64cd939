"""The jobs that worker processes do for a row. Importing this imports both compilers."""

import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.harness.contenders import INDUCTOR, TRIWELD, Contender
from benchmarks.harness.cpu import peak, timing
from benchmarks.harness.cpu.generation import time_generation
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Step
from benchmarks.harness.trials import use_caches
from benchmarks.workloads import models
from benchmarks.workloads.gpu import Resize, Workload
from benchmarks.workloads.pretrained import Unavailable


@dataclass(frozen=True)
class RowJobs:
    """With no `caches`, the compilers keep their usual ones."""

    row: Row
    size: Resize
    caches: Path | None

    def start_cold(self, contender: Contender) -> dict[str, Any]:
        """The first call and the peak, in a new process. Eager's first call only traces."""
        peak.unmap_freed_blocks()
        workload = self._workload()
        step = Step(workload, contender.backend or "aot_eager", shares=True)
        found: dict[str, Any] = {"cold" if contender.backend else "tracing": first_call(step)}
        if not contender.backend:
            step = Step(workload, shares=True)
        step()
        if contender.name == TRIWELD.name:
            peak.empty_triwelds_pool()
        return found | {"peak_bytes": peak.peak_bytes(step)}

    def start_warm(self, contender: Contender) -> dict[str, Any]:
        """After `start_cold`, in another new process."""
        return {"warm": first_call(Step(self._workload(), contender.backend, shares=True))}

    def time(self, contenders: list[Contender]) -> dict[str, Any]:
        if (group := self.row.group) == "generate":
            return time_generation(self._workload(warms_up=False), contenders)
        workload = self._workload()
        seconds = timing.SAMPLING_SECONDS[group] if self.size is int else 0.0
        if group == "gemm":
            return timing.time_by_threads(workload, contenders, seconds)
        if group == "memory":
            return timing.time_beside_copies(workload, contenders, seconds, self.size)
        return timing.time_steps(workload, contenders, seconds, dynamic=group == "dynamic")

    def _workload(self, warms_up: bool = True) -> Workload:
        if self.caches is not None:
            use_caches(self.caches)
        torch.manual_seed(0)
        workload = self.row.build(self.size)
        if warms_up:  # so that no first call pays for starting torch's libraries
            Step(workload, shares=True)()
        return workload


def prime(caches: Path) -> dict[str, Any]:
    """TorchInductor precompiles its header once for a machine, outside its cache. Let it, here."""
    use_caches(caches)
    Step(Workload(models.softmax, [torch.randn(64, 64)]), INDUCTOR.backend)()
    return {}


def unless_unavailable(job: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return job(*arguments)
    except Unavailable as error:
        return {"skipped": str(error)}


def first_call(step: Step) -> dict[str, float]:
    """A command that builds a shared library counts as one compiled kernel."""
    commands, start_process = [], subprocess.Popen.__init__

    def noting(process: subprocess.Popen, args: Any, *rest: Any, **options: Any) -> None:
        commands.append(args if isinstance(args, list | tuple) else str(args).split())
        start_process(process, args, *rest, **options)

    with mock.patch.object(subprocess.Popen, "__init__", noting):
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "kernels_compiled": sum("-shared" in each for each in commands)}
