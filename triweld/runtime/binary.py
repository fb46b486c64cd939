"""Compiling a kernel for a named GPU, on a machine that need not have one."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from triweld.codegen_triton.host import Launch
from triweld.fusion.target import Target
from triweld.graph.sizes import evaluate
from triweld.graph.types import DTYPE_NAMES
from triweld.runtime.interpreter import LOCK
from triweld.runtime.loader import load_kernel

_POINTEES = DTYPE_NAMES | {
    torch.bool: "i1",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Binary:
    """`registers` and `spill_bytes` are for one thread, `shared_bytes` for one program."""

    target: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    ptx: str = field(repr=False)


def compile_for(launch: Launch, target: Target, sizes: Mapping[str, int]) -> Binary:
    """Specialised as a launch on freshly allocated tensors with these sizes would be."""
    kernel, function = launch.kernel, load_kernel(launch.source, launch.name)
    numbers = [evaluate(size, sizes) for size in kernel.sizes]
    types = ["i64" if value.weak else f"*{_POINTEES[value.dtype]}" for value in kernel.tensors]
    types += ["i32" if -(2**31) <= number < 2**31 else "i64" for number in numbers]
    is_aligned = [not value.weak for value in kernel.tensors] + [n % 16 == 0 for n in numbers]
    signature = dict(
        zip(function.arg_names, types + ["constexpr"] * len(kernel.blocks), strict=True)
    )
    hints = {(k,): [["tt.divisibility", 16]] for k, aligned in enumerate(is_aligned) if aligned}
    with LOCK:
        source = triton.compiler.ASTSource(function, signature, kernel.blocks, hints)
        compiled = triton.compile(source, GPUTarget("cuda", target.capability, 32), kernel.options)
    usage = _resource_usage(compiled.asm["cubin"])
    return Binary(
        target.name, usage["REG"], usage["STACK"], compiled.metadata.shared, compiled.asm["ptx"]
    )


def _resource_usage(cubin: bytes) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(file)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(amount) for name, amount in re.findall(r"(REG|STACK):(\d+)", listing)}
