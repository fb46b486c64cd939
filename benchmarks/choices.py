"""How well the default mode chooses on this CPU, also when the time model's rates are far off.

Each cell is a whole model's time over that of the best of three plans that time nothing: by the
estimates, all kernels, and all library calls. They run in alternating rounds.
"""

import argparse
import dataclasses
import fnmatch
import os
import statistics
import tempfile
from typing import Any

import torch

import triweld as tw
from benchmarks.devices.cpu.rounds import alternate
from benchmarks.harness.steps import Step
from benchmarks.workloads.cpu_models import MODELS
from triweld.fusion.targets.cpu import this_cpu

GOAL, ROUNDS, SECONDS = 1.05, 15, 4.0
MEMORY, ARITHMETIC = ("bandwidth", "page_rate"), ("matrix_rate", "scalar_rate")
UNTIMED: dict[str, dict[str, Any]] = {
    "estimates": {},
    "kernels": {"gemm": "triton", "convolution": "triton", "attention": "kernel"},
    "library": {"gemm": "library", "convolution": "library", "attention": "library"},
}


def with_wrong_rates() -> dict[str, dict[str, Any]]:
    cpu = this_cpu()

    def scaled(rates: tuple[str, ...], factor: float) -> dict[str, Any]:
        changes: dict[str, Any] = {name: getattr(cpu, name) * factor for name in rates}
        return {"target": dataclasses.replace(cpu, **changes)}

    return {
        "default": {},
        "all x10": scaled(MEMORY + ARITHMETIC, 10),
        "all /10": scaled(MEMORY + ARITHMETIC, 0.1),
        "memory x10": scaled(MEMORY, 10),
        "memory /10": scaled(MEMORY, 0.1),
        "library x10": {"target": dataclasses.replace(cpu, library_speedups=(10.0, 10.0))},
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.choices", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="models, with wildcards")
    patterns = parser.parse_args().names
    if not (names := [x for x in MODELS if any(fnmatch.fnmatch(x, each) for each in patterns)]):
        parser.error(f"there is no such model; there are {', '.join(MODELS)}")
    timed, worst = with_wrong_rates(), 0.0
    sides = {name: options | {"tuning": False} for name, options in UNTIMED.items()} | timed
    print(f"| Model | Best, ms | {' | '.join(sides)} |\n|{'---|' * (len(sides) + 2)}")
    torch.compiler.config.recompile_limit = len(sides)
    with tempfile.TemporaryDirectory() as os.environ["TRIWELD_CACHE_DIR"]:
        for name in names:
            workload = MODELS[name]()
            steps = {
                k: Step(workload, tw.backend, shares=True, options=x) for k, x in sides.items()
            }
            times = {k: statistics.median(x) for k, x in alternate(steps, ROUNDS, SECONDS).items()}
            best = min(times[k] for k in UNTIMED)
            worst = max(worst, *(times[k] / best for k in timed))
            cells = " | ".join(f"{seconds / best:.2f}" for seconds in times.values())
            print(f"| {name} | {best * 1e3:.1f} | {cells} |", flush=True)
    print(f"\nThe default mode takes at most {worst:.2f} of the best's time; goal: {GOAL}.")
    return int(worst > GOAL)


if __name__ == "__main__":
    raise SystemExit(main())
