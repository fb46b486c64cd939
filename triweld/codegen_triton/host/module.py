"""What code generation gives: a module's source, and the facts about each of its launches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from triweld.codegen_triton.kernels.kernel import Kernel
from triweld.fusion.schedule.specialisation import Setting
from triweld.graph.nodes import Node, Origin, Value
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape


@dataclass(frozen=True, eq=False)
class Launch:
    node: Node
    kernel: Kernel
    name: str
    source: str  # a module that defines just this kernel
    tensors: tuple[Value, ...]  # what the kernel's tensors are in the whole program
    strides: Mapping[Value, Shape]
    misaligned: Collection[Value]  # those that may not start on 16 bytes

    @property
    def setting(self) -> Setting:
        return self.kernel.schedules[0].setting


@dataclass(frozen=True)
class Module:
    """`choices` says which form of a group runs, and why. `notes` are on fusions that failed."""

    program: Program
    steps: list[Launch | Node]
    strides: Mapping[Value, Shape]
    host_source: str
    direct_source: str
    source: str
    choices: Mapping[Node, str] = field(default_factory=dict)
    notes: Mapping[Origin | None, str] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]
