"""All that a short stay on a GPU should find out, with the most valuable evidence first.

It runs from a bare checkout. Each step writes under --out, and a later call goes on with the steps
that are not there yet. docs/development.md has the method.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from triweld.support.files import replacing

ROOT = Path(__file__).parent.parent
TESTS = (
    "tests/runtime/cuda/test_real_launches.py",
    "tests/codegen_triton/test_configs.py",
    "tests/codegen_triton/test_matmul.py",
    "tests/fusion/rewrites/test_splitting.py",
    "tests/fusion/grouping/test_beyond_epilogues.py",
    "tests/fusion/attention/test_values.py",
    "tests/graph/test_approximations.py",
    "tests/inference",
    "tests/layers",
)
SHOWN_LINES = 30


class Step(NamedTuple):
    """`rehearsed` stands in for `chosen`, the arguments that decide how much it does."""

    name: str
    minutes: float  # the most that it may take
    chosen: Sequence[str]
    rehearsed: Sequence[str]


def _only(*contenders: str) -> list[str]:
    return [f"--only={name}" for name in contenders]


_ATTENTION = _only("inductor", "triweld", "sdpa", "flex")
STEPS = (
    Step("tests", 4, TESTS, [TESTS[0], "-k", "softmax"]),
    Step("models", 7, ["models"], ["mlp_fp32_train", *_only("triweld")]),
    Step("workloads", 4.5, ["workloads"], ["group_norm_silu", *_only("triweld")]),
    Step("attention", 2.5, ["attention", *_ATTENTION], ["causal_attention", *_only("sdpa")]),
    Step("gemms", 3, ["gemm", "skinny"], ["gemm_768x768x8192_tn"]),
    Step("calibration", 2, ["--device=cuda"], ["--device=cpu"]),
    Step("memory", 2, ["memory", "launch"], ["widen"]),
)


def command_for(step: Step, folder: Path, is_rehearsal: bool) -> list[str]:
    arguments = step.rehearsed if is_rehearsal else step.chosen
    if step.name == "tests":
        cores = len(os.sched_getaffinity(0))
        parallel = [f"-n{cores}"] if importlib.util.find_spec("xdist") and not is_rehearsal else []
        return [
            "pytest",
            "-q",
            "--tb=short",
            "--all-cases",
            f"--junitxml={folder}/junit.xml",
            *parallel,
            *arguments,
        ]
    if step.name == "calibration":
        return ["triweld", "calibrate", *arguments]
    flags = ["--quick", f"--minutes={step.minutes}", f"--out={folder}"]
    flags += ["--resume"] if (folder / "results.json").exists() else []
    return ["benchmarks.run", *flags, *(["--rehearse"] if is_rehearsal else []), *arguments]


def run_step(step: Step, folder: Path, is_rehearsal: bool) -> dict[str, Any]:
    """In a process group of its own, which is ended when its time is up. Its cache is new."""
    folder.mkdir(parents=True, exist_ok=True)
    command, start = command_for(step, folder, is_rehearsal), time.monotonic()
    with (folder / "log.txt").open("w") as log, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TRIWELD_CACHE_DIR": cache}
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=environment,
            start_new_session=True,
        )
        try:
            outcome = "passed" if process.wait(60 * step.minutes) == 0 else "failed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "command": command}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_visit", description=__doc__)
    add, names = parser.add_argument, ", ".join(step.name for step in STEPS)
    add("steps", nargs="*", help=f"run these, done before or not: {names}")
    add("--out", type=Path, default=Path("build/gpu-visit"), help="the folder for the results")
    add("--minutes", type=float, default=25, help="start no step that could end later than this")
    add("--rehearse", action="store_true", help="go through a little of each step on the CPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser, start = _parser(), time.monotonic()
    asked = parser.parse_intermixed_args(arguments)
    if unknown := set(asked.steps) - {step.name for step in STEPS}:
        parser.error(f"there is no step named {min(unknown)}")
    if not (asked.rehearse or importlib.import_module("torch").cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse goes through the steps without one")
    out = asked.out.resolve() / ("rehearsal" if asked.rehearse else "")
    try:
        out.mkdir(parents=True, exist_ok=True)
        done = json.loads(record.read_bytes()) if (record := out / "steps.json").exists() else {}
    except (OSError, ValueError) as error:
        parser.error(f"the results cannot be kept in {out}: {error}")
    for step in (
        x for x in STEPS if (x.name in asked.steps if asked.steps else x.name not in done)
    ):
        if (time.monotonic() - start) / 60 + step.minutes > asked.minutes:
            break
        done[step.name] = run_step(step, out / step.name, asked.rehearse)
        with replacing(record) as draft:
            draft.write_text(json.dumps(done, indent=1), "utf-8")
        lines = (out / step.name / "log.txt").read_text("utf-8", "replace").splitlines()
        print(f"== {step.name}", *lines[-SHOWN_LINES:], sep="\n", flush=True)
    for step in STEPS:
        found = done.get(step.name)
        print(
            f"{step.name:12}", "{outcome} after {seconds} s".format(**found) if found else "to do"
        )
    return int(any(found["outcome"] != "passed" for found in done.values()))


if __name__ == "__main__":
    raise SystemExit(main())
