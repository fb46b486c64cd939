"""Calling compiled kernels."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from triweld.runtime.cpu.binary import CpuBinary
from triweld.runtime.cpu.threads import ENTRY_POINTS
from triweld.runtime.plan import Plan
from triweld.runtime.runs import Run
from triweld.support.errors import TriweldError

# The source and the flags of each library that kernels share. The GEMMs are in a `Call`'s order.
_FUSED = ("-ffp-contract=fast",)
GEMM_LIBRARIES = {
    "f32": ('#define REAL_BITS 32\n#include "gemm.c"\n', _FUSED),
    "f64": ('#define REAL_BITS 64\n#include "gemm.c"\n', _FUSED),
    "bf16": ('#define REAL_BITS 16\n#include "gemm_narrow.c"\n', _FUSED),
    "i8": ('#define REAL_BITS 8\n#include "gemm_narrow.c"\n', ()),
}
LAUNCH_LIBRARY = ('#include "launch.c"\n', ("-pthread",))


def launchers_of(
    plan: Plan, binaries: Sequence[CpuBinary], shared: Callable[..., ctypes.CDLL]
) -> Callable[[Run], Callable[..., None]]:
    """What makes each run's launcher. ctypes lets go of the GIL while the kernels run."""
    if not (launching := shared(*LAUNCH_LIBRARY)).keeps_to_ieee():
        hint = "name one in CC that does not add flags such as -ffast-math"
        raise TriweldError("the C compiler builds code with inexact arithmetic", hint=hint)
    (native := launching.launch).restype = ctypes.c_int64
    heads = [_head(binary, shared) for binary in binaries]

    def launcher_of(run: Run) -> Callable[..., None]:
        table = run.table(lambda launch: [launch.is_repeated, *heads[launch.kernel]])
        pack = struct.Struct(f"8x{len(run.frame)}q").pack

        def launcher(*frame: int) -> None:
            if failure := native(table, pack(*frame)):
                kernel, check = run.launches[failure >> 32].kernel, ctypes.c_int32(failure).value
                if check < 0:
                    name = plan.kernels[kernel].name
                    raise MemoryError(f"there is no scratch memory for the kernel {name}")
                raise TriweldError(binaries[kernel].code.messages[check - 1])

        return launcher  # it holds the binaries, and so keeps them loaded

    return launcher_of


def _head(binary: CpuBinary, shared: Callable[..., ctypes.CDLL]) -> list[int]:
    """Whether the kernel is serial, and the fields of its `Call` that never change."""
    code = binary.code
    gemms = [
        shared(*recipe).multiply if real in code.product_types else None
        for real, recipe in GEMM_LIBRARIES.items()
    ]
    functions = map(_address, gemms + ENTRY_POINTS)
    return [code.is_serial, _address(binary.library.kernel), code.scratch_bytes, *functions]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
