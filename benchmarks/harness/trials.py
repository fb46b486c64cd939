"""A trial: what one worker process compiles, checks and measures on one row."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch._inductor.compile_fx  # no compile time includes the import of a compiler

from benchmarks.harness.contenders import EAGER, Contender
from benchmarks.harness.device import Group, Runs, Timer
from benchmarks.harness.results import Findings
from benchmarks.harness.rows import Row
from benchmarks.harness.steps import Run, Step
from benchmarks.harness.turns import Turns
from benchmarks.harness.workers import attempt
from benchmarks.workloads.gpu import Workload
from benchmarks.workloads.pretrained import Unavailable

CACHE_VARIABLES = ("TRIWELD_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@dataclass(frozen=True)
class Trial:
    """With no `caches`, the compilers keep their usual ones.

    `start` is the name under which the first call is recorded: "cold" if the caches are empty, and
    "warm" if a cold trial has filled them.
    """

    row: Row
    group: Group
    contenders: tuple[Contender, ...]
    timer: Timer
    caches: Path | None
    cuda_graphs: bool
    start: Literal["cold", "warm"] | None = None
    is_timed: bool = True

    @property
    def measures_peak(self) -> bool:
        """Whether it measures peak memory, which takes a process with only one contender."""
        return self.start == "cold" or (self.is_timed and not self.timer.alternates)

    def run(self, turns: Turns) -> Iterator[dict[str, Any]]:
        """Yield the findings so far after each stage, or else why the row is "skipped"."""
        with turns.alone(self.timer.release) if self.timer.alternates else contextlib.nullcontext():
            if self.caches is not None:
                use_caches(self.caches)
            torch.manual_seed(0)
            try:
                workload = self.timer.build(self.row, self.measures_peak)
            except (ModuleNotFoundError, Unavailable) as error:
                yield {"skipped": str(error)}
                return
            found: Findings = {each.name: {} for each in self.contenders}
            prepare = partial(self._prepare, workload, found, turns)
            if self.is_timed:
                for part in self.timer.time(self.row, workload, prepare, turns):
                    found |= {name: found[name] | more for name, more in part.items()}
                    yield found
            else:
                prepare()
            yield found

    def _prepare(self, workload: Workload, found: Findings, turns: Turns) -> Runs:
        """Compile and check the contenders, into `found`. It gives those that passed."""
        if self.start == "cold" and self.contenders[0].name == EAGER.name:
            # Eager has the first call of a backend that only traces.
            tracing = self._first_call(Step(workload, "aot_eager"), EAGER, turns)
            found[EAGER.name]["tracing"] = tracing
        # Making a step resets Dynamo, so all are made before any is called.
        sound = (each for each in self.contenders if "failed" not in found[each.name])
        steps = {each: self._step(each, workload) for each in sound}
        runs: dict[str, Run] = {}
        for each, step in steps.items():
            if step is None:
                found[each.name]["skipped"] = "it cannot express this, or is not installed"
            else:
                found[each.name] |= attempt(partial(self._start, each, step, workload, runs, turns))
        return runs

    def _step(self, contender: Contender, workload: Workload) -> Step | None:
        function = contender.respell(workload) if contender.respell else workload.function
        if function is None:
            return None
        step = Step(
            workload._replace(function=function),
            contender.backend,
            shares=not self.group.copies_inputs,
            dynamic=self.group.is_dynamic,
            **contender.settings(self.cuda_graphs),
        )
        # Eager's graph reads the inputs where they lie, so the compilers' may too.
        for x in step.tensors if self.cuda_graphs else ():
            torch._dynamo.mark_static_address(x)
        return step

    def _start(
        self,
        contender: Contender,
        step: Step,
        workload: Workload,
        runs: dict[str, Run],
        turns: Turns,
    ) -> dict[str, Any]:
        """Take one contender from its first call to where it can be timed, and add it to `runs`."""
        timer, found = self.timer, {}
        peak_bytes = timer.peak_meter(step)
        if contender.backend:
            first = self._first_call(step, contender, turns)
            found |= {self.start: first} if self.start else {}
        with turns.on_the_device(timer.release):
            run = timer.steady(step, self.cuda_graphs)
            if contender.is_checked and (self.is_timed or self.start == "warm"):
                error = self.group.check(step, run, workload, timer.settle)
                found |= {"relative_error": error} if self.is_timed else {}
            if self.measures_peak:
                found["peak_bytes"] = peak_bytes(run)
        runs[contender.name] = run
        return found

    def _first_call(self, step: Step, contender: Contender, turns: Turns) -> dict[str, float]:
        """Its seconds leave out the waits for a turn."""
        timer = self.timer
        # Triweld tunes for so many seconds by the clock, which waiting would use up.
        needs_the_machine = contender.is_ours and contender.tunes
        with (
            turns.alone(timer.release) if needs_the_machine else contextlib.nullcontext(),
            timer.compiling(self.caches, turns) as counts,
        ):
            timer.wait()
            start = time.perf_counter() - turns.waited
            step()
            timer.wait()
            seconds = time.perf_counter() - turns.waited - start
        return {"seconds": seconds} | counts


def use_caches(folder: Path) -> None:
    os.environ.update({variable: str(folder / variable) for variable in CACHE_VARIABLES})
