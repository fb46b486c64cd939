"""Times eager, TorchInductor and Triweld side by side, after checking their values.

It times the GPU if there is one, and otherwise the CPU. docs/development.md has the method.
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
from typing import Any
from unittest import mock

import torch

from benchmarks.devices.cpu.device import CPU
from benchmarks.devices.gpu.device import GPU
from benchmarks.harness.contenders import INDUCTOR
from benchmarks.harness.device import Device
from benchmarks.harness.pool import Job, Limits, Pool
from benchmarks.harness.results import Results, RowResults
from benchmarks.harness.rows import Row, select
from benchmarks.harness.schedule import CLAIMABLE_SHARE, Schedule
from benchmarks.reporting import tables
from benchmarks.reporting.plans import print_plans
from benchmarks.workloads import gpu

QUICK_MINUTES = 8
SECONDS_TO_START_AND_FINISH = 30  # imports before the clock starts, and the chart after it stops
TRIAL_SECONDS, QUICK_TRIAL_SECONDS = 900, 180


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add, flag = parser.add_argument, functools.partial(parser.add_argument, action="store_true")
    groups = ", ".join(dict.fromkeys([*GPU.groups, *CPU.groups]))
    names = list(GPU.contenders() | CPU.contenders())
    add("names", nargs="*", help=f"rows, with wildcards, or groups: {groups}")
    flag("--list", help="print the rows, with their arithmetic and bytes")
    flag("--plans", help="print the plans for an H100, and time nothing")
    flag("--cpu", help="time the CPU, also on a machine with a GPU")
    flag("--times-only", help="time the CPU's steps alone: no compile times or workloads' peaks")
    add("--only", action="append", choices=names, help="a contender; may be repeated")
    flag("--cuda-graphs", help="every contender of a workload runs in a CUDA graph")
    flag("--thorough", help="on a GPU, also time max-autotune and Inductor's warm starts")
    flag("--quick", help=f"end within {QUICK_MINUTES} minutes, with what matters most first")
    add("--minutes", type=float, help="end within this time")
    add("--out", type=Path, help="the folder for the results: by default, one under build/")
    flag("--resume", help="keep the results in that folder, and run what they lack")
    flag("--rehearse", help="go through the GPU's run, or --cpu's, on the CPU at small sizes")
    return parser


def _settle(asked: argparse.Namespace) -> None:
    """Decide the device, the folder and the time limit, and refuse what does not fit them."""
    if asked.minutes is None:
        asked.minutes = QUICK_MINUTES if asked.quick else math.inf
    if not asked.minutes >= 1:
        raise LookupError("--minutes is at least 1")
    asked.out = asked.out or Path("build/bench-times" if asked.times_only else "build/bench")
    asked.cpu = asked.cpu or asked.times_only
    for_a_gpu = _first_for_a_gpu(asked)
    if asked.cpu and for_a_gpu:
        raise LookupError(f"{for_a_gpu} is for a run on a GPU, and this one is on a CPU")
    asked.cpu = asked.cpu or not (for_a_gpu or asked.rehearse or torch.cuda.is_available())
    known = _device(asked).contenders()
    asked.only = asked.only or [name for name, x in known.items() if asked.thorough or not x.tunes]
    if misfits := [name for name in asked.only if name not in known]:
        raise LookupError(f"--only {misfits[0]} is for a run on a CPU, and this one is on a GPU")


def _device(asked: argparse.Namespace) -> Device:
    return CPU if asked.cpu else GPU


def _first_for_a_gpu(asked: argparse.Namespace) -> str | None:
    """An argument that has a meaning on a GPU, and none on a CPU."""
    flags = {
        "--plans": asked.plans,
        "--cuda-graphs": asked.cuda_graphs,
        "--thorough": asked.thorough,
    }
    found = [flag for flag, is_given in flags.items() if is_given]
    found += [f"--only {name}" for name in asked.only or () if name not in CPU.contenders()]
    rows = CPU.rows()
    strange = [name for name in asked.names if not any(row.matches(name) for row in rows)]
    found += [name for name in strange if any(row.matches(name) for row in GPU.rows())]
    return next(iter(found), None)


def main(arguments: Sequence[str] | None = None) -> int:
    started, parser = time.monotonic(), _parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    asked = parser.parse_intermixed_args(arguments)
    try:
        _settle(asked)
        rows = _device(asked).rows()
        chosen = select(rows, asked.names)
        results = _earlier_results(asked) if asked.resume else _no_results(rows, asked)
    except LookupError as error:
        parser.error(str(error))
    if asked.list:
        listed = {row.name for row in chosen}
        for row in (row for row in results.rows if row.name in listed):
            work = f"{row.flops / 1e9:10,.1f} GFLOP{row.bytes / 1e6:10,.1f} MB"
            print(f"{row.group:10}{row.name:36}{work if row.bytes else ''}".rstrip())
    elif asked.plans or not (asked.cpu or asked.rehearse or torch.cuda.is_available()):
        print_plans(row.name for row in chosen if row.name in gpu.NAMES)
        if not asked.plans:
            print(tables.goal_table(results, GPU))
            print("\nThese arguments are for a GPU and none was found, so nothing was timed.")
            print("The plans are for an H100.")
    else:
        results.commands.append(shlex.join([*parser.prog.split(), *arguments]))
        deadline = started + 60 * asked.minutes - SECONDS_TO_START_AND_FINISH
        return _run(chosen, results, deadline, asked)
    return 0


def _no_results(rows: Sequence[Row], asked: argparse.Namespace) -> Results:
    size = _device(asked).timer(asked.rehearse).size
    counted = [RowResults(row.name, row.group, *row.work(size)[:2]) for row in rows]
    return Results(counted, asked.cuda_graphs, asked.rehearse, on_cpu=asked.cpu)


def _earlier_results(asked: argparse.Namespace) -> Results:
    path = asked.out / "results.json"
    try:
        results = Results.load(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LookupError(f"{path} cannot be resumed: {error!r}") from None
    settings = results.cuda_graphs, results.is_rehearsal, results.on_cpu
    if settings != (asked.cuda_graphs, asked.rehearse, asked.cpu):
        raise LookupError(f"{path} was made with other settings: {results.commands[0]}")
    return results


def _run(rows: Sequence[Row], results: Results, deadline: float, asked: argparse.Namespace) -> int:
    path = asked.out / "results.json"
    try:
        asked.out.mkdir(parents=True, exist_ok=True)
        if path.exists() and not asked.resume:
            path.rename(path.with_stem(f"results-{path.stat().st_mtime_ns}"))
    except OSError as error:
        raise SystemExit(f"The results cannot go to {asked.out}: {error.strerror}") from None
    try:
        _measure(rows, results, deadline, asked)
    except KeyboardInterrupt:
        if not results.machine:
            raise
        print("Interrupted; --resume goes on.")
    text = tables.render(results, _device(asked))
    (asked.out / "results.md").write_text(text + "\n", "utf-8")
    print(f"\nThe results are in {asked.out}.\n\n{text}", flush=True)
    _draw(results, _device(asked), asked.out / "chart.png")
    return int(any("failed" in found for row in results.rows for found in row.trials.values()))


def _draw(results: Results, device: Device, path: Path) -> None:
    if importlib.util.find_spec("matplotlib"):
        importlib.import_module("benchmarks.reporting.chart").draw(results, device, path)
    else:
        print("\nThere is no chart: it needs matplotlib.")


def _measure(
    rows: Sequence[Row], results: Results, deadline: float, asked: argparse.Namespace
) -> None:
    device = _device(asked)
    timer = device.timer(asked.rehearse)
    limit = QUICK_TRIAL_SECONDS if asked.quick else TRIAL_SECONDS
    names = {each.name for row in rows for each in device.groups[row.group].contenders}
    runs_inductor = INDUCTOR.name in names.intersection(asked.only)
    limits = Limits(sorted(os.sched_getaffinity(0)), math.inf, limit, deadline)
    with mock.patch.dict(os.environ, timer.environment(runs_inductor)):
        describing = Job(functools.partial(timer.describe, runs_inductor))
        pool, found = _working_pool(describing, limits, asked.out / "workers.log")
        _note_the_machine(results, found)
        pool.limits = limits._replace(device_bytes=CLAIMABLE_SHARE * found["free_bytes"])
        Schedule(device, timer, pool, results, asked).run(rows, asked.out / "results.json")


def _working_pool(describing: Job, limits: Limits, log: Path) -> tuple[Pool, dict[str, Any]]:
    """A pool whose workers can use the device, and what the first of them found out about it."""
    found = {"unfinished": "the run's time was up"}
    # Forks start at once, but cannot use CUDA if an import has started it in their parent.
    for start, module in (("forkserver", "preload"), ("spawn", "trials")):
        pool = Pool(f"benchmarks.harness.{module}", log, start, limits)
        pool.queue.append(describing)
        found = next((x for _, x in list(pool.run())), found)
        if "name" in found:
            return pool, found
        print(f"A worker from {start} could not use the device: {next(iter(found.values()))}")
    raise SystemExit("No worker could use the device: " + "\n".join(found.values()))


def _note_the_machine(results: Results, found: dict[str, Any]) -> None:
    results.machine = results.machine or found
    if any(results.machine[key] != found[key] for key in ("name", "versions")):
        raise SystemExit("The results to resume are of another machine, or of other versions.")


if __name__ == "__main__":
    raise SystemExit(main())
