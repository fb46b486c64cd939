"""Whole runs, rehearsed on the CPU in this process, and the goals on figures that are made up."""

import collections
import functools
import json
import math
import os
import pickle
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch._inductor.runtime.benchmarking import benchmarker

from benchmarks import run
from benchmarks.devices.gpu import groups
from benchmarks.devices.gpu.device import GPU
from benchmarks.devices.gpu.machine import Machine
from benchmarks.harness import trials
from benchmarks.harness.results import Results, RowResults
from benchmarks.harness.turns import State, Turns
from benchmarks.harness.workers import attempt
from benchmarks.reporting import tables
from benchmarks.workloads import launch_chain
from tests.benchmarks.test_measuring import all_rows

MODES = []


def in_place_of_inductor(module, inputs, mode="default"):
    """On a CPU, Inductor would build C++. This times and caches a kernel, as on a GPU."""
    MODES.append(mode)
    kernel = Path(os.environ["TRITON_CACHE_DIR"], "kernel.cubin")
    kernel.parent.mkdir(parents=True, exist_ok=True)
    if not kernel.exists():
        kernel.touch()
        benchmarker.benchmark_gpu(module)
    return module


def doubling(module, inputs, mode="default"):
    return lambda *args: [y * 2 for y in module(*args)]


class Call(NamedTuple):
    start: str | None
    is_timed: bool
    turns: list[State]
    device_bytes: float


class InThisProcess:
    """In place of the pool. Each job takes 230 seconds by its clock, and every turn is granted."""

    def __init__(self):
        self.jobs, self.calls = 0, []

    def __call__(self, module, log, start, limits):
        self.queue, self.limits = collections.deque(), limits
        return self

    def monotonic(self):
        return 230.0 * self.jobs

    def run(self):
        while self.queue and self.monotonic() < self.limits.deadline:
            job, found, pool = self.queue.popleft(), {}, mock.Mock()
            parts = pickle.loads(pickle.dumps(job.work))(Turns(pool, os.sched_getaffinity(0)))
            found |= attempt(functools.partial(collect, parts, found))
            turns = [call.args[0] for call in pool.send.call_args_list][::2]
            if trial := getattr(job.work, "__self__", None):
                self.calls.append(Call(trial.start, trial.is_timed, turns, job.device_bytes))
            self.jobs += 1
            yield job, found


def collect(parts, found):
    for part in parts:
        found |= part
    return found


def rehearsing(monkeypatch, folder, *flags):
    """A function that runs the benchmark in this process, and gives its status and its findings."""

    def rehearse(*arguments):
        code = run.main([*flags, "--rehearse", "--out", str(folder), *arguments])
        return code, {row.name: row.trials for row in Results.load(folder / "results.json").rows}

    for variable in trials.CACHE_VARIABLES:
        monkeypatch.setenv(variable, str(folder))  # so that it is restored
    rehearse.pool = InThisProcess()
    monkeypatch.setattr(run, "Pool", rehearse.pool)
    monkeypatch.setattr(run, "time", rehearse.pool)
    return rehearse


def replace_backend(monkeypatch, device, name, backend):
    for key, group in device.groups.items():
        new = (
            x._replace(backend=backend) if x.name == name and x.backend else x
            for x in group.contenders
        )
        monkeypatch.setitem(device.groups, key, group._replace(contenders=tuple(new)))


@pytest.fixture
def rehearse(monkeypatch, tmp_path):
    for name in ("inductor", "flex"):
        replace_backend(monkeypatch, GPU, name, in_place_of_inductor)
    replace_backend(monkeypatch, GPU, "inductor-max-autotune", doubling)
    names = (
        "mlp_tf32_train",
        "softmax",
        "capped_window_attention",
        "gemm_768x768x8192_tn",
        "widen",
        "launch_chain",
    )
    monkeypatch.setattr(run, "GPU", GPU._replace(rows=lambda: [all_rows()[x] for x in names]))
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda _: torch.cuda.Event.elapsed_time(0, 0))
    monkeypatch.setattr(launch_chain, "LENGTH", 3)
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 1.0)
    MODES.clear()
    return rehearsing(monkeypatch, tmp_path)


