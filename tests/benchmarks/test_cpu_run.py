"""Whole runs for a CPU, rehearsed in this process, and their goals on figures that are made up."""

import functools
import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import run
from benchmarks.devices.cpu import goals, peak, timer
from benchmarks.devices.cpu.device import CPU
from benchmarks.harness.results import Results, RowResults
from benchmarks.harness.turns import State
from benchmarks.reporting import tables
from tests.benchmarks.test_run import doubling, rehearsing, replace_backend

GEMM = "gemm_333x777x555_tn"
NAMES = ("softmax", "minilm", GEMM, "widen", "bf16_softmax", "dynamic_softmax")


def building_a_library(module, inputs):
    """In place of a compiler: it runs a command with `-shared` unless its cache has the result."""
    library = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "kernel.so")
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["true", "--version"], check=True, capture_output=True)
    if not library.exists():
        subprocess.run(["true", "-shared"], check=True)
        library.touch()
    return module


def specialising(module, inputs):
    for size in (x for x in inputs if isinstance(x, torch.SymInt)):
        int(size)
    return module


@pytest.fixture
def rehearse(monkeypatch, tmp_path):
    rehearse = rehearsing(monkeypatch, tmp_path, "--cpu")
    rehearse.replace = functools.partial(replace_backend, monkeypatch, CPU)
    rehearse.replace("inductor", "eager")  # Inductor itself would build C++
    monkeypatch.setattr(timer, "precompile_the_header", lambda: None)
    chosen = [row for row in CPU.rows() if row.name in NAMES]
    monkeypatch.setattr(run, "CPU", CPU._replace(rows=lambda: chosen))
    # It would change the allocator of the process that runs the tests.
    monkeypatch.setattr(peak, "unmap_freed_blocks", lambda: None)
    monkeypatch.setattr(timer, "buffers", mock.Mock())
    return rehearse


def test_a_run_measures_every_kind_of_row(rehearse, tmp_path, capsys):
    code, found = rehearse()
    printed = capsys.readouterr().out
    assert code == 0
    assert "- minilm, triweld: skipped: a pretrained model has no small size" in printed
    assert "| minilm | skipped | skipped | skipped |" in printed
    del found["minilm"]
    assert [len(row) for row in found.values()] == [3, 2, 4, 3, 3]
    for row in found.values():
        assert row["triweld"]["relative_error"] < 1e-2
        assert all(len(trial["seconds"]["wall"]) == 3 for trial in row.values())
    assert all("peak_bytes" in trial for trial in found["softmax"].values())
    assert timer.buffers.release.call_count == 3  # before each peak
    assert set(found[GEMM]["triweld"]["threads"]) == {"1", "2"}
    assert torch.get_num_threads() == 1
    starts = [(call.start, call.is_timed) for call in rehearse.pool.calls[:5]]
    assert starts == [*[("cold", False)] * 3, ("warm", False), (None, True)]
    assert all(call.turns == [State.WANTS_MACHINE] for call in rehearse.pool.calls)
    assert rehearse.pool.limits.device_bytes == 0  # so no two trials run at once
    assert (tmp_path / "results.md").read_text("utf-8") in printed
    saved = json.loads((tmp_path / "results.json").read_bytes())
    assert {goal["verdict"] for goal in saved["goals"]} == {"unmeasured"}


def test_libraries_are_counted_in_a_cold_and_a_warm_start(rehearse):
    rehearse.replace("triweld", building_a_library)
    found = rehearse("softmax", "--only=triweld")[1]["softmax"]["triweld"]
    assert [found[start]["kernels_compiled"] for start in ("cold", "warm")] == [1, 0]


def test_times_alone_take_one_job_and_a_wrong_contender_is_not_timed(rehearse, capsys):
    rehearse.replace("inductor", doubling)
    code, found = rehearse("softmax", "--times-only")
    printed = capsys.readouterr().out
    assert code == 1 and [call.start for call in rehearse.pool.calls] == [None]
    assert ["seconds" in trial for trial in found["softmax"].values()] == [True, False, True]
    assert "s ±" in printed and "inductor failed; " in printed and "over eager" in printed
    assert "WrongValues" in printed


def test_a_contender_that_fails_to_start_is_left_out_of_the_rounds(rehearse):
    rehearse.replace("inductor", "no such backend")
    code, found = rehearse("softmax", "--only=eager", "--only=inductor")
    assert code == 1 and ["seconds" in trial for trial in found["softmax"].values()] == [
        True,
        False,
    ]


