"""Times eager, TorchInductor and Triweld side by side on a GPU, after checking their values.

With no GPU it prints Triweld's plans and times nothing.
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


def print_plans(names: list[str]) -> None:
    print("No GPU was found, so nothing was timed. These are Triweld's plans for an H100.\n")
    print("| Workload | Launches | MB moved | Fallbacks |\n|---|---|---|---|")
    for name in names:
        report = plan(name)
        print(
            f"| {name} | {report.launches} | {report.bytes / 1e6:,.1f} | {len(report.fallbacks)} |",
            flush=True,
        )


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
    if torch.cuda.is_available():
        return 0 if print_times(names) else 1
    print_plans(names)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
