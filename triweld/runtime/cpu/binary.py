"""From a launch's Triton source to its C, and on to machine code."""

from __future__ import annotations

import ctypes
import dataclasses
from dataclasses import dataclass

from triweld.codegen_c.kernel import CKernel, lower
from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.target import Target
from triweld.runtime.compilation import parameters_of
from triweld.runtime.cpu.launching import Signature
from triweld.runtime.cpu.toolchain import Toolchain, shared_sources
from triweld.runtime.loader import load_kernel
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


@dataclass(frozen=True)
class CpuBinary:
    kernel: CKernel
    library: ctypes.CDLL

    def fits(self, target: Target) -> bool:
        """Tiles lie in memory, so any size will run."""
        return True


def identity(launch: Launch) -> str:
    """Equal for launches that have the same C, whatever their kernels are called."""
    kernel = launch.kernel
    lowered = kernel.code, _types(launch), kernel.blocks, _ranges(launch), _most_programs(launch)
    return cache.key_of("c", lowered, has_bf16_dot(launch), shared_sources())


def lowered(launch: Launch) -> CKernel:
    """It needs no C compiler."""
    if (entry := cache.read(key := identity(launch))) is not None:
        return CKernel(**entry)
    function = load_kernel(launch.source, launch.name)
    text = of_triton.triton_ir(function, _types(launch), launch.kernel.blocks)
    kernel = lower(text, _ranges(launch), _most_programs(launch), has_bf16_dot(launch))
    cache.write(key, dataclasses.asdict(kernel))
    return kernel


def compile_launch(launch: Launch, toolchain: Toolchain) -> CpuBinary:
    kernel = lowered(launch)
    widest = max(len(x.body.inputs) + len(x.body.outputs) for x in launch.kernel.schedules)
    is_wide = widest > MOST_ANALYSED_TENSORS and "__clang__" not in toolchain.macros
    return CpuBinary(kernel, toolchain.library(kernel.source, LESS_ALIAS_ANALYSIS * is_wide))


def signature_of(launch: Launch, kernel: CKernel) -> Signature:
    facts = kernel.scratch_bytes, kernel.is_serial, kernel.product_types, kernel.messages
    return Signature(launch.name, len(parameters_of(launch)), *facts)


def has_bf16_dot(launch: Launch) -> bool:
    return isinstance(cpu := launch.specialisation.target, CpuTarget) and cpu.has_bf16_dot


def _types(launch: Launch) -> list[str]:
    return [type for type, _ in parameters_of(launch)]


def _ranges(launch: Launch) -> dict[int, tuple[int, int]]:
    specialisation, sizes = (
        launch.specialisation,
        enumerate(launch.kernel.sizes, len(launch.tensors)),
    )
    return {k: (specialisation.smallest(size), specialisation.largest(size)) for k, size in sizes}


def _most_programs(launch: Launch) -> int:
    return launch.specialisation.largest(launch.kernel.programs)
