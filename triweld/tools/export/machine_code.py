"""Building an exported module's C ahead, for named CPUs."""

from __future__ import annotations

import functools
import os
import platform
import re
from collections.abc import Sequence

from triweld.runtime.compilation import compiled_side_by_side
from triweld.runtime.cpu.binary import compile_kernel
from triweld.runtime.cpu.building import HOW_TO_INSTALL, find_compiler
from triweld.runtime.cpu.launching import GEMM_LIBRARIES, LAUNCH_LIBRARY
from triweld.runtime.cpu.toolchain import Toolchain, find_toolchain
from triweld.runtime.plan import Plan, parts_of
from triweld.support.errors import TriweldError
from triweld.tools.export.prebuilt import Prebuilt, digest_of, features_of_this_cpu

# The macros of the x86 extensions that a compiler may use, and Linux's name where that differs.
_EXTENSION = re.compile(
    r"__(AVX\w*|AMX\w*|SSS?E[\d_]+A?|FMA4?|F16C|BMI2?|LZCNT|POPCNT|MOVBE|GFNI|XOP|TBM|APX_F)__ "
)
_LINUX_NAMES = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm"}


def prebuilt_for(cpus: Sequence[str] | None, plans: Sequence[Plan]) -> list[Prebuilt]:
    """The code for each `-march` in `cpus`, or else for this machine if it has a compiler."""
    if cpus is not None and not (isinstance(cpus, list | tuple) and all(map(_is_a_name, cpus))):
        raise TriweldError(f'cpus is a list of names such as "x86-64-v3", not {cpus!r}')
    if (own := find_toolchain()) is None:
        if cpus:
            raise TriweldError("machine code for cpus takes a C compiler", hint=HOW_TO_INSTALL)
        return []
    if cpus is None:
        return [_built("the exporting machine", own, plans)]
    compiler = re.sub(r"-m(arch|cpu)=\S+", "", os.environ.get("CC", "")) or own.command[0]
    found = (find_compiler(f"{compiler} -march={cpu}", None) for cpu in cpus)
    return [_built(cpu, Toolchain(*each), plans) for cpu, each in zip(cpus, found) if each]


def _is_a_name(cpu: object) -> bool:
    return isinstance(cpu, str) and re.fullmatch(r"[\w.+-]+", cpu, re.ASCII) is not None


def _built(cpu: str, toolchain: Toolchain, plans: Sequence[Plan]) -> Prebuilt:
    kernels = (x for plan in plans for part in parts_of(plan) for x in part.kernels)
    jobs = {ascii(x): functools.partial(compile_kernel, x, toolchain, {}) for x in kernels}
    binaries = compiled_side_by_side(jobs).values()
    products = {GEMM_LIBRARIES[real] for binary in binaries for real in binary.code.product_types}
    libraries = {binary.code.source: binary.library for binary in binaries}
    libraries |= {
        recipe[0]: toolchain.library(*recipe) for recipe in (LAUNCH_LIBRARY, *sorted(products))
    }
    code = {digest_of(source): vars(library)["code"] for source, library in libraries.items()}
    return Prebuilt(cpu, _features_of(toolchain), code)


def _features_of(toolchain: Toolchain) -> list[str]:
    """Outside x86, the macros are not Linux's names, so all of this machine's are asked for."""
    if platform.machine() != "x86_64":
        return sorted(features_of_this_cpu())
    names = (name.lower().replace("_", "") for name in _EXTENSION.findall(toolchain.macros))
    return ["x86_64", *(_LINUX_NAMES.get(name, name) for name in names)]
