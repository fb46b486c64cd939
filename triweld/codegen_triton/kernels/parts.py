"""Kernels that share a launch, as device functions that one kernel calls."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from triweld.codegen_triton.emit.writer import Descriptor
from triweld.codegen_triton.kernels.kernel import Kernel, KernelCode, generate_kernel
from triweld.fusion.schedule.program import Schedule
from triweld.graph.nodes import Node, Value
from triweld.graph.symbolic.expressions import Expr, Size


class Call(NamedTuple):
    """Of a part's function. The number of the program comes before these arguments."""

    function: str
    arguments: tuple[str, ...]
    part: Kernel

    def code(self, program: str) -> str:
        return f"{self.function}({', '.join([program, *self.arguments])})"


class Parts:
    """The parts of one launch so far, and the parameters that they need besides tensors."""

    def __init__(self) -> None:
        self._parts: list[Kernel] = []
        self._helpers: list[str] = []
        self._streams: dict[int, str] = {}
        self._descriptors: dict[Descriptor, str] = {}
        self._sizes: dict[Expr, str] = {}

    def passed(self, size: Size) -> str:
        """The source of a size, which the host computes if it is symbolic."""
        if isinstance(size, int):
            return str(size)
        return self._sizes.setdefault(size, f"size{len(self._sizes)}")

    def add(self, node: Node, schedule: Schedule, pointers: Mapping[Value, str]) -> Call:
        """Generate a part. `pointers` has the source of its operands' and results' addresses."""
        inner, streams = node.attrs["body"], self._streams
        outer = dict(zip((*inner.inputs, *inner.outputs), (*node.operands, *node.results)))
        part = generate_kernel(schedule, "program")
        function, source = _as_device_function(part.code)
        arguments = [pointers[outer[value]] for value in part.tensors]
        for each in (each._replace(tensor=outer[each.tensor]) for each in part.descriptors):
            name = f"{pointers[each.tensor]}_desc{len(self._descriptors)}"
            arguments.append(self._descriptors.setdefault(each, name))
        arguments += map(self.passed, part.sizes)
        arguments += [streams.setdefault(x, f"stream{len(streams)}") for x in part.streams]
        self._parts.append(part)
        self._helpers += [*part.code.helpers, source]
        return Call(function, (*arguments, *map(str, part.blocks.values())), part)

    def kernel(self, tensors: Mapping[Value, str], lines: Sequence[str], programs: Size) -> Kernel:
        """The kernel whose `lines` call the parts."""
        others = self._descriptors, self._sizes, self._streams
        parameters = (*tensors.values(), *(name for names in others for name in names.values()))
        schedules = [x for part in self._parts for x in part.schedules]
        options = {name: value for part in self._parts for name, value in part.options.items()}
        options.pop("maxnreg", None)  # it would hold for every part
        options["num_warps"] = max(part.options["num_warps"] for part in self._parts)
        options["num_stages"] = min((x.config.stages for x in schedules if x.nest.gemms), default=1)
        return Kernel(
            schedules=tuple(schedules),
            code=KernelCode(parameters, tuple(lines), tuple(dict.fromkeys(self._helpers))),
            tensors=tuple(tensors),
            sizes=tuple(self._sizes),
            blocks={},
            options=options,
            programs=programs,
            descriptors=tuple(self._descriptors),
            streams=tuple(self._streams),
        )


def _as_device_function(code: KernelCode) -> tuple[str, str]:
    """Named by its text, so that equal parts are defined once in a module."""
    function = KernelCode(("program", *code.parameters), code.lines, ())
    name = f"part_{hashlib.sha256(function.function('').encode()).hexdigest()[:10]}"
    return name, function.function(name)
