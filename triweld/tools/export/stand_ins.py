"""What an exported module has in place of the modules that need more than torch."""

import hashlib
import types
from collections.abc import Iterable, Mapping
from typing import Any

from triweld.runtime.plan import KernelSource

CKernel = types.SimpleNamespace  # for `cpu.lowering`


def with_progress(items: Iterable[Any], title: str, total: int) -> Iterable[Any]:
    """For `support.progress`: there is no bar."""
    return items


def let_go(namespace: Mapping[str, Any]) -> None:
    """For `of_triton`, on a CPU: there are no Triton kernels to forget."""


def identity(kernel: KernelSource) -> str:
    """For `cpu.lowering`: the key of a kernel's C, under any release of torch."""
    return hashlib.sha256(ascii(kernel).encode()).hexdigest()


def lowered(kernel: KernelSource, binaries: Mapping[str, Any]) -> CKernel:
    """For `cpu.lowering`: the kernel's C, which was written when it was exported."""
    return CKernel(**binaries[identity(kernel)])
