"""Which trials run on a GPU, in what order and with how much of its memory."""

import contextlib
import functools
import math
import re
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import triweld as tw
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.machine import Machine
from benchmarks.harness.pool import Findings, Job, Pool
from benchmarks.harness.results import Results
from benchmarks.harness.rows import Row
from benchmarks.harness.trials import WHOLE_GROUPS, Trial
from benchmarks.harness.workers import SETBACKS
from benchmarks.reporting import goals, tables

# What a trial holds while it waits, with its CUDA context. One trial at a time runs eager, in the
# share of the device that is left over; eager's FlexAttention needs more than that.
GIGABYTES, GIGABYTES_FOR = 2, {"models": 3, "packed_documents": 12}
CLAIMABLE_SHARE = 0.75
SLOWEST_TO_COMPILE = ("adamw", "resnet50_train")  # a wave lasts as long as its slowest trial
SAVING_SECONDS = 10
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC(ATION)?_FAILED")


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
    return sorted(trials, key=lambda x: (x.contender.tunes, x.row.name not in SLOWEST_TO_COMPILE))


class Schedule:
    """Runs trials in `pool` into `results`. Only a thorough one starts Inductor warm."""

    def __init__(self, pool: Pool, results: Results, is_thorough: bool) -> None:
        self.pool, self.results, self.is_thorough = pool, results, is_thorough
        self._rows = {row.name: row for row in results.rows}
        self._cold: dict[Job, tuple[Trial, Path]] = {}
        self._warm: dict[Job, Trial] = {}

    def run(self, trials: Sequence[Trial], path: Path) -> None:
        """Trials that are there in full are left out, and those that went wrong come last."""
        again = [trial for trial in trials if self._found(trial).keys() & SETBACKS]
        trials = [*(trial for trial in trials if not self._found(trial)), *again]
        done, saved = 0, self._save(path)
        with (
            tempfile.TemporaryDirectory(prefix="triweld-bench-") as folder,
            contextlib.closing(self.pool.run()) as ended,  # its workers end before their caches go
        ):
            self.pool.queue += [self._job(trial, Path(folder)) for trial in trials]
            try:
                for job, found in ended:
                    if job in self._warm:
                        self._note_warm_start(self._warm[job], found)
                    elif self._note_measurement(job, found):
                        done += 1
                        print(f"[{done}/{len(trials)}] {self._progress(job)}", flush=True)
                    if time.monotonic() > saved + SAVING_SECONDS:
                        saved = self._save(path)
            finally:
                self._save(path)
        if self.pool.queue:
            print(f"Time is up after {done} of {len(trials)} trials; --resume goes on.")

    def _found(self, trial: Trial) -> Findings:
        return self._rows[trial.row.name].trials.get(trial.contender.name, {})

    def _job(self, trial: Trial, folder: Path, device_bytes: float | None = None) -> Job:
        row, name = trial.row, trial.contender.name
        # What one contender tunes must not reach another through a cache.
        caches = folder / (f"{name}-{row.name}" if trial.times_compiling else name)
        usual = 1e9 * GIGABYTES_FOR.get(row.name, GIGABYTES_FOR.get(row.group, GIGABYTES))
        job = Job(functools.partial(trial.measure, caches), device_bytes or usual)
        self._cold[job] = trial, caches
        return job

    def _note_measurement(self, job: Job, found: Findings) -> bool:
        """Record what a job found and queue what follows from it. False if it is tried again."""
        trial, caches = self._cold[job]
        self._rows[trial.row.name].trials[trial.contender.name] = found
        if _OUT_OF_MEMORY.search(found.get("traceback", "")) and job.device_bytes < math.inf:
            self.pool.queue.append(self._job(trial, caches / "alone", math.inf))
            return False
        starts_warm = "cold" in found and (
            trial.contender.backend is tw.backend or self.is_thorough
        )
        if starts_warm and not found.keys() & SETBACKS:
            found["unfinished"] = "its warm start has not run"
            warm = Job(functools.partial(trial.start_warm, caches), job.device_bytes)
            self._warm[warm] = trial
            self.pool.queue.appendleft(warm)
        return True

    def _note_warm_start(self, trial: Trial, found: Findings) -> None:
        measured = self._found(trial)
        del measured["unfinished"]
        measured |= found

    def _progress(self, job: Job) -> str:
        trial, _ = self._cold[job]
        cell = tables.time_cell(self._rows[trial.row.name], trial.contender)
        return f"{trial.row.name}, {trial.contender.name}: {cell}"

    def _save(self, path: Path) -> float:
        self.results.save(path, goals.judge(self.results))
        return time.monotonic()
