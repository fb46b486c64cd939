"""One contender on one row: compiled, checked and then measured."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.compile_fx  # no compile time includes the import of a compiler

import triweld as tw
from benchmarks.harness.contenders import EAGER, TRIWELD, Contender
from benchmarks.harness.machine import Machine, time_steps
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Run, Step, check
from benchmarks.workloads.gpu import Workload

CACHE_VARIABLES = ("TRIWELD_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
WHOLE_GROUPS = ("workloads", "attention")  # the others are bare kernels


@dataclass(frozen=True)
class Trial:
    row: Row
    contender: Contender
    machine: Machine
    cuda_graphs: bool

    @property
    def times_compiling(self) -> bool:
        """If so, it needs a process that has compiled nothing."""
        return self.row.group in WHOLE_GROUPS and self.contender.respell is None

    def measure(self, caches: Path) -> dict[str, Any]:
        workload = self._workload(caches)
        respell = self.contender.respell
        function = workload.function if respell is None else respell(workload)
        if function is None:
            return {"skipped": "it cannot express this"}
        step = self._step(workload._replace(function=function))
        held = self.machine.held_bytes()
        cold, run = self._first_call(step, caches), self._steady(step)
        found: dict[str, Any] = {"relative_error": check(step, run, workload, self.machine.settle)}
        upstream = sum(x.nbytes for x in step.upstream)
        found["peak_bytes"] = max(self.machine.peak_bytes(run) - held - upstream, 0)
        found["seconds"] = time_steps(run, self.machine)
        if self.times_compiling and self.contender == EAGER:
            found["tracing"] = self._first_call(Step(workload, "aot_eager"), caches)
        elif self.times_compiling:
            found["cold"] = cold
        if self.times_compiling and self.contender == TRIWELD:
            found |= self._planned_traffic()
        return found

    def start_warm(self, caches: Path) -> dict[str, Any]:
        """After `measure`, in another process."""
        workload = self._workload(caches)
        step = self._step(workload)
        warm = self._first_call(step, caches)
        check(step, self._steady(step), workload, self.machine.settle)
        return {"warm": warm}

    def _workload(self, caches: Path) -> Workload:
        use_caches(caches)
        torch.manual_seed(0)
        with torch.device(self.machine.device):
            workload = self.row.build(self.machine.size)
        Step(workload)()  # so that no first call pays for starting the device's libraries
        return workload

    def _step(self, workload: Workload) -> Step:
        settings: dict[str, Any] = {"mode": self.contender.mode(self.cuda_graphs)}
        if self.contender.backend is tw.backend and self.row.group not in WHOLE_GROUPS:
            settings = {"options": settings | {"gemm": "triton"}}  # or cuBLAS would race itself
        step = Step(workload, self.contender.backend, **settings)
        # Eager's graph reads the inputs where they lie, so the compilers' may too.
        for x in step.tensors if self.cuda_graphs else ():
            torch._dynamo.mark_static_address(x)
        return step

    def _steady(self, step: Step) -> Run:
        """How to call it again and again."""

        def as_new_iteration() -> list[torch.Tensor]:
            torch.compiler.cudagraph_mark_step_begin()
            return step()

        if not self.cuda_graphs:
            return step
        return as_new_iteration if self.contender.backend else self.machine.captured(step)

    def _first_call(self, step: Step, caches: Path) -> dict[str, float]:
        kernels, elapsed = _compiled_kernels(caches), torch.cuda.Event.elapsed_time
        with mock.patch.object(
            torch.cuda.Event, "elapsed_time", autospec=True, side_effect=elapsed
        ) as timing:
            self.machine.wait()
            start = time.perf_counter()
            step()
            self.machine.wait()
            seconds = time.perf_counter() - start
        return {
            "seconds": seconds,
            "kernels_compiled": len(_compiled_kernels(caches) - kernels),
            "timings_taken": timing.call_count,
        }

    def _planned_traffic(self) -> dict[str, int]:
        """For a workload with no matmul, to set beside the copy bandwidth."""
        if self.row.work(self.machine.size).flops:
            return {}
        with torch.device("meta"):
            function, inputs, train = self.row.build(self.machine.size)
        return {"planned_bytes": tw.explain(function, *inputs, train=train).bytes}


def use_caches(folder: Path) -> None:
    os.environ.update({variable: str(folder / variable) for variable in CACHE_VARIABLES})


def _compiled_kernels(caches: Path) -> set[tuple[Path, int]]:
    """Files show what a compiler's own worker processes made, too."""
    return {(path, path.stat().st_ino) for path in caches.rglob("*.cubin")}
