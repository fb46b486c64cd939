"""The host's time for a launch, against a stub driver: no kernel runs, and CUDA's own time is out.

It needs a machine with no GPU. On one with a GPU, `make bench` has the row `launch_chain`.
"""

import functools
import gc
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import triton

import triweld as tw
from benchmarks.harness import stub_driver
from triweld.runtime.loader import execute

LAUNCHES = 64


def microseconds(work: Callable[[], object]) -> float:
    """For one launch: the best of several rounds, in processor time."""
    work()
    return min(timeit.repeat(work, timer=time.process_time, number=50, repeat=9)) / 50e-6 / LAUNCHES


def chain(shape: tuple[int, int], step: Callable[[Any, Any], Any], weights: int = 1) -> tw.Program:
    b = tw.NetBuilder()
    x = b.create_input("bfloat16", shape)
    ys = [b.create_input("bfloat16", (shape[1], shape[1])) for _ in range(weights)]
    return b.build(functools.reduce(step, ys * (LAUNCHES // weights), x))


def compare(title: str, program: tw.Program) -> None:
    """Both sides run the same generated module, allocations included."""
    inputs = [torch.empty(x.shape, dtype=x.dtype) for x in program.inputs]
    compiled = tw.compile(program, fuse=False, tuning=False)
    report = tw.explain(compiled)
    assert report.launches == LAUNCHES
    usual = execute(report.source, {})["run"]
    ours = microseconds(lambda: compiled(*inputs))
    theirs = microseconds(lambda: usual(inputs.copy(), {}, inputs[0].device))
    print(f"| {title} | {theirs:.1f} | {ours:.2f} | {ours / theirs:.2f} |")


def main() -> None:
    print(f"Triton {triton.__version__}; host microseconds a launch, in a chain of {LAUNCHES}\n")
    print("| Kernel | kernel[grid](...) | Triweld | Ratio |\n|---|---|---|---|")
    with stub_driver.installed():
        compare("pointwise, 3 tensors", chain((64, 64), lambda x, y: x * y))
        compare("the same, each with its own weight", chain((64, 64), lambda x, y: x * y, LAUNCHES))
        compare("matmul with 3 TMA descriptors", chain((4096, 1024), lambda x, y: x @ y))
        gc.collect()  # Triton unloads its own kernels through the driver


if __name__ == "__main__":
    main()
