"""Which trials run, in what order, and with how much of the device's memory."""

import argparse
import contextlib
import math
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness.contenders import Contender
from benchmarks.harness.device import Device, Timer
from benchmarks.harness.pool import Job, Pool
from benchmarks.harness.results import SETBACKS, TROUBLES, Findings, Results
from benchmarks.harness.rows import Row
from benchmarks.harness.trials import Trial
from benchmarks.reporting import tables

# What a trial holds of a GPU while it waits, with its CUDA context. One trial at a time runs eager,
# in the share of the device that is left over; eager's FlexAttention needs more than that.
GIGABYTES, GIGABYTES_FOR = 2, {"models": 3, "packed_documents": 12}
CLAIMABLE_SHARE = 0.75
SLOWEST_TO_COMPILE = ("adamw", "resnet50_train")  # a wave lasts as long as its slowest trial
SAVING_SECONDS = 10
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC(ATION)?_FAILED")


class _Series:
    """A timed trial, with the cold and warm `starts` of its contenders, one after another."""

    def __init__(self, timed: Trial, starts: dict[str, list[str]], device_bytes: float) -> None:
        self.timed, self.starts, self.device_bytes = timed, starts, device_bytes
        self.found: Findings = {each.name: {} for each in timed.contenders}
        self._trials = self._in_order()

    def next_job(self) -> Job | None:
        self._current = next(self._trials, None)
        return self._current and Job(self._current.run, self.device_bytes)

    def note(self, found: dict[str, Any]) -> None:
        """Take in the last job's findings. What has no contender's name holds for all of its."""
        shared = {key: value for key, value in found.items() if key not in self.found}
        for each in (self.timed if "skipped" in shared else self._current).contenders:
            self.found[each.name] |= found.get(each.name, {}) | shared

    def ran_out_of_memory(self) -> bool:
        return any(_OUT_OF_MEMORY.search(x.get("traceback", "")) for x in self.found.values())

    def _in_order(self) -> Iterator[Trial]:
        """A contender that is timed alone has its cold start in the same process."""
        timed, was_timed = self.timed, False
        for each in timed.contenders:
            for start in self.starts[each.name]:
                if each in self._sound():
                    is_timed = start == "cold" and not timed.timer.alternates
                    was_timed |= is_timed
                    yield replace(timed, contenders=(each,), start=start, is_timed=is_timed)
        if self._sound() and not was_timed:
            yield replace(timed, contenders=self._sound())

    def _sound(self) -> tuple[Contender, ...]:
        return tuple(x for x in self.timed.contenders if not self.found[x.name].keys() & TROUBLES)


class Schedule:
    """Runs in `pool` the trials that the command line `asked` for, into `results`."""

    def __init__(
        self, device: Device, timer: Timer, pool: Pool, results: Results, asked: argparse.Namespace
    ) -> None:
        self.device, self.timer, self.pool = device, timer, pool
        self.results, self.asked = results, asked
        self._rows = {row.name: row for row in results.rows}
        self._series: dict[Job, _Series] = {}

    def run(self, rows: Sequence[Row], path: Path) -> None:
        """Trials that `results` has in full are left out, and those it has in part come last."""
        done, saved = 0, self._save(path)
        with (
            tempfile.TemporaryDirectory(prefix="triweld-bench-") as folder,
            contextlib.closing(self.pool.run()) as ended,  # its workers end before their caches go
        ):
            trials = (trial for row in rows for trial in self._timed_trials(row, Path(folder)))
            trials = sorted(filter(self._is_lacking, trials), key=self._rank)
            self.pool.queue += map(self._first_job, trials)
            try:
                for job, found in ended:
                    if self._note(series := self._series.pop(job), found):
                        done += 1
                        line = tables.progress(self._rows[series.timed.row.name], series.found)
                        print(f"[{done}/{len(trials)}] {line}", flush=True)
                    if time.monotonic() > saved + SAVING_SECONDS:
                        saved = self._save(path)
            finally:
                self._save(path)
        if self.pool.queue:
            print(f"Time is up after {done} of {len(trials)} trials; --resume goes on.")

    def _timed_trials(self, row: Row, folder: Path) -> Iterator[Trial]:
        """One for each contender, or one for all of them where they alternate."""
        group, asked = self.device.groups[row.group], self.asked
        sets = [(each,) for each in group.contenders if each.name in asked.only]
        if sets and self.timer.alternates:
            # Their times compare only within one process, so an earlier run's are taken again.
            names = {*asked.only, *self._rows[row.name].trials}
            sets = [tuple(each for each in group.contenders if each.name in names)]
        for contenders in sets:
            # What one trial tunes must not reach another contender, and a cold start needs none.
            own = folder / "-".join([*(x.name for x in contenders), row.name * group.is_whole])
            caches = None if asked.times_only else own
            cuda_graphs = asked.cuda_graphs and group.is_whole
            yield Trial(row, group, contenders, self.timer, caches, cuda_graphs)

    def _starts(self, trial: Trial, contender: Contender) -> list[str]:
        """Which first calls are timed. Only a thorough run starts Inductor warm."""
        if self.asked.times_only or not trial.group.is_whole or contender.respell:
            return []
        starts_warm = contender.backend and (contender.is_ours or self.asked.thorough)
        return ["cold", "warm"] if starts_warm else ["cold"]

    def _is_lacking(self, trial: Trial) -> bool:
        earlier = self._rows[trial.row.name].trials
        for each in (each for each in trial.contenders if each.name in self.asked.only):
            starts, found = self._starts(trial, each), earlier.get(each.name, {}).keys()
            needed = {"seconds", *("peak_bytes" if x == "cold" else x for x in starts)}
            if needed - found or found & SETBACKS:
                return True
        return False

    def _rank(self, trial: Trial) -> tuple[bool, ...]:
        """Tuning takes most of the time, so it comes late."""
        was_tried = any(x.name in self._rows[trial.row.name].trials for x in trial.contenders)
        tunes = any(x.tunes for x in trial.contenders)
        return was_tried, tunes, trial.row.name not in SLOWEST_TO_COMPILE

    def _first_job(self, timed: Trial, device_bytes: float | None = None) -> Job:
        row, starts = timed.row, {x.name: self._starts(timed, x) for x in timed.contenders}
        usual = 1e9 * GIGABYTES_FOR.get(row.name, GIGABYTES_FOR.get(row.group, GIGABYTES))
        series = _Series(timed, starts, device_bytes or usual)
        self._series[job := series.next_job()] = series
        return job

    def _note(self, series: _Series, found: dict[str, Any]) -> bool:
        """Record what a job found, and queue what follows from it. True if nothing does."""
        series.note(found)
        timed = series.timed
        self._rows[timed.row.name].trials |= series.found
        if series.ran_out_of_memory() and series.device_bytes < math.inf:
            afresh = replace(timed, caches=timed.caches and timed.caches / "alone")
            self.pool.queue.append(self._first_job(afresh, math.inf))
            return False
        if job := series.next_job():
            self._series[job] = series
            self.pool.queue.appendleft(job)
        return job is None

    def _save(self, path: Path) -> float:
        self.results.save(path, self.device.judge(self.results))
        return time.monotonic()
