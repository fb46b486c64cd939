"""The time model's estimate for each kernel of the CPU benchmark, beside its measured time.

Kernels are timed in the steps of their rows, each from cold caches as on a GPU.
Run `triweld calibrate` first.
"""

import argparse
import statistics
import time
from collections.abc import Hashable

import triweld as tw
from benchmarks.devices.cpu.rows import all_rows
from benchmarks.harness.rows import Row, select
from benchmarks.harness.steps import Step
from triweld.runtime.clock import Lap, timing_launches
from triweld.tools.calibration import cache_flusher

GROUPS = ("workloads", "gemm", "memory")
SECONDS, FEWEST_STEPS = 1.0, 9
TOLERANCE, GOAL = 0.3, 0.9


def measured(row: Row, is_warm: bool) -> dict[Hashable, Lap]:
    """Each distinct kernel with the least of its times. A model's equal layers count once."""
    step = Step(
        row.build(int), tw.backend, shares=True, options={"gemm": "triton", "tuning": False}
    )
    step()
    with timing_launches(before=int if is_warm else cache_flusher()) as laps:
        end, steps = time.perf_counter() + SECONDS, 0
        while steps < FEWEST_STEPS or time.perf_counter() < end:
            step()
            steps += 1
    quickest_last = sorted(laps, key=lambda lap: -lap.seconds)
    return {(x.name, x.launch.estimated_seconds): x for x in quickest_last if x.launch}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("names", nargs="*", default=GROUPS, help="rows, with wildcards, or groups")
    parser.add_argument("--warm", action="store_true", help="leave the caches as the step does")
    asked = parser.parse_args()
    try:
        rows = select(all_rows(), asked.names)
    except LookupError as error:
        parser.error(str(error))
    print("| Row | Kernel | Estimated, µs | Measured, µs | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for row in rows:
        for name, seconds, launch in measured(row, asked.warm).values():
            estimate = launch.estimated_seconds
            ratios.append(estimate / seconds)
            figures = f"{estimate * 1e6:,.1f} | {seconds * 1e6:,.1f} | {ratios[-1]:.2f}"
            print(f"| {row.name} | {name} | {figures} |", flush=True)
    share = statistics.fmean(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
    print(f"\n{share:.0%} of {len(ratios)} kernels are within {TOLERANCE:.0%}; goal: {GOAL:.0%}.")
    return int(share < GOAL)


if __name__ == "__main__":
    raise SystemExit(main())
