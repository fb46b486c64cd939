"""Horizontal fusion: each kernel becomes a device function, and takes a range of the programs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from triweld.codegen_triton.emit.writer import indented
from triweld.codegen_triton.kernels.kernel import PROGRAM_ID, Kernel, passed_tensors, pointer_names
from triweld.codegen_triton.kernels.parts import Call, Parts
from triweld.fusion.schedule.program import Schedule
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size


def generate_horizontal_fusion(body: Program, schedules: Sequence[Schedule]) -> Kernel:
    pointers, parts = pointer_names(body), Parts()
    calls: defaultdict[Hashable, list[Call]] = defaultdict(list)  # by the code that they can share
    for node, schedule in zip(body, schedules, strict=True):
        call = parts.add(node, schedule, pointers)
        calls[_sharing_key(call) or node].append(call)
    lines = [f"program = {PROGRAM_ID}"]
    first: Size = 0
    for alike in calls.values():
        end = first + sum(call.part.programs for call in alike)
        # Under `elif`, Triton 3.8 gives each part shared memory of its own.
        lines.append(f"if (program >= {parts.passed(first)}) & (program < {parts.passed(end)}):")
        lines += indented(_one_call(alike, f"program - {parts.passed(first)}"))
        first = end
    return parts.kernel(passed_tensors(pointers), lines, first)


def _sharing_key(call: Call) -> Hashable | None:
    """Equal for a GPU's calls that differ only in their pointers, and so can be one call.

    Each call is inlined, and a GPU would fetch every copy of the code from memory.
    """
    (schedule,) = (part := call.part).schedules
    is_plain = isinstance(part.programs, int) and not schedule.nest.gemms
    if not (is_plain and schedule.specialisation.may_use_ptx and schedule.scheduler.is_aligned):
        return None
    types = (name if x.weak else x.dtype for x, name in zip(part.tensors, call.arguments))
    return call.function, *types, *call.arguments[len(part.tensors) :]


def _one_call(alike: Sequence[Call], program: str) -> list[str]:
    """The calls take the programs in turn, and each program chooses the pointers of its own."""
    function, arguments, _ = alike[0]
    if len(alike) == 1:
        return [alike[0].code(program)]
    differing = [k for k, x in enumerate(arguments) if any(x != y.arguments[k] for y in alike)]
    names = {k: f"pointer{k}" for k in differing}
    lines = [f"place = {program}"]
    first: Size = 0
    for position, call in enumerate(alike):
        chosen = (f"place - {first}", *(call.arguments[k] for k in differing))
        choice = f"{', '.join(['own', *names.values()])} = {', '.join(chosen)}"
        lines += [f"if place >= {first}:", *indented([choice])] if position else [choice]
        first += call.part.programs
    passed = (names.get(k, x) for k, x in enumerate(arguments))
    return [*lines, f"{function}({', '.join(['own', *passed])})"]
