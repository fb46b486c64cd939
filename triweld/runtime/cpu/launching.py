"""Calling a compiled kernel."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from triweld.runtime.cpu.lowering import CKernel
from triweld.runtime.cpu.threads import ENTRY_POINTS
from triweld.runtime.plan import KernelSource
from triweld.support.errors import TriweldError

# The source and the flags of each library that kernels share. The GEMMs are in a `Call`'s order.
_FUSED = ("-ffp-contract=fast",)
GEMM_LIBRARIES = {
    "f32": ('#define REAL_BITS 32\n#include "gemm.c"\n', _FUSED),
    "f64": ('#define REAL_BITS 64\n#include "gemm.c"\n', _FUSED),
    "bf16": ('#include "gemm_bf16.c"\n', _FUSED),
}
LAUNCH_LIBRARY = ('#include "launch.c"\n', ("-pthread",))


def launcher_of(
    kernel: KernelSource, code: CKernel, library: ctypes.CDLL, shared: Callable[..., ctypes.CDLL]
) -> Callable[..., None]:
    """It packs a `Call`, of call.h. ctypes lets go of the GIL while that runs."""
    if not (launching := shared(*LAUNCH_LIBRARY)).keeps_to_ieee():
        hint = "name one in CC that does not add flags such as -ffast-math"
        raise TriweldError("the C compiler builds code with inexact arithmetic", hint=hint)
    run, is_serial = launching.launch, code.is_serial
    gemms = [
        shared(*recipe).multiply if real in code.product_types else None
        for real, recipe in GEMM_LIBRARIES.items()
    ]
    fixed = _address(library.kernel), code.scratch_bytes, *map(_address, gemms + ENTRY_POINTS)
    words = len(fixed) + 2 + len(kernel.parameters)
    pack = functools.partial(struct.Struct(f"{words}q").pack, *fixed)

    def launcher(programs: int, threads: int, *arguments: int) -> None:
        if failure := run(pack(1 if is_serial else threads, programs, *arguments)):
            if failure < 0:
                raise MemoryError(f"there is no scratch memory for the kernel {kernel.name}")
            raise TriweldError(code.messages[failure - 1])

    vars(launcher)["library"] = library  # which keeps it loaded
    return launcher


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
