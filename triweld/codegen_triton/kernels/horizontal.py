"""Horizontal fusion: each kernel becomes a device function, and takes a range of the programs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from triweld.codegen_triton.kernels.kernel import (
    PROGRAM_ID,
    Kernel,
    KernelCode,
    generate_kernel,
    passed_tensors,
    pointer_names,
)
from triweld.fusion.schedule.program import Schedule
from triweld.graph.program import Program


def generate_horizontal_fusion(body: Program, schedules: Sequence[Schedule]) -> Kernel:
    pointers = pointer_names(body)
    parts: list[Kernel] = []
    helpers: list[str] = []
    streams: dict[int, str] = {}
    lines, first = [f"program = {PROGRAM_ID}"], 0
    for node, schedule in zip(body, schedules, strict=True):
        inner = node.attrs["body"]
        outer = dict(zip((*inner.inputs, *inner.outputs), (*node.operands, *node.results)))
        part = generate_kernel(schedule, "program")
        assert isinstance(part.programs, int) and not part.sizes, "its sizes are fixed"
        name, source = _as_device_function(part.code)
        arguments = [f"program - {first}", *(pointers[outer[value]] for value in part.tensors)]
        arguments += [streams.setdefault(x, f"stream{len(streams)}") for x in part.streams]
        first += part.programs
        lines.append(f"{'elif' if parts else 'if'} program < {first}:")
        lines.append(f"    {name}({', '.join([*arguments, *map(str, part.blocks.values())])})")
        parts.append(part)
        helpers += [*part.code.helpers, source]
    tensors = passed_tensors(pointers)
    parameters = (*tensors.values(), *streams.values())
    code = KernelCode(parameters, tuple(lines), tuple(dict.fromkeys(helpers)))
    options = {name: value for part in parts for name, value in part.options.items()}
    options["num_warps"] = max(part.options["num_warps"] for part in parts)
    return Kernel(
        tuple(schedules), code, tuple(tensors), (), {}, options, first, streams=tuple(streams)
    )


def _as_device_function(code: KernelCode) -> tuple[str, str]:
    """Named by its text, so that equal parts are defined once in a module."""
    function = KernelCode(("program", *code.parameters), code.lines, ())
    name = f"part_{hashlib.sha256(function.function('').encode()).hexdigest()[:10]}"
    return name, function.function(name)
