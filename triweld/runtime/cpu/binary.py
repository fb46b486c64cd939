"""From a kernel's Triton source to its C, and on to machine code."""

from __future__ import annotations

import ctypes
import dataclasses
from typing import Any, NamedTuple

from triweld.codegen_c.kernel import CKernel, lower
from triweld.runtime.compilation import stored
from triweld.runtime.cpu.toolchain import Toolchain, shared_sources
from triweld.runtime.loader import load_kernel
from triweld.runtime.plan import KernelSource
from triweld.support import cache
from triweld.support.compat import of_triton

# gcc compares each access with all the others, and finds little: any two pointers may be equal.
MOST_ANALYSED_TENSORS = 48  # in one kernel of a launch
LESS_ALIAS_ANALYSIS = (
    "-fno-tree-pre",
    "-fno-code-hoisting",
    "--param=sccvn-max-alias-queries-per-access=20",
    "--param=dse-max-alias-queries-per-store=20",
)


class CpuBinary(NamedTuple):
    code: CKernel
    library: ctypes.CDLL
    spill_bytes: int = 0

    def excess_over(self, target: object) -> None:
        """Tiles lie in memory, so any size will run."""


def identity(kernel: KernelSource) -> str:
    """Equal for kernels that have the same C, whatever they are called."""
    settings = [(x.type, x.bounds) for x in kernel.parameters], dict(kernel.blocks)
    facts = kernel.most_programs, kernel.has_bf16_dot, shared_sources()
    return cache.key_of("c", kernel.digest, settings, facts)


def lowered(kernel: KernelSource, binaries: dict[str, Any] | None = None) -> CKernel:
    """The kernel as C, which takes no C compiler."""

    def build() -> dict[str, Any]:
        function, types = (
            load_kernel(kernel.module, kernel.name),
            [x.type for x in kernel.parameters],
        )
        text = of_triton.triton_ir(function, types, kernel.blocks)
        ranges = {k: x.bounds for k, x in enumerate(kernel.parameters) if x.bounds}
        return dataclasses.asdict(lower(text, ranges, kernel.most_programs, kernel.has_bf16_dot))

    return CKernel(**stored(identity(kernel), build, {} if binaries is None else binaries))


def compile_kernel(
    kernel: KernelSource, toolchain: Toolchain, binaries: dict[str, Any]
) -> CpuBinary:
    code = lowered(kernel, binaries)
    is_wide = kernel.most_tensors > MOST_ANALYSED_TENSORS and "__clang__" not in toolchain.macros
    return CpuBinary(code, toolchain.library(code.source, LESS_ALIAS_ANALYSIS * is_wide, binaries))
