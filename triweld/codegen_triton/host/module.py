"""A scheduled program with the Triton source of each kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from triweld.codegen_triton.emit.helpers import HELPERS
from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.kernels.chain import generate_chain
from triweld.codegen_triton.kernels.dependent_launch import as_a_dependent
from triweld.codegen_triton.kernels.horizontal import generate_horizontal_fusion
from triweld.codegen_triton.kernels.kernel import KernelCode, generate_kernel, origins
from triweld.fusion.loops.elementwise import computes
from triweld.fusion.loops.kinds import nest_type
from triweld.fusion.schedule.program import ScheduledProgram
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import write
from triweld.graph.passes.base import Remarks
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape
from triweld.runtime.host import RESERVED
from triweld.support.formatting import printable
from triweld.support.names import Namer


@dataclass(frozen=True)
class Module:
    """`steps` are the launches, and the ops that torch runs. `choices` says why each is as it is.

    `setup` is the work on constants, and has a `key` that is equal for equal work.
    """

    program: Program
    steps: list[Launch | Node]
    strides: Mapping[Value, Shape]
    misaligned: Collection[Value]
    specialisation: Specialisation
    scratch: Mapping[Node, Value]
    choices: Mapping[Node, str] = field(default_factory=dict)
    remarks: Remarks = field(default_factory=dict)
    setup: Module | None = None
    key: str = ""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def host_namer(taken: Iterable[str] = ()) -> Namer:
    return Namer([*RESERVED, *HELPERS, *taken])


def generate_module(scheduled: ScheduledProgram) -> Module:
    program, strides, misaligned = scheduled.program, scheduled.strides, scheduled.misaligned
    namer = host_namer()
    for value in program.inputs:  # the host function will want these names
        namer.like(value.name)
    defined: dict[KernelCode, tuple[str, str]] = {}  # groups with equal code share one definition
    steps: list[Launch | Node] = []
    for node in program:
        if (body := body_of(node)) is None:
            steps += [] if node.op is write else [node]  # a kernel has stored that in place
        elif schedules := scheduled.schedules.get(node):
            if node in scheduled.scratch:
                kernel = generate_chain(body, schedules, scheduled.scratch[node])
            elif node.attrs["spec"].kind == "bundle":
                kernel = generate_horizontal_fusion(body, schedules)
            else:
                kernel = generate_kernel(schedules[0])
            kernel = as_a_dependent(kernel, body)
            if kernel.code not in defined:
                nodes = [inner for each in schedules for inner in each.body]
                name = namer.numbered(_stem(nodes))
                defined[kernel.code] = name, _comments(origins(nodes)) + kernel.code.function(name)
            name, text = defined[kernel.code]
            outer = dict(zip((*body.inputs, *body.outputs), (*node.operands, *node.results)))
            tensors = tuple(outer.get(value, value) for value in kernel.tensors)
            steps.append(Launch(node, kernel, name, text, tensors, strides, misaligned))
    return Module(program, steps, strides, misaligned, scheduled.specialisation, scheduled.scratch)


def _stem(nodes: Sequence[Node]) -> str:
    """Up to four of the user's ops, in their order. Anchors are the last to be left out."""
    names = _op_names(filter(computes, nodes))
    anchors = _op_names(node for node in nodes if nest_type(node.op))
    kept = sorted(names, key=lambda name: name not in anchors)[:4]
    return "_".join(sorted(kept, key=names.index) or ["copy"]) + "_"


def _op_names(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(Namer().like(origin.op.lstrip("_")) for origin in origins(nodes)))


def _comments(found: Sequence[Origin]) -> str:
    lines = dict.fromkeys(origin.line for origin in found if origin.line is not None)
    return "".join(f"# {printable(f'{line}  {line.code}'.rstrip())}\n" for line in lines)