def test_a_run_measures_every_kind_of_row_and_survives_a_wrong_contender(
    rehearse, tmp_path, capsys
):
    code, found = rehearse("softmax", "gemm", "memory", "launch", "--thorough")
    printed, softmax = capsys.readouterr().out, found["softmax"]
    assert code == 1 and "seconds" not in softmax.pop("inductor-max-autotune")
    assert "- softmax, inductor-max-autotune: failed: WrongValues: result 0 errs by" in printed
    assert list(softmax) == ["eager", "inductor", "triweld", "triweld-max-autotune"]
    assert [len(row) for row in found.values()] == [0, 4, 0, 3, 2, 2]
    for trial in (trial for row in found.values() for trial in row.values()):
        assert trial["relative_error"] < 1e-2 and trial["seconds"]["step"][1] > 0
        assert trial["kernels"] and "unfinished" not in trial
    assert [name for name, _ in softmax["eager"]["kernels"]] == ["aten::softmax"]
    for count in ("kernels_compiled", "timings_taken"):
        assert [softmax["inductor"][start][count] for start in ("cold", "warm")] == [1, 0]
    assert softmax["eager"]["tracing"]["seconds"] > 0
    assert softmax["triweld"]["planned_bytes"] == 2 * 2 * 37 * 48
    device, machine = State.WANTS_DEVICE, State.WANTS_MACHINE
    assert [call[:3] for call in rehearse.pool.calls[1:3]] == [
        ("cold", True, [device, device, machine, machine]),  # Inductor tunes, is checked and timed
        ("warm", False, [device]),
    ]
    assert MODES == ["default"] * 2
    assert (tmp_path / "results.md").read_text("utf-8") in printed
    saved = json.loads((tmp_path / "results.json").read_bytes())
    assert {goal["verdict"] for goal in saved["goals"]} == {"unmeasured"}


def test_cuda_graphs_are_on_for_every_contender(rehearse, monkeypatch, tmp_path):
    captured = []
    monkeypatch.setattr(Machine, "captured", lambda self, step: captured.append(1) or step)
    only = [f"--only={name}" for name in ("inductor", "sdpa", "flex")]
    code, found = rehearse("attention", "--cuda-graphs", *only)
    assert code == 0 and MODES == ["reduce-overhead"] * 2
    assert "skipped" in found["capped_window_attention"]["sdpa"]
    assert "warm" not in found["capped_window_attention"]["inductor"]
    rehearse("softmax", "memory", "--cuda-graphs", "--only=eager")
    assert len(captured) == 1  # softmax, but no bare kernel
    assert len(list(tmp_path.glob("results*.json"))) == 2  # the first run's are kept
    assert groups.TRIWELD_TUNED.settings(cuda_graphs=False) == {
        "mode": "max-autotune-no-cudagraphs"
    }


def test_whole_models_come_first_and_nothing_autotunes_unless_asked(rehearse, capsys):
    code, found = rehearse("softmax", "models")
    printed = capsys.readouterr().out
    assert code == 0 and printed.startswith("[1/6] mlp_tf32_train: eager")
    assert printed.index("Whole models") < printed.index("Workloads")
    assert (
        list(found["softmax"]) == list(found["mlp_tf32_train"]) == ["eager", "inductor", "triweld"]
    )
    assert ["warm" in trial for trial in found["mlp_tf32_train"].values()] == [False, False, True]


def test_a_trial_that_runs_out_of_memory_is_tried_once_more_alone(rehearse, monkeypatch):
    errors = iter([torch.OutOfMemoryError(), None, None, *[torch.OutOfMemoryError()] * 2])

    def allocate(machine):
        if error := next(errors):
            raise error

    monkeypatch.setattr(Machine, "start_libraries", allocate)
    code, found = rehearse("memory", "gemm", "--only=eager", "--only=cublas")
    assert code == 0 and "seconds" in found["widen"]["eager"]
    assert [claim for *_, claim in rehearse.pool.calls] == [2e9, 2e9, math.inf]
    code, found = rehearse("memory", "--only=eager")
    assert code == 1 and "OutOfMemoryError" in found["widen"]["eager"]["failed"]


def test_a_quick_run_stops_at_its_deadline_and_can_be_resumed(rehearse, capsys):
    arguments = "--quick", "gemm", "memory", "--only=cublas", "--only=eager"
    _, first = rehearse(*arguments)
    assert "Time is up after 1 of 2 trials" in capsys.readouterr().out and not first["widen"]
    _, second = rehearse(*arguments, "--resume")
    assert second["widen"] and second["gemm_768x768x8192_tn"] == first["gemm_768x768x8192_tn"]
    with pytest.raises(SystemExit):
        rehearse("--resume", "--cuda-graphs")
    assert "was made with other settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmx"], "no row or group is named softmx"),
        (["--resume"], "results.json cannot be resumed"),
        (["--minutes", "nan"], "--minutes is at least 1"),
    ],
)
def test_misuse_is_explained(rehearse, capsys, arguments, message):
    with pytest.raises(SystemExit):
        rehearse(*arguments)
    assert message in capsys.readouterr().err


