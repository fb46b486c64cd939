"""The C that a CPU runs: each kernel as it is lowered from Triton, and the headers of all."""

from __future__ import annotations

import dataclasses
import functools
import importlib.resources
from pathlib import Path
from typing import Any

from triweld.codegen_c.kernel import CKernel, lower
from triweld.runtime.compilation import stored
from triweld.runtime.loader import load_kernel
from triweld.runtime.plan import KernelSource
from triweld.support import cache
from triweld.support.compat import of_triton

INCLUDE = Path(str(importlib.resources.files("triweld.codegen_c") / "include"))
HEADERS = {file.name: file.read_text("utf-8") for file in sorted(INCLUDE.glob("*.[ch]"))}


def identity(kernel: KernelSource) -> str:
    """Equal for kernels that have the same C, whatever they are called."""
    settings = [(x.type, x.bounds) for x in kernel.parameters], dict(kernel.blocks)
    facts = kernel.most_programs, kernel.has_bf16_dot, _digest_of_the_lowering()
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


@functools.cache
def _digest_of_the_lowering() -> str:
    """A part of each key, so that no cache entry outlives a change to `codegen_c`."""
    return cache.key_of(*(file.read_bytes() for file in sorted(INCLUDE.parent.glob("*.py"))))
