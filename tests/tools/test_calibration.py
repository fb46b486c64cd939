"""Calibration, with made-up times. `make bench-estimates` shows how good real ones are."""

import dataclasses
import functools

import pytest
import torch

import triweld as tw
from triweld.__main__ import main
from triweld.fusion.targets import calibration as records
from triweld.fusion.targets.cpu import this_cpu
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.tools import calibration
from triweld.tools.cli import commands

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_a_rate_is_moved_until_the_estimate_is_the_time():
    cpu, works = this_cpu(), [Work(bytes=1e8), Work(flops=1e8)]
    seconds = sum(map(TimeModel(dataclasses.replace(cpu, bandwidth=7e9)).seconds, works))
    assert calibration._fit(cpu, "bandwidth", works, seconds).bandwidth == pytest.approx(7e9, 1e-2)
    assert calibration._fit(cpu, "page_rate", works, seconds) == cpu


def test_the_command_measures_and_later_plans_use_its_rates(native, monkeypatch, capsys):
    small = functools.partial(calibration.measure_rates, scale=1 / 64)
    monkeypatch.setattr(commands, "measure_rates", small)
    monkeypatch.setattr(calibration, "CPU_ROUNDS", 1)
    assert main(["calibrate", "--device", "cpu"]) == 0
    assert "matrix_rate" in capsys.readouterr().out
    assert tw.explain(torch.exp, torch.ones(9), target="cpu").target.is_calibrated
    torch.set_num_threads(1)
    assert not this_cpu().is_calibrated


def test_recorded_rates_move_estimates_and_the_choice_of_the_library():
    def plan():
        return tw.explain(torch.mm, *torch.empty(2, 512, 512, device="meta"), target="cpu")

    before = plan()
    assert records.record(this_cpu(), {"matrix_rate": before.target.matrix_rate / 4})
    assert plan().estimated_seconds > 3 * before.estimated_seconds
    assert records.record(this_cpu(), {"library_speedups": (1.0, 2.0)})
    assert (before.library_calls, plan().library_calls) == ([], ["blas"])


def test_the_interpreter_is_not_measured(capsys):
    assert main(["calibrate", "--device", "cpu"]) == 2
    assert "interpreted kernels have no speed to measure" in capsys.readouterr().err
