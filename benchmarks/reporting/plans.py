"""What Triweld would launch for each workload. It takes no GPU."""

from collections.abc import Iterable

import triweld as tw
from benchmarks.harness.memory import eager_peak_bytes
from benchmarks.workloads import gpu, layers
from triweld.tools.explain.report import Report


def plan(name: str) -> Report:
    """With every GEMM and convolution as a kernel of Triweld's own."""
    function, inputs, train = gpu.on_meta(name)
    return tw.explain(function, *inputs, train=train, gemm="triton", convolution="triton")


def eager_peak(name: str) -> int | None:
    """None if a dispatch mode cannot follow it."""
    workload = gpu.on_meta(name)
    is_followed = layers.flops_by_formula(workload.function, workload.inputs[0]) is None
    return eager_peak_bytes(workload) if is_followed else None


def meets_goal(name: str, report: Report) -> bool:
    launches, megabytes = gpu.FIGURES[name][1]
    return report.launches <= launches and round(report.bytes / 1e6, 1) <= megabytes


def print_plans(names: Iterable[str]) -> None:
    print("Plans, as launches / MB moved, and peak MB.\n")
    print("| Workload | Triweld | Goal | Inductor | With templates | Peak | Eager's peak |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        report, (inductor, goal) = plan(name), gpu.FIGURES[name]
        ours, templates = (
            (report.launches, report.bytes / 1e6),
            gpu.WITH_TEMPLATES.get(name, inductor),
        )
        plans = ours, goal, inductor, templates
        cells = ["{} / {:,.1f}".format(*each) if each else "not counted" for each in plans]
        cells[1] += "" if meets_goal(name, report) else ", missed"
        cells += [
            "not counted" if peak is None else f"{peak / 1e6:,.1f}"
            for peak in (report.peak_bytes, eager_peak(name))
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()
