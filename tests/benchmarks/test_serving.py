"""The serving benchmark runs at tiny sizes, and its goals decide its exit status."""

import pytest
import torch

from benchmarks import serving


@pytest.mark.parametrize(
    ("found", "verdict", "status"), [(1.0, "met", 0), (1.01, "missed", 1), (None, "unmeasured", 0)]
)
def test_only_a_missed_goal_fails_the_run(found, verdict, status, monkeypatch, capsys):
    goals = [serving.Goal("first", found, 1.0), serving.Goal("second", 0, 0)]
    monkeypatch.setitem(serving.PARTS, "call", lambda run, folder: goals)
    assert serving.main(["call"]) == status
    assert f"| {verdict} |\n| second | 0 | 0 | met |" in capsys.readouterr().out


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(serving, "compiled", lambda model, side: torch.zeros_like)
    with pytest.raises(AssertionError, match="not close"):
        serving.main(["call", "--only", "inductor"])


@pytest.mark.sampled(0)
@pytest.mark.parametrize("part", serving.PARTS)
def test_each_part_rehearses(part, native, capsys):
    assert serving.main([part, "--rehearse", "--only", "eager", "--only", "triweld"]) == 0
    figures, _, goals = capsys.readouterr().out.partition("| Goal |")
    assert "eager " in figures and "| rehearsed |" in goals
