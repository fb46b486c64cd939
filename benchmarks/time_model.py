"""The time model's estimates, scored against the kernel times that were measured on an H100.

Its coefficients are fitted to every other kernel, and judged on the rest.
"""

import argparse
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.measured import Measurement, on_an_h100
from triweld.fusion.targets.gpu import GPUS, GpuTarget, KernelCosts

TOLERANCE, GOAL = 0.25, 0.8
LONG_SECONDS, WORST_FACTOR = 50e-6, 2
RATES = ("bandwidth", "matrix_rate", "scalar_rate")
PULL = 0.1  # towards the present coefficients, which keeps those that few kernels depend on


class Score(NamedTuple):
    """`share` is that of the time in kernels whose estimates are within the tolerance."""

    share: float
    far_off: list[tuple[Measurement, float]]  # long kernels, each with its estimate over its time


def score(kernels: Sequence[Measurement], gpu: GpuTarget, sees_the_code: bool = True) -> Score:
    ratios = [(x, x.estimate(gpu, sees_the_code) / x.seconds) for x in kernels]
    near = sum(x.seconds * x.count for x, ratio in ratios if abs(ratio - 1) <= TOLERANCE)
    far_off = [
        (x, ratio)
        for x, ratio in ratios
        if x.seconds > LONG_SECONDS and max(ratio, 1 / ratio) > WORST_FACTOR
    ]
    return Score(near / sum(x.seconds * x.count for x in kernels), far_off)


def halves(kernels: Sequence[Measurement], by_workload: bool = False) -> list[list[Measurement]]:
    """The kernels to fit to, and those to judge on."""
    names = sorted({x.workload for x in kernels})
    places = [names.index(x.workload) for x in kernels] if by_workload else range(len(kernels))
    return [[x for x, place in zip(kernels, places) if place % 2 == side] for side in (0, 1)]


def coefficients(gpu: GpuTarget) -> dict[str, float]:
    return {name: getattr(gpu, name) for name in RATES} | dataclasses.asdict(gpu.costs)


def fitted(kernels: Sequence[Measurement], gpu: GpuTarget, only: Sequence[str] = ()) -> GpuTarget:
    """By robust least squares on the logarithms. Long kernels weigh more, up to a point."""
    present = coefficients(gpu)
    names = only or list(present)
    start = np.log([present[name] for name in names])

    def moved(logarithms: np.ndarray) -> GpuTarget:
        values = present | dict(zip(names, np.exp(logarithms).tolist()))
        rates = {name: values.pop(name) for name in RATES}
        return dataclasses.replace(gpu, costs=KernelCosts(**values), **rates)

    def errors(logarithms: np.ndarray) -> list[float]:
        chip = moved(logarithms)
        own = (
            min(math.sqrt(x.seconds / LONG_SECONDS), 2) * math.log(x.estimate(chip) / x.seconds)
            for x in kernels
        )
        return [*own, *PULL * (logarithms - start)]

    return moved(least_squares(errors, start, loss="soft_l1", f_scale=0.15).x)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.time_model", description=__doc__)
    parser.add_argument(
        "--fit",
        nargs="*",
        choices=list(coefficients(GPUS["sm_90"])),
        metavar="NAME",
        help="fit these coefficients anew, or all of them, and print them",
    )
    parser.add_argument("--by-workload", action="store_true", help="halve the workloads instead")
    asked, gpu, measured = parser.parse_args(), GPUS["sm_90"], on_an_h100()
    seen, unseen = halves([x for x in measured if x.code], asked.by_workload)
    if asked.fit is not None:
        gpu = fitted(seen, gpu, asked.fit)
        values = coefficients(gpu)
        print(*(f"{name} = {value:.3g}" for name, value in values.items()), "", sep="\n")
    groups = {
        "The fitted half": (seen, True),
        "The other half": (unseen, True),
        "The other half, from plans alone": (unseen, False),
        "cuBLAS and cuDNN, on aligned operands": ([x for x in measured if not x.code], True),
    }
    print(f"| Kernels | Count | Time within {TOLERANCE:.0%} | Far off |\n|---|---|---|---|")
    for title, (kernels, sees_the_code) in groups.items():
        share, far_off = score(kernels, gpu, sees_the_code)
        print(f"| {title} | {len(kernels)} | {share:.0%} | {len(far_off)} |")
    for kernel, ratio in score([*seen, *unseen], gpu).far_off:
        half = "fitted" if kernel in seen else "other"
        print(f"{kernel.workload}, {kernel.name} ({half} half): {ratio:.2f} of its measured time")
    share, far_off = score(unseen, gpu)
    return int(share < GOAL or bool(far_off))


if __name__ == "__main__":
    raise SystemExit(main())
