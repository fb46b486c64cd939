"""One contender on one row: compiled beside others, checked, and then measured alone."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.compile_fx  # no compile time includes the import of a compiler
import triton.testing
from torch._inductor.runtime.benchmarking import benchmarker

import triweld as tw
from benchmarks.harness import kernel_times
from benchmarks.harness.contenders import EAGER, TRIWELD, TRIWELD_TUNED, Contender
from benchmarks.harness.machine import Machine, time_steps
from benchmarks.harness.model_check import check_model
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Run, Step, check
from benchmarks.harness.turns import Turns
from benchmarks.workloads.gpu import Workload

CACHE_VARIABLES = ("TRIWELD_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
WHOLE_GROUPS = ("models", "workloads", "attention")  # the others are bare kernels


@dataclass(frozen=True)
class Trial:
    row: Row
    contender: Contender
    machine: Machine
    cuda_graphs: bool

    @property
    def times_compiling(self) -> bool:
        """Whether its first call is timed, for which it needs empty caches."""
        return self.row.group in WHOLE_GROUPS and self.contender.respell is None

    def measure(self, caches: Path, turns: Turns) -> Iterator[dict[str, Any]]:
        try:
            workload = self._workload(caches)
        except ModuleNotFoundError as error:
            yield {"skipped": f"it needs {error.name}"}
            return
        respell = self.contender.respell
        function = workload.function if respell is None else respell(workload)
        if function is None:
            yield {"skipped": "it cannot express this"}
            return
        found = self._tracing(workload, caches, turns)
        machine, step = self.machine, self._step(workload._replace(function=function))
        held = machine.held_bytes()
        if self.contender.backend:
            cold = self._first_call(step, caches, turns)
            found |= {"cold": cold} if self.times_compiling else {}
        with turns.on_the_device(machine.release):
            run = self._steady(step)
            found["relative_error"] = self._check(step, run, workload)
            upstream = sum(x.nbytes for x in step.upstream)
            found["peak_bytes"] = max(machine.peak_bytes(run) - held - upstream, 0)
        with turns.alone(machine.release):
            found["seconds"] = time_steps(run, machine)
            yield found
        # The profiler is slow to start, and slows every launch from then on.
        kernel_times.start_profiler(machine)
        with turns.alone(machine.release):
            profile = kernel_times.record(run, machine)
        yield {"kernels": kernel_times.launches_in(profile, machine)}
        yield self._planned_traffic(workload)

    def start_warm(self, caches: Path, turns: Turns) -> Iterator[dict[str, Any]]:
        """After `measure`, in another process."""
        workload = self._workload(caches)
        step = self._step(workload)
        warm = self._first_call(step, caches, turns)
        with turns.on_the_device(self.machine.release):
            self._check(step, self._steady(step), workload)
        yield {"warm": warm}

    def _workload(self, caches: Path) -> Workload:
        use_caches(caches)
        self.machine.start_libraries()
        torch.manual_seed(0)
        with torch.device(self.machine.device):
            return self.row.build(self.machine.size)

    def _step(self, workload: Workload) -> Step:
        settings: dict[str, Any] = {"mode": self.contender.mode(self.cuda_graphs)}
        if self.contender.backend is tw.backend and self.row.group not in WHOLE_GROUPS:
            settings = {"options": settings | {"gemm": "triton"}}  # or cuBLAS would race itself
        is_model = self.row.group == "models"  # whose check makes its own copies
        step = Step(workload, self.contender.backend, shares=is_model, **settings)
        # Eager's graph reads the inputs where they lie, so the compilers' may too.
        for x in step.tensors if self.cuda_graphs else ():
            torch._dynamo.mark_static_address(x)
        return step

    def _steady(self, step: Step) -> Run:
        """How to call it again and again."""

        def as_new_iteration() -> list[torch.Tensor]:
            torch.compiler.cudagraph_mark_step_begin()
            return step()

        if not self.contender.backend:
            step()  # a graph cannot capture what a first step sets up
        if not self.cuda_graphs:
            return step
        return as_new_iteration if self.contender.backend else self.machine.captured(step)

    def _check(self, step: Step, run: Run, workload: Workload) -> float:
        if self.row.group == "models":
            return check_model(step, run, self.machine.settle)
        return check(step, run, workload, self.machine.settle)

    def _tracing(self, workload: Workload, caches: Path, turns: Turns) -> dict[str, Any]:
        """Eager's trial has the first call of a backend that only traces."""
        if not (self.times_compiling and self.contender == EAGER):
            return {}
        return {"tracing": self._first_call(Step(workload, "aot_eager"), caches, turns)}

    def _first_call(self, step: Step, caches: Path, turns: Turns) -> dict[str, float]:
        """Its seconds leave out the waits for a turn."""
        machine, kernels = self.machine, _compiled_kernels(caches)
        elapsed = torch.cuda.Event.elapsed_time
        # Triweld tunes for so many seconds by the clock, which waiting would use up.
        needs_the_machine = self.contender == TRIWELD_TUNED
        with (
            turns.alone(machine.release) if needs_the_machine else contextlib.nullcontext(),
            tuning_in_turns(turns, machine),
            mock.patch.object(
                torch.cuda.Event, "elapsed_time", autospec=True, side_effect=elapsed
            ) as timing,
        ):
            machine.wait()
            start = time.perf_counter() - turns.waited
            step()
            machine.wait()
            seconds = time.perf_counter() - turns.waited - start
        return {
            "seconds": seconds,
            "kernels_compiled": len(_compiled_kernels(caches) - kernels),
            "timings_taken": timing.call_count,
        }

    def _planned_traffic(self, workload: Workload) -> dict[str, int]:
        """For a workload with no matmul, to set beside the copy bandwidth."""
        if not (self.row.group == "workloads" and self.contender == TRIWELD):
            return {}
        if self.row.work(self.machine.size).flops:
            return {}
        function, inputs, train = workload
        return {"planned_bytes": tw.explain(function, *inputs, train=train).bytes}


@contextlib.contextmanager
def tuning_in_turns(turns: Turns, machine: Machine) -> Iterator[None]:
    """Make a compiler wait for the device before it times a candidate."""

    def in_turn(timer: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(timer)
        def waiting(*args: Any, **kwargs: Any) -> Any:
            with turns.on_the_device(machine.wait):
                return timer(*args, **kwargs)

        return waiting

    with (
        mock.patch.object(benchmarker, "benchmark_gpu", in_turn(benchmarker.benchmark_gpu)),
        mock.patch.object(triton.testing, "do_bench", in_turn(triton.testing.do_bench)),
    ):
        yield


def use_caches(folder: Path) -> None:
    os.environ.update({variable: str(folder / variable) for variable in CACHE_VARIABLES})


def _compiled_kernels(caches: Path) -> set[tuple[Path, int]]:
    """Files show what a compiler's own worker processes made, too."""
    return {(path, path.stat().st_ino) for path in caches.rglob("*.cubin")}
