"""What compiling a kernel involves on any engine: its signature, and working in parallel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.types import DTYPE_NAMES
from triweld.support.compat import of_triton

T = TypeVar("T")
R = TypeVar("R")
_POINTEES = DTYPE_NAMES | {
    torch.bool: "i1",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_FP8 = {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}


def parameters_of(launch: Launch) -> list[tuple[str, int]]:
    """The Triton type of each argument, and the power of two that always divides it."""
    kernel, specialisation = launch.kernel, launch.specialisation
    pointees = _POINTEES | (_FP8 if specialisation.gpu_with_fp8 else dict.fromkeys(_FP8, "u8"))
    found = [
        ("i64", 1)
        if value.weak
        else (f"*{pointees[value.dtype]}", 1 if value in launch.misaligned else ALIGNMENT)
        for value in launch.tensors
    ]
    for tensor, _, _, box in kernel.descriptors:
        element = "u8" if tensor.dtype == torch.bool else pointees[tensor.dtype]
        found.append((f"{of_triton.DESCRIPTOR}<{element}{list(box)}>", 1))
    for size in kernel.sizes:
        is_narrow = (
            specialisation.smallest(size) >= -(2**31) and specialisation.largest(size) < 2**31
        )
        found.append(("i32" if is_narrow else "i64", specialisation.divisor(size)))
    return found + [("i64", 1)] * len(kernel.streams)


@contextlib.contextmanager
def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> Iterator[Iterator[R]]:
    """The results, in order. Leaving the block drops the work that has not begun.

    Threads will do: Triton's passes, ptxas and the C compiler all run outside Python's lock.
    """
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "triweld")
    try:
        yield pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
