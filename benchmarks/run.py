"""Times eager, TorchInductor and Triweld side by side on a GPU, after checking their values.

It first prints Triweld's plans. With no GPU it times nothing.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.testing
from torch.utils._pytree import tree_leaves, tree_map

import triweld as tw
from benchmarks import workloads
from benchmarks.memory import eager_peak_bytes
from benchmarks.workloads import Workload

BACKENDS: dict[str, Any] = {"eager": None, "inductor": "inductor", "triweld": tw.backend}
MOST_RELATIVE_ERROR = 2e-2  # of a whole tensor's norm; 16-bit rounding alone gives under 1e-2


def plan(name: str) -> tw.Report:
    with torch.device("meta"):
        workload = workloads.build(name)
    return tw.explain(workload.function, *workload.inputs, train=workload.train)


def stepper(workload: Workload, backend: Any, **options: Any) -> Callable[[], list[torch.Tensor]]:
    """One step on a copy of the workload. It gives outputs, inputs and gradients."""
    function, inputs = copy.deepcopy((workload.function, workload.inputs))
    tensors = tree_leaves(inputs)
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    leaves = [x for x in tensors + parameters if x.requires_grad]
    if backend is not None:
        torch.compiler.reset()
        function = torch.compile(function, backend=backend, dynamic=False, **options)
    upstream: list[torch.Tensor] = []

    def step() -> list[torch.Tensor]:
        with torch.set_grad_enabled(workload.train):
            output = function(*inputs)
        if not workload.train:
            return tensors if output is None else [output]
        if not upstream:
            generator = torch.Generator(output.device).manual_seed(0)
            upstream.append(
                torch.empty(output.shape, dtype=output.dtype, device=output.device).normal_(
                    generator=generator
                )
            )
        return [output, *torch.autograd.grad(output, leaves, upstream)]

    return step


def relative_error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    """The worst over the tensors. A NaN on either side makes it NaN."""
    got, want = tree_map(lambda x: x.detach().float(), (got, want))
    errors = [(a - b).norm() / b.norm().clamp_min(1e-30) for a, b in zip(got, want, strict=True)]
    return float(torch.stack(errors).max())


def measure(workload: Workload, timer: Callable[[Callable[[], Any]], float]) -> dict[str, float]:
    """Each backend's time. One whose values are wrong is an error, not a figure."""
    want = stepper(workload, None)()
    times = {}
    for name, backend in BACKENDS.items():
        step = stepper(workload, backend)
        error = relative_error(step(), want)
        if not error <= MOST_RELATIVE_ERROR:
            raise ArithmeticError(f"{name} differs from eager by {error:.1e}")
        times[name] = timer(step)
    return times


def device_milliseconds(step: Callable[[], Any]) -> float:
    return triton.testing.do_bench(step, warmup=50, rep=300, return_mode="median")


def eager_peak(name: str) -> int:
    with torch.device("meta"):
        workload = workloads.build(name)
    return eager_peak_bytes(workload)


def meets_goal(name: str, report: tw.Report) -> bool:
    launches, megabytes = workloads.FIGURES[name][1]
    return report.launches <= launches and round(report.bytes / 1e6, 1) <= megabytes


def print_plans(names: list[str]) -> None:
    print("Plans, as launches / MB moved, and peak MB.\n")
    print(
        "| Workload | Triweld | Goal | Inductor | Peak | Eager's peak |\n|---|---|---|---|---|---|"
    )
    for name in names:
        report, (inductor, goal) = plan(name), workloads.FIGURES[name]
        cells = [
            f"{n} / {mb:,.1f}" for n, mb in ((report.launches, report.bytes / 1e6), goal, inductor)
        ]
        cells[1] += "" if meets_goal(name, report) else ", missed"
        cells += [f"{peak / 1e6:,.1f}" for peak in (report.peak_bytes, eager_peak(name))]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()


def print_times(names: list[str]) -> bool:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("Median milliseconds a step, by device events.\n")
    print("| Workload | Eager | Inductor | Triweld | Inductor / Triweld |\n|---|---|---|---|---|")
    ratios = []
    for name in names:
        with torch.device("cuda"):
            workload = workloads.build(name)
        try:
            times = measure(workload, device_milliseconds)
        except ArithmeticError as error:
            print(f"| {name} | not timed: {error} |", flush=True)
            continue
        ratios.append(times["inductor"] / times["triweld"])
        print(
            f"| {name} | {' | '.join(f'{t:.3f}' for t in times.values())} | {ratios[-1]:.2f} |",
            flush=True,
        )
    if ratios:
        print(f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}")
    return len(ratios) == len(names)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(workloads.NAMES)}")
    names = parser.parse_args(arguments).names or workloads.NAMES
    if unknown := set(names) - set(workloads.NAMES):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    print_plans(names)
    if torch.cuda.is_available():
        return 0 if print_times(names) else 1
    print("No GPU was found, so nothing was timed. The plans are for an H100.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