def test_a_resumed_row_times_its_earlier_contenders_again(rehearse):
    first = rehearse("memory", "--only=clone")[1]["widen"]
    second = rehearse("memory", "--only=eager", "--resume")[1]["widen"]
    assert list(second) == ["clone", "eager"] and second["clone"] != first["clone"]


def test_a_dynamic_row_fails_if_another_size_compiles_again(rehearse):
    rehearse.replace("triweld", specialising)
    code, found = rehearse("dynamic", "--only=triweld")
    assert code == 1 and "recompile" in found["dynamic_softmax"]["triweld"]["failed"]


def test_a_run_stops_at_its_deadline_and_can_be_resumed(rehearse, capsys):
    arguments = "--quick", "--times-only", "gemm", "memory", "--only=torch.mm", "--only=clone"
    _, first = rehearse(*arguments)
    assert "Time is up after 1 of 2 trials" in capsys.readouterr().out and not first["widen"]
    _, second = rehearse(*arguments, "--resume")
    assert second["widen"] and second[GEMM] == first[GEMM]


@pytest.mark.parametrize("argument", ["--plans", "--cuda-graphs", "--only=cublas", "skinny"])
def test_what_is_for_a_gpu_is_refused_beside_cpu(rehearse, capsys, argument):
    with pytest.raises(SystemExit):
        rehearse(argument)
    assert "is for a run on a GPU" in capsys.readouterr().err


def test_without_a_gpu_the_rows_are_the_cpus(rehearse, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run.main(["--list", "gemm"]) == 0
    assert capsys.readouterr().out.split() == ["gemm", GEMM, "0.3", "GFLOP", "3.5", "MB"]


def timed(milliseconds):
    return [milliseconds * share for share in (0.99e-3, 1e-3, 1.01e-3)]


def made_up():
    """Figures that just meet every goal. Triweld takes a millisecond, and a second to compile."""

    def trial(milliseconds, compiling=0, peak_bytes=100e6):
        return {
            "seconds": {"wall": timed(milliseconds)},
            "threads": {"1": timed(1.71), "2": timed(1)},
            "relative_error": 0.0,
            "peak_bytes": peak_bytes,
            "tracing": {"seconds": 2},
            "cold": {"seconds": 2 + compiling, "kernels_compiled": 3},
            "warm": {"seconds": 2, "kernels_compiled": 0},
        }

    figures = {"triweld": (1, 1, 109e6), "inductor": (1.26, 2.1), "eager": (2,)}
    figures |= {"torch.mm": (0.96,), "clone": (0.86,), "copy_": (0.5,)}
    figures |= {"eager-fp32": (2.01,), "triweld-int8": (0.66,)}
    figures |= {"triweld-frozen": (0.5,), "inductor-frozen": (0.7,), "onnxruntime": (0.63,)}
    figures |= {"triweld-program": (0.4,)}
    names = {"workloads": ("softmax", "minilm", "resnet18"), "memory": ("add", "row_sums")}
    names |= {"narrow": ("int8_1", "int8_16")}
    found = [
        RowResults(name, group, 10**8, goals.COPY_BYTES)
        for group in CPU.groups
        for name in names.get(group, [f"{group}0"])
    ]
    for row in found:
        row.trials = {x.name: trial(*figures[x.name]) for x in CPU.groups[row.group].contenders}
    by_name = {row.name: row.trials for row in found}
    by_name["row_sums"]["triweld"] = trial(0.58)
    by_name["families0"]["inductor"] = trial(2.01)
    by_name["lstm0"]["eager"] = trial(2.01)
    for name in names["narrow"]:
        by_name[name]["inductor"] = trial(3.1)
    return Results(found, machine={"name": "made up", "versions": "none"}, on_cpu=True), by_name


SPEED = "workloads: speed of triweld over inductor"


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("resnet18", {"seconds": {"wall": timed(9)}}, ["missed resnet18"]),
        ("images0", {"seconds": {"wall": timed(1.3)}}, ["missed images"]),
        ("families0", {"seconds": {"wall": timed(1.9)}}, ["missed families"] * 2),
        ("lstm0", {"seconds": {"wall": timed(1.1)}}, ["missed lstm"]),
        ("softmax", {"seconds": {"wall": timed(1.1)}}, [f"missed {SPEED}"]),
        ("softmax", {"seconds": {"wall": timed(1.5)}}, [f"missed {SPEED}"] * 2),
        ("minilm", {"seconds": {}, "skipped": "why"}, [f"unmeasured {SPEED}"] * 2),
        ("gemm0", {"seconds": {"wall": timed(1.02)}}, ["missed gemm: speed of triweld"]),
        ("gemm0", {"threads": {"1": timed(1.6), "2": timed(1)}}, ["missed gemm: speed of two"]),
        ("add", {"seconds": {"wall": timed(1.02)}}, ["missed memory"]),
        ("row_sums", {"seconds": {"wall": timed(0.6)}}, ["missed memory"]),
        ("resnet18", {"peak_bytes": 111e6}, ["missed peak memory"]),
        ("softmax", {"cold": {"seconds": 4, "kernels_compiled": 3}}, ["missed cold compile"]),
        ("softmax", {"warm": {"kernels_compiled": 1}}, ["missed warm start"]),
        ("softmax", {"cold": {"seconds": 3, "kernels_compiled": 0}}, ["unmeasured warm start"]),
        ("bf160", {"failed": "why"}, ["missed bf16"]),
        ("dynamic0", {"failed": "why"}, ["missed dynamic"]),
        ("int8_16", {"seconds": {"wall": timed(1.05)}}, ["missed narrow: speed"]),
        ("int8_1", {"seconds": {"wall": timed(1.02)}}, ["missed narrow, one token"]),
        ("generate0", {"seconds": {"wall": timed(1.02)}}, ["missed generate: speed of triweld"]),
        ("generate0", {"seconds": {"wall": timed(0.9)}}, ["missed generate: speed of int8"]),
    ],
)
def test_each_goal_is_met_missed_or_unmeasured_by_its_own_rows(name, change, expected):
    results, by_name = made_up()
    by_name[name]["triweld"] |= change
    unmet = [f"{x['verdict']} {x['goal']}" for x in CPU.judge(results) if x["verdict"] != "met"]
    assert len(unmet) == len(expected) and all(map(str.startswith, unmet, expected)), unmet


