"""Horizontal fusion: each kernel becomes a device function, and takes a range of the programs."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from triweld.codegen_triton.emit.writer import Descriptor, indented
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


class _Call(NamedTuple):
    """Of a part's function. The number of the program comes before these arguments."""

    function: str
    arguments: tuple[str, ...]
    programs: Size


def generate_horizontal_fusion(body: Program, schedules: Sequence[Schedule]) -> Kernel:
    pointers = pointer_names(body)
    parts: list[Kernel] = []
    helpers: list[str] = []
    streams: dict[int, str] = {}
    descriptors: dict[Descriptor, str] = {}
    sizes: dict[Expr, str] = {}

    def passed(size: Size) -> str:
        return str(size) if isinstance(size, int) else sizes.setdefault(size, f"size{len(sizes)}")

    calls: defaultdict[Hashable, list[_Call]] = defaultdict(list)  # by the code that they can share
    for node, schedule in zip(body, schedules, strict=True):
        inner = node.attrs["body"]
        outer = dict(zip((*inner.inputs, *inner.outputs), (*node.operands, *node.results)))
        part = generate_kernel(schedule, "program")
        function, source = as_device_function(part.code)
        arguments = [pointers[outer[value]] for value in part.tensors]
        for each in (each._replace(tensor=outer[each.tensor]) for each in part.descriptors):
            name = f"{pointers[each.tensor]}_desc{len(descriptors)}"
            arguments.append(descriptors.setdefault(each, name))
        arguments += map(passed, part.sizes)
        arguments += [streams.setdefault(x, f"stream{len(streams)}") for x in part.streams]
        call = _Call(function, (*arguments, *map(str, part.blocks.values())), part.programs)
        calls[_sharing_key(call, part) or node].append(call)
        parts.append(part)
        helpers += [*part.code.helpers, source]
    lines = [f"program = {PROGRAM_ID}"]
    first: Size = 0
    for alike in calls.values():
        end = first + sum(call.programs for call in alike)
        # Under `elif`, Triton 3.8 gives each part shared memory of its own.
        lines.append(f"if (program >= {passed(first)}) & (program < {passed(end)}):")
        lines += indented(_one_call(alike, f"program - {passed(first)}"))
        first = end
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


def _sharing_key(call: _Call, part: Kernel) -> Hashable | None:
    """Equal for a GPU's calls that differ only in their pointers, and so can be one call.

    Each call is inlined, and a GPU would fetch every copy of the code from memory.
    """
    (schedule,) = part.schedules
    is_plain = isinstance(call.programs, int) and not schedule.nest.gemms
    if not (is_plain and schedule.specialisation.may_use_ptx and schedule.scheduler.is_aligned):
        return None
    types = (name if x.weak else x.dtype for x, name in zip(part.tensors, call.arguments))
    return call.function, *types, *call.arguments[len(part.tensors) :]


def _one_call(alike: Sequence[_Call], program: str) -> list[str]:
    """The calls take the programs in turn, and each program chooses the pointers of its own."""
    function, arguments, _ = alike[0]
    if len(alike) == 1:
        return [f"{function}({', '.join([program, *arguments])})"]
    differing = [k for k, x in enumerate(arguments) if any(x != y.arguments[k] for y in alike)]
    names = {k: f"pointer{k}" for k in differing}
    lines = [f"place = {program}"]
    first: Size = 0
    for position, call in enumerate(alike):
        chosen = (f"place - {first}", *(call.arguments[k] for k in differing))
        choice = f"{', '.join(['own', *names.values()])} = {', '.join(chosen)}"
        lines += [f"if place >= {first}:", *indented([choice])] if position else [choice]
        first += call.programs
    passed = (names.get(k, x) for k, x in enumerate(arguments))
    return [*lines, f"{function}({', '.join(['own', *passed])})"]


def as_device_function(code: KernelCode) -> tuple[str, str]:
    """Named by its text, so that equal parts are defined once in a module."""
    function = KernelCode(("program", *code.parameters), code.lines, ())
    name = f"part_{hashlib.sha256(function.function('').encode()).hexdigest()[:10]}"
    return name, function.function(name)
