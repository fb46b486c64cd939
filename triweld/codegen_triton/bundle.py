"""Several kernels in one launch. Each becomes a device function, and takes a range of programs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from triweld.codegen_triton.kernel import Kernel, KernelCode, generate_kernel, pointer_names
from triweld.fusion.layout import overwritten
from triweld.fusion.schedule import Setting, schedule
from triweld.graph.indexing import Shape
from triweld.graph.nodes import Value
from triweld.graph.program import Program

PROGRAM_ID = "tl.program_id(0)"


def generate_bundle(body: Program, strides: Mapping[Value, Shape], setting: Setting) -> Kernel:
    pointers = pointer_names(body)
    parts: list[Kernel] = []
    helpers: list[str] = []
    lines, first = [f"program = {PROGRAM_ID}"], 0
    for node in body:
        inner = node.attrs["body"]
        outer = dict(zip((*inner.inputs, *inner.outputs), (*node.operands, *node.results)))
        part = generate_kernel(
            schedule(inner, {x: strides[outer[x]] for x in inner.inputs}, setting)
        )
        assert isinstance(part.programs, int) and not part.sizes, "a bundle's sizes are fixed"
        name, source = _as_device_function(part.code)
        arguments = [f"program - {first}", *(pointers[outer[value]] for value in part.tensors)]
        first += part.programs
        lines.append(f"{'elif' if parts else 'if'} program < {first}:")
        lines.append(f"    {name}({', '.join([*arguments, *map(str, part.blocks.values())])})")
        parts.append(part)
        helpers += [*part.code.helpers, source]
    tensors = tuple(value for value in pointers if overwritten(value) is None)
    code = KernelCode(
        tuple(map(pointers.__getitem__, tensors)), tuple(lines), tuple(dict.fromkeys(helpers))
    )
    options = {name: setting for part in parts for name, setting in part.options.items()}
    options["num_warps"] = max(part.options["num_warps"] for part in parts)
    schedules = tuple(each for part in parts for each in part.schedules)
    return Kernel(schedules, code, tensors, (), {}, options, first)


def _as_device_function(code: KernelCode) -> tuple[str, str]:
    """Named by its text, so that equal parts are defined once in a module."""
    lines = tuple(line.replace(PROGRAM_ID, "program") for line in code.lines)
    function = KernelCode(("program", *code.parameters), lines, ())
    name = f"part_{hashlib.sha256(function.function('').encode()).hexdigest()[:10]}"
    return name, function.function(name)