@pytest.mark.parametrize(
    ("contenders", "change", "verdicts"),
    [
        (["onnxruntime"], {"seconds": {"wall": timed(0.6)}}, ["missed", "met", "met"]),
        (["inductor-frozen"], {"seconds": {"wall": timed(0.4)}}, ["missed", "missed", "met"]),
        (["triweld-frozen"], {"peak_bytes": 101e6}, ["met", "met", "missed"]),
        (["onnxruntime"], {"seconds": {}, "skipped": "why"}, ["unmeasured"] * 2 + ["met"]),
        (
            ["onnxruntime", "triweld-frozen"],
            {"seconds": {}, "skipped": "why"},
            ["met", "met", "unmeasured"],
        ),
    ],
)
def test_whole_models_are_held_to_the_best_peer(contenders, change, verdicts):
    results, by_name = made_up()
    for name in contenders:
        by_name["models0"][name] |= change
    assert [x["verdict"] for x in CPU.judge(results) if x["goal"].startswith("models")] == verdicts


def test_the_tables_give_times_and_ratios():
    text = tables.render(made_up()[0], CPU)
    assert "| softmax | 2.000 ms ±1.0% | 1.260 ms ±1.0% | 1.000 ms ±1.0% | 2.00 | 1.26 |" in text
    assert "| Geometric mean |  |  |  | 2.00 | 1.26 |" in text
    assert "| 0.96 | 100.0 | 1.71 | 1.71 |" in text and "| 268.4 | 86% | 50% |" in text
    assert "| softmax | 100.0 | 100.0 | 109.0 | 1.09 |" in text
    assert "| 2.10 / 2.00 | 1.00 / 2.00 | 2.00 | 0.48 | 0.73 | 3 | 0 |" in text


def test_the_chart_names_every_workload_that_was_timed(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.reporting import chart

    chart.draw(made_up()[0], CPU, tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text("utf-8")
    assert all(f"<!-- {text} -->" in drawn for text in ("softmax", "resnet18", "1.26", "0.63"))


def test_the_peak_of_tensors_counts_those_that_live_together():
    def step():
        for _ in range(3):
            torch.ones(1000) + torch.ones(1000)

    assert peak.peak_of_tensors(step) == 3 * 4000
