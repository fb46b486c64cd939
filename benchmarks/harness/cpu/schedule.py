"""Which rows run on a CPU, and in which processes. Results are saved after each row."""

import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.contenders import INDUCTOR, TRIWELD, Contender
from benchmarks.harness.cpu.contenders import CONTENDERS
from benchmarks.harness.cpu.timing import Trials
from benchmarks.harness.cpu.trials import RowJobs, prime, unless_unavailable
from benchmarks.harness.results import Results, RowResults
from benchmarks.harness.rows import Row
from benchmarks.harness.workers import Workers
from benchmarks.reporting.cpu import goals, tables
from benchmarks.reporting.tables import TROUBLES
from benchmarks.workloads.gpu import Resize


@dataclass
class Schedule:
    """`names` are the chosen contenders. `deadline` is by `time.monotonic`."""

    workers: Workers
    deadline: float
    job_seconds: float
    size: Resize
    names: Collection[str]
    times_only: bool

    def run(self, rows: Sequence[Row], results: Results, path: Path) -> None:
        """Rows that `results` has in full are left out, and those that it has in part come last."""
        found = {row.name: row for row in results.rows}
        rows = [row for row in rows if self._is_lacking(found[row.name])]
        rows.sort(key=lambda row: bool(found[row.name].trials))
        results.save(path, goals.judge(results))
        with tempfile.TemporaryDirectory(prefix="triweld-bench-") as folder:
            try:
                if INDUCTOR.name in self.names and any(self._times_starts(x.group) for x in rows):
                    self._call(prime, Path(folder, "priming"), new=True)
                for done, row in enumerate(rows):
                    if time.monotonic() >= self.deadline:
                        print(f"Time is up after {done} of {len(rows)} rows; --resume goes on.")
                        return
                    measured = found[row.name]
                    measured.trials = self._measure(row, measured.trials, Path(folder))
                    results.save(path, goals.judge(results))
                    print(f"[{done + 1}/{len(rows)}] {tables.progress(measured)}", flush=True)
            finally:
                self.workers.close()  # before their caches go

    def _times_starts(self, group: str) -> bool:
        return group == "workloads" and not self.times_only

    def _is_lacking(self, row: RowResults) -> bool:
        needed = ["seconds", "peak_bytes"] if self._times_starts(row.group) else ["seconds"]
        chosen = [each for each in CONTENDERS[row.group] if each.name in self.names]
        return any(row.get(each, key) is None for each in chosen for key in needed)

    def _measure(self, row: Row, earlier: Collection[str], folder: Path) -> Trials:
        """Times compare only within one process, so the `earlier` contenders run again too."""
        contenders = [
            each for each in CONTENDERS[row.group] if each.name in {*self.names, *earlier}
        ]
        trials: Trials = {each.name: {} for each in contenders}
        times_starts = self._times_starts(row.group)
        caches = folder / (row.name if times_starts else "other-rows")
        jobs = RowJobs(row, self.size, None if self.times_only else caches)
        for each in contenders if times_starts else ():
            trials[each.name] = started = self._start(jobs, each)
            if "skipped" in started:
                self.workers.close()  # or the next row might be timed in that process
                return dict.fromkeys(trials, started)
        if sound := [each for each in contenders if not trials[each.name].keys() & TROUBLES]:
            # A process that has measured a peak allocates slowly, so it times no step.
            timed = self._call(jobs.time, sound, new=times_starts)
            for each in sound:
                trials[each.name] |= timed if timed.keys() & TROUBLES else timed[each.name]
        return trials

    def _start(self, jobs: RowJobs, contender: Contender) -> dict[str, Any]:
        found = self._call(jobs.start_cold, contender, new=True)
        if "cold" in found and contender.name == TRIWELD.name:
            found |= self._call(jobs.start_warm, contender, new=True)
        return found

    def _call(self, job: Callable[..., dict[str, Any]], argument: Any, new: bool) -> dict[str, Any]:
        seconds = min(max(self.deadline - time.monotonic(), 0), self.job_seconds)
        return self.workers.call(partial(unless_unavailable, job, argument), seconds, new)
