"""Horizontal fusion: each kernel becomes a device function, and takes a range of the programs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from triweld.codegen_triton.emit.writer import Descriptor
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
from triweld.graph.symbolic.expressions import Expr, Size


def generate_horizontal_fusion(body: Program, schedules: Sequence[Schedule]) -> Kernel:
    pointers = pointer_names(body)
    parts: list[Kernel] = []
    helpers: list[str] = []
    streams: dict[int, str] = {}
    descriptors: dict[Descriptor, str] = {}
    sizes: dict[Expr, str] = {}

    def passed(size: Size) -> str:
        return str(size) if isinstance(size, int) else sizes.setdefault(size, f"size{len(sizes)}")

    lines = [f"program = {PROGRAM_ID}"]
    first: Size = 0
    for node, schedule in zip(body, schedules, strict=True):
        inner = node.attrs["body"]
        outer = dict(zip((*inner.inputs, *inner.outputs), (*node.operands, *node.results)))
        part = generate_kernel(schedule, "program")
        function, source = _as_device_function(part.code)
        arguments = [
            f"program - {passed(first)}",
            *(pointers[outer[value]] for value in part.tensors),
        ]
        for each in (each._replace(tensor=outer[each.tensor]) for each in part.descriptors):
            name = f"{pointers[each.tensor]}_desc{len(descriptors)}"
            arguments.append(descriptors.setdefault(each, name))
        arguments += map(passed, part.sizes)
        arguments += [streams.setdefault(x, f"stream{len(streams)}") for x in part.streams]
        # Under `elif`, Triton 3.8 gives each part shared memory of its own.
        lines.append(
            f"if (program >= {passed(first)}) & (program < {passed(first + part.programs)}):"
        )
        first += part.programs
        lines.append(f"    {function}({', '.join([*arguments, *map(str, part.blocks.values())])})")
        parts.append(part)
        helpers += [*part.code.helpers, source]
    tensors = passed_tensors(pointers)
    parameters = (*tensors.values(), *descriptors.values(), *sizes.values(), *streams.values())
    code = KernelCode(parameters, tuple(lines), tuple(dict.fromkeys(helpers)))
    options = {name: value for part in parts for name, value in part.options.items()}
    options.pop("maxnreg", None)  # it would hold for every part
    options["num_warps"] = max(part.options["num_warps"] for part in parts)
    options["num_stages"] = min((x.config.stages for x in schedules if x.nest.gemms), default=1)
    return Kernel(
        tuple(schedules),
        code,
        tuple(tensors),
        (*sizes,),
        {},
        options,
        first,
        (*descriptors,),
        (*streams,),
    )


def _as_device_function(code: KernelCode) -> tuple[str, str]:
    """Named by its text, so that equal parts are defined once in a module."""
    function = KernelCode(("program", *code.parameters), code.lines, ())
    name = f"part_{hashlib.sha256(function.function('').encode()).hexdigest()[:10]}"
    return name, function.function(name)
