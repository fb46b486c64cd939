"""A kernel's C as machine code."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from triweld.runtime.cpu.lowering import CKernel, lowered
from triweld.runtime.cpu.toolchain import Toolchain
from triweld.runtime.plan import KernelSource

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


def compile_kernel(
    kernel: KernelSource, toolchain: Toolchain, binaries: dict[str, Any]
) -> CpuBinary:
    code = lowered(kernel, binaries)
    is_wide = kernel.most_tensors > MOST_ANALYSED_TENSORS and "__clang__" not in toolchain.macros
    return CpuBinary(code, toolchain.library(code.source, LESS_ALIAS_ANALYSIS * is_wide, binaries))