def test_arguments_for_a_gpu_print_plans_where_there_is_none(rehearse, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run.main(["softmax", "--cuda-graphs"]) == run.main(["--list", "gemm_768x768*"]) == 0
    printed = capsys.readouterr().out
    assert "nothing was timed" in printed and "| met |" not in printed
    assert "| softmax | 1 / 134.2 | 1 / 134.3 | 1 / 134.2 | 1 / 134.2 | 67.1 | 67.1 |" in printed
    assert printed.split()[-5:] == ["gemm_768x768x8192_tn", "9.7", "GFLOP", "26.3", "MB"]


def made_up():
    """Figures that just meet every goal. Triweld takes a millisecond, and a second to compile."""

    def trial(milliseconds, compiling):
        start = {"kernels_compiled": 0, "timings_taken": 0, "seconds": 2 + compiling}
        quartiles = [milliseconds * share for share in (0.99e-3, 1e-3, 1.01e-3)]
        seconds = dict.fromkeys(("step", "host", "device"), quartiles)
        return {"seconds": seconds, "cold": start, "warm": dict(start), "tracing": start}

    figures = {"inductor": (3.01, 1), "inductor-max-autotune": (1.01, 5.1), "triton-jit": (2.1, 0)}
    figures |= {"triweld": (1, 1), "triweld-max-autotune": (1, 1), "cublas": (0.96, 0)}
    rows = [
        RowResults(name, group, 0 if group == "memory" else 10**9, 910 * 10**6)
        for group in GPU.groups
        for name in (f"{group}0", f"{group}1")
    ]
    for row in rows:
        for each in GPU.groups[row.group].contenders:
            row.trials[each.name] = trial(*figures.get(each.name, (1, 0)))
    ceilings = {"bytes_per_second": 1e12, "flops_per_second": 1e14}
    return Results(rows, machine={"name": "made up", "versions": "none"} | ceilings), trial


def test_each_goal_is_met_missed_or_unmeasured_by_its_own_rows():
    def changed(name, contender, new):
        results, trial = made_up()
        row = next(row for row in results.rows if row.name == name)
        row.trials[contender] = new(trial)
        verdicts = ((goal["goal"], goal["verdict"]) for goal in GPU.judge(results))
        return [f"{verdict} {text}" for text, verdict in verdicts if verdict != "met"]

    def tuning_again(trial):
        return trial(1, 1) | {"warm": {"kernels_compiled": 0, "timings_taken": 2}}

    assert changed("gemm0", "triweld", lambda trial: trial(1.01, 1)) == []
    assert changed("gemm0", "triweld", lambda trial: trial(1.1, 1)) == [
        "missed gemm: speed of triweld over cublas"
    ]
    assert changed("gemm0", "cublas", lambda trial: {"failed": "why"}) == [
        "unmeasured gemm: speed of triweld over cublas"
    ]
    assert changed("memory1", "triweld", lambda trial: {"failed": "why"}) == [
        "missed memory: share of the copy bandwidth"
    ]
    assert changed("memory1", "triweld", lambda trial: trial(1.02, 1))[0].startswith("missed")
    assert changed("models0", "inductor", lambda trial: trial(0.96, 1)) == [
        "missed models: speed of triweld over inductor, on the device"
    ]
    assert changed("workloads0", "inductor", lambda trial: trial(0.96, 0.9)) == [
        "missed workloads: speed of triweld over inductor",  # the least, while the mean holds
        "missed cold compile: time of inductor over triweld",
    ]
    (warm,) = changed("workloads1", "triweld-max-autotune", tuning_again)
    assert warm.startswith("missed warm start: triweld-max-autotune")
    (flex,) = changed("attention0", "flex", lambda trial: trial(0.9, 0))
    assert flex == "missed attention: speed of triweld over flex"


def test_the_tables_give_medians_spreads_and_the_distance_from_the_roofline():
    text = tables.render(made_up()[0], GPU)
    times = "1.000 ms ±1.0% | 3.010 ms ±1.0% | 1.000 ms ±1.0%"
    assert f"| models0 | {times} | 1.00 | 3.01 | 3.01 |" in text
    assert "| Geometric mean |  |  |  | 1.00 | 3.01 | 3.01 |" in text
    assert f"| workloads0 | {times} |" in text and "| gemm0 | 960.0 µs ±1.0% |" in text
    assert "| 910.0 | 1.10 |" in text and "| 91% |" in text
    assert "| workloads0 | 0.01 / 2.00 | 1.00 / 3.00 | 1.00 / 3.00 | 5.10 / 7.10 |" in text
    assert text.endswith("| met |")


def test_the_chart_has_a_panel_for_each_group_and_one_for_compiling(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.reporting import chart

    chart.draw(made_up()[0], GPU, tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text("utf-8").count('id="axes_') == len(GPU.groups) + 1
