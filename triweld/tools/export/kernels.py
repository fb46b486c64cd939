"""An exported module's kernels and host function: Triton for a GPU, and C for the CPU."""

from __future__ import annotations

import inspect
import re
from types import ModuleType

from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.target import Target
from triweld.runtime.cpu import building, launching, threads
from triweld.runtime.cpu.binary import lowered
from triweld.runtime.cpu.processor import signature_of
from triweld.runtime.cpu.toolchain import INCLUDE
from triweld.runtime.host import DirectHost, TritonHost
from triweld.runtime.plan import Plan
from triweld.tools.export import on_a_cpu, on_a_gpu


def runtime_parts(target: Target) -> list[str]:
    """What any kernels for that target need around them."""
    if not isinstance(target, CpuTarget):
        return [source_of(on_a_gpu)]
    headers = (f"{x.name!r}: {_text(x.read_text('utf-8'))}" for x in sorted(INCLUDE.glob("*.[ch]")))
    return [
        *map(source_of, (threads, building, launching, on_a_cpu)),
        "_HEADERS = {\n" + "".join(f"{header},\n" for header in headers) + "}",
    ]


def kernel_parts(plan: Plan, target: Target) -> list[str]:
    """The kernels, and the function `run` that launches them."""
    if not isinstance(target, CpuTarget):
        return [TritonHost(plan).module]
    kernels = [(x := plan.kernels[launch.kernel], lowered(x)) for launch in plan.launches]
    sources = list(dict.fromkeys(code.source for _, code in kernels))
    launches = ((sources.index(code.source), signature_of(x, code)) for x, code in kernels)
    return [
        DirectHost(plan).source,
        "_SOURCES = [\n" + "".join(f"{_text(source)},\n" for source in sources) + "]",
        "launch = _launchers(_HEADERS, _SOURCES, [\n"
        + "".join(f"    {x},\n" for x in launches)
        + "])",
    ]


def source_of(module: ModuleType) -> str:
    """Without its docstring, or its imports from Triweld, which the other copies satisfy."""
    code = inspect.getsource(module).split('"""', 2)[2]
    return re.sub(r"(?m)^from triweld.*\n", "", code)


def _text(code: str) -> str:
    """A literal that keeps its lines."""
    return '"""' + code.replace("\\", "\\\\").replace('"', '\\"') + '"""'
