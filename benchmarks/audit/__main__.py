"""Plan whole models for an H100, compile every kernel, and list those with a mark of slowness."""

import argparse
import fnmatch
from collections.abc import Iterator

import torch
import triton

import triweld as tw
from benchmarks.audit.architectures import CASES, Case
from benchmarks.audit.marks import marks
from benchmarks.workloads import whole_models
from triweld.fusion.targets.time_model import TimeModel
from triweld.runtime.cuda.binary import compile_all, identity
from triweld.tools.explain.report import Report


def planned(case: Case) -> Report:
    torch.compiler.reset()
    workload = whole_models.without_data(case.build, case.on_the_cpu)
    with whole_models.matmul_precision(workload):
        function, inputs, train = workload
        return tw.explain(function, *inputs, train=train, dynamic=case.dynamic, target="sm_90")


def findings(report: Report) -> Iterator[str]:
    """Each mark on a distinct kernel of the plan."""
    kernels = {identity(x._launch.source): x for x in reversed(report.kernels)}.values()
    binaries = compile_all([x._launch.source for x in kernels])
    for kernel, binary in zip(kernels, binaries):
        launch = kernel._launch
        model = TimeModel(report.target, kernel._sizes, launch.specialisation.tf32)
        yield from (f"{kernel.name} {mark}" for mark in marks(launch, binary, model))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="models, with wildcards")
    patterns, marked = parser.parse_args().names, []
    if unknown := [x for x in patterns if not fnmatch.filter(CASES, x)]:
        parser.error(f"no model is called {unknown[0]}; there are {', '.join(CASES)}")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, x) for x in patterns)]
    for name in names:
        report = planned(CASES[name])
        found = list(findings(report))
        marked += [name] * bool(found)
        print(
            f"{name}, {len(report.kernels)} kernels:",
            *found or ["no marks"],
            sep="\n  ",
            flush=True,
        )
    print(f"On Triton {triton.__version__}, {len(marked)} of {len(names)} have marks:", *marked)
    return int(bool(marked))


if __name__ == "__main__":
    raise SystemExit(main())
