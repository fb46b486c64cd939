"""One kernel launch of a generated module."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from triweld.codegen_triton.kernels.kernel import Kernel
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.time_model import TimeModel, Work, in_one_launch
from triweld.graph.nodes import Node, Value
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
    def specialisation(self) -> Specialisation:
        return self.kernel.schedules[0].specialisation

    def work(self, model: TimeModel) -> Work:
        return in_one_launch([x.scheduler.work(x.planned, model) for x in self.kernel.schedules])

    def estimated_seconds(self, model: TimeModel) -> float:
        return model.seconds(self.work(model))
