"""Times eager, TorchInductor and Triweld side by side on a GPU, after checking their values.

With no GPU it prints Triweld's plans and times nothing. docs/benchmarks.md has the method.
"""

import argparse
import functools
import importlib.util
import math
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import contenders, tables, workloads
from benchmarks.machine import Gpu, Machine, describe
from benchmarks.plans import print_plans
from benchmarks.results import Results, RowResults
from benchmarks.rows import GROUPS, Row, all_rows, select
from benchmarks.schedule import Schedule, trials_for
from benchmarks.workers import Workers

QUICK_MINUTES = 8
SECONDS_TO_START_AND_FINISH = 30  # imports before the clock starts, and the chart after it stops
TRIAL_SECONDS, QUICK_TRIAL_SECONDS = 900, 90


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add, flag = parser.add_argument, functools.partial(parser.add_argument, action="store_true")
    add("names", nargs="*", help=f"rows, with wildcards, or groups: {', '.join(GROUPS)}")
    flag("--list", help="print the rows, with their arithmetic and bytes")
    flag("--plans", help="print the plans and time nothing, as with no GPU")
    add("--only", action="append", choices=contenders.NAMES, help="a contender; may be repeated")
    flag("--cuda-graphs", help="every contender of a workload runs in a CUDA graph")
    flag("--quick", help=f"end within {QUICK_MINUTES} minutes, with what matters most first")
    add("--minutes", type=float, help="end within this time")
    add("--out", type=Path, default=Path("build/bench"), help="the folder for the results")
    flag("--resume", help="keep the results in that folder, and run what they lack")
    flag("--rehearse", help="go through a run on the CPU at small sizes; its figures mean nothing")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    started, parser = time.monotonic(), _parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    asked = parser.parse_intermixed_args(arguments)
    minutes = (
        asked.minutes if asked.minutes is not None else QUICK_MINUTES if asked.quick else math.inf
    )
    if not minutes >= 1:
        parser.error("--minutes is at least 1")
    machine, rows = Machine() if asked.rehearse else Gpu(), all_rows()
    try:
        chosen = select(rows, asked.names)
        results = _earlier_results(asked) if asked.resume else _no_results(rows, machine, asked)
    except LookupError as error:
        parser.error(str(error))
    if asked.list:
        for row in select(results.rows, asked.names):
            work = f"{row.flops / 1e9:10,.1f} GFLOP{row.bytes / 1e6:10,.1f} MB"
            print(f"{row.group:10}{row.name:32}{work}")
    elif asked.plans or not (asked.rehearse or torch.cuda.is_available()):
        print_plans(row.name for row in chosen if row.name in workloads.NAMES)
        if not asked.plans:
            print(tables.goal_table(results))
            print("\nNo GPU was found, so nothing was timed. The plans are for an H100.")
    else:
        results.commands.append(shlex.join([*parser.prog.split(), *arguments]))
        deadline = started + 60 * minutes - SECONDS_TO_START_AND_FINISH
        return _run(chosen, machine, results, deadline, asked)
    return 0


def _no_results(rows: Sequence[Row], machine: Machine, asked: argparse.Namespace) -> Results:
    counted = [RowResults(row.name, row.group, *row.work(machine.size)[:2]) for row in rows]
    return Results(counted, asked.cuda_graphs, asked.rehearse)


def _earlier_results(asked: argparse.Namespace) -> Results:
    path = asked.out / "results.json"
    try:
        results = Results.load(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LookupError(f"{path} cannot be resumed: {error!r}") from None
    if (results.cuda_graphs, results.is_rehearsal) != (asked.cuda_graphs, asked.rehearse):
        raise LookupError(f"{path} was made with other settings: {results.commands[0]}")
    return results


def _run(
    rows: Sequence[Row],
    machine: Machine,
    results: Results,
    deadline: float,
    asked: argparse.Namespace,
) -> int:
    path = asked.out / "results.json"
    try:
        asked.out.mkdir(parents=True, exist_ok=True)
        if path.exists() and not asked.resume:
            path.rename(path.with_stem(f"results-{path.stat().st_mtime_ns}"))
    except OSError as error:
        raise SystemExit(f"The results cannot go to {asked.out}: {error.strerror}") from None
    # Spare processes import torch beside the one that is timed, so they need cores of their own.
    spares = min(len(os.sched_getaffinity(0)) // 4, 2)
    workers = Workers("benchmarks.trials", asked.out / "workers.log", spares)
    limit = QUICK_TRIAL_SECONDS if asked.quick else TRIAL_SECONDS
    schedule = Schedule(workers, deadline, limit, asked.quick)
    try:
        found = schedule.call(functools.partial(describe, machine))
        if "name" not in found:
            raise SystemExit("The ceilings could not be measured: " + "\n".join(found.values()))
        results.machine = results.machine or found
        if any(results.machine[key] != found[key] for key in ("name", "versions")):
            raise SystemExit("The results to resume are of another card, or of other versions.")
        trials = trials_for(rows, asked.only or contenders.NAMES, machine, asked.cuda_graphs)
        schedule.run(trials, results, path)
    except KeyboardInterrupt:
        if not results.machine:
            raise
        print("Interrupted; --resume goes on.")
    finally:
        workers.close()
    text = tables.render(results)
    (asked.out / "results.md").write_text(text + "\n", "utf-8")
    print(f"\nThe results are in {asked.out}.\n\n{text}", flush=True)
    if importlib.util.find_spec("matplotlib"):
        importlib.import_module("benchmarks.chart").draw(results, asked.out / "chart.png")
    else:
        print("\nThere is no chart: it needs matplotlib.")
    return int(any("failed" in found for row in results.rows for found in row.trials.values()))


if __name__ == "__main__":
    raise SystemExit(main())
