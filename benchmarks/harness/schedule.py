"""Which trials run, in what order and for how long. Results are saved after each."""

import functools
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triweld as tw
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.machine import Machine
from benchmarks.harness.results import Results
from benchmarks.harness.rows import Row
from benchmarks.harness.trials import WHOLE_GROUPS, Trial
from benchmarks.harness.workers import SETBACKS, Workers
from benchmarks.reporting import goals, tables


def trials_for(
    rows: Sequence[Row], names: Collection[str], machine: Machine, cuda_graphs: bool
) -> list[Trial]:
    """Tuning takes most of the time, so it comes last. No bare kernel runs in a CUDA graph."""
    trials = [
        Trial(row, contender, machine, cuda_graphs and row.group in WHOLE_GROUPS)
        for row in rows
        for contender in CONTENDERS[row.group]
        if contender.name in names
    ]
    return sorted(trials, key=lambda trial: trial.contender.tunes)


@dataclass
class Schedule:
    """`deadline` is by `time.monotonic`. A quick one leaves out Inductor's warm starts."""

    workers: Workers
    deadline: float
    trial_seconds: float
    is_quick: bool

    def call(self, job: Callable[[], dict[str, Any]], new: bool = False) -> dict[str, Any]:
        left = max(self.deadline - time.monotonic(), 0)
        return self.workers.call(job, min(left, self.trial_seconds), new)

    def run(self, trials: Sequence[Trial], results: Results, path: Path) -> None:
        """Trials that `results` has in full are left out, and those that went wrong come last."""
        rows = {row.name: row for row in results.rows}

        def earlier(trial: Trial) -> dict[str, Any]:
            return rows[trial.row.name].trials.get(trial.contender.name, {})

        again = [trial for trial in trials if earlier(trial).keys() & SETBACKS]
        trials = [*(trial for trial in trials if not earlier(trial)), *again]
        results.save(path, goals.judge(results))
        with tempfile.TemporaryDirectory(prefix="triweld-bench-") as folder:
            try:
                for done, trial in enumerate(trials):
                    row, name = rows[trial.row.name], trial.contender.name
                    if time.monotonic() >= self.deadline:
                        print(f"Time is up after {done} of {len(trials)} trials; --resume goes on.")
                        return
                    # What one contender tunes must not reach another through a cache.
                    own = f"{name}-{row.name}" if trial.times_compiling else name
                    row.trials[name] = self._attempt(trial, Path(folder, own))
                    results.save(path, goals.judge(results))
                    cell = tables.time_cell(row, trial.contender)
                    print(f"[{done + 1}/{len(trials)}] {row.name}, {name}: {cell}", flush=True)
            finally:
                self.workers.close()  # before their caches go

    def _attempt(self, trial: Trial, caches: Path) -> dict[str, Any]:
        found = self.call(functools.partial(trial.measure, caches), new=trial.times_compiling)
        if "cold" in found and (trial.contender.backend is tw.backend or not self.is_quick):
            found |= self.call(functools.partial(trial.start_warm, caches), new=True)
        return found
