import json
import sys

import pytest

from benchmarks import gpu_visit, run
from benchmarks.gpu_visit import ROOT, STEPS
from benchmarks.harness.rows import select
from tests.benchmarks.test_measuring import all_rows


def test_the_steps_keep_their_limits_and_name_what_exists(tmp_path):
    assert max(step.minutes for step in STEPS) < 9 and sum(step.minutes for step in STEPS) <= 25
    assert all((ROOT / path).exists() for path in gpu_visit.TESTS)
    for step in STEPS:
        module, *arguments = gpu_visit.command_for(step, tmp_path, is_rehearsal=False)
        if module == "benchmarks.run":
            assert select(
                list(all_rows().values()), run._parser().parse_intermixed_args(arguments).names
            )


def test_a_visit_survives_a_failure_and_a_hang_and_goes_on_later(tmp_path, monkeypatch, capsys):
    commands = {
        "fine": ["this"],
        "broken": ["no_such_module"],
        "hanging": ["timeit", "import time; time.sleep(60)"],
        "long": ["this"],
    }
    minutes = {"hanging": 0.01, "long": 5}
    steps = [gpu_visit.Step(name, minutes.get(name, 0.5), (), ()) for name in commands]
    monkeypatch.setattr(gpu_visit, "STEPS", steps)
    monkeypatch.setattr(gpu_visit, "command_for", lambda step, *_: commands[step.name])

    def visit(*arguments):
        status = gpu_visit.main(["--rehearse", f"--out={tmp_path}", *arguments])
        found = json.loads((tmp_path / "rehearsal/steps.json").read_bytes())
        return status, [each["outcome"] for each in found.values()]

    assert visit("--minutes=2") == (1, ["passed", "failed", "ran out of time"])
    assert "long         to do" in capsys.readouterr().out
    assert visit() == (1, ["passed", "failed", "ran out of time", "passed"])
    assert "== fine" not in capsys.readouterr().out
    assert sys.executable in (tmp_path / "rehearsal/broken/log.txt").read_text()


def test_an_unknown_step_is_refused(capsys):
    with pytest.raises(SystemExit):
        gpu_visit.main(["test"])
    assert "there is no step named test" in capsys.readouterr().err
