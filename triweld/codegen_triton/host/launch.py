"""One kernel launch of a generated module."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from triweld.codegen_triton.kernels.kernel import Kernel
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.time_model import TimeModel, Work, in_one_launch
from triweld.graph.nodes import Node, Value
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Shape
from triweld.graph.types import DTYPE_NAMES
from triweld.runtime.plan import ALIGNMENT, LARGEST_INT32, KernelSource, Parameter
from triweld.support import cache
from triweld.support.compat import of_triton

_POINTEES = DTYPE_NAMES | {
    torch.bool: "i1",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_FP8 = {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}


@dataclass(frozen=True, eq=False)
class Launch:
    node: Node
    kernel: Kernel
    name: str
    function: str  # the kernel's definition
    tensors: tuple[Value, ...]  # what the kernel's tensors are in the whole program
    strides: Mapping[Value, Shape]
    misaligned: Collection[Value]  # those that may not start on 16 bytes

    @property
    def specialisation(self) -> Specialisation:
        return self.kernel.schedules[0].specialisation

    @property
    def gemms(self) -> list[Node]:
        return [node for schedule in self.kernel.schedules for node in schedule.nest.gemms]

    @functools.cached_property
    def seconds(self) -> float:
        """The estimate, at the sizes that it was scheduled for."""
        return self.estimated_seconds(self.specialisation.model)

    @functools.cached_property
    def limited(self) -> set[Size]:
        """The sizes that a call has to keep within 32 bits, though their ranges go beyond."""
        known, schedules = self.specialisation, self.kernel.schedules
        if not known.guards_its_offsets or any(x.uses_int64 for x in schedules):
            sizes = []
        else:
            sizes = [x for x in self.kernel.sizes if known.largest(x) > LARGEST_INT32]
        return {*sizes, *(size for x in schedules for size in x.scheduler.limited)}

    @property
    def is_dependent(self) -> bool:
        """Whether it may start before the kernel ahead of it ends, and then waits for that."""
        return "launch_pdl" in self.kernel.options

    def may_start_beside(self, earlier: Launch) -> bool:
        """Whether its programs would still spread evenly over a chip on which `earlier` runs.

        Idle multiprocessors may get one more of them, which delays only a kernel bound by flops.
        """
        (taken, _), (own, work) = earlier._occupancy, self._occupancy
        model = self.specialisation.model
        is_bound_by_memory = model.roofline_seconds(work) <= work.bytes / model.target.bandwidth
        return taken <= 1 / 2 and (own >= 1 or (taken + own <= 1 and is_bound_by_memory))

    @functools.cached_property
    def _occupancy(self) -> tuple[float, Work]:
        """The share of the busiest multiprocessor that all its programs would take at once."""
        work = self.work(model := self.specialisation.model)
        each = math.ceil(model.guess(self.kernel.programs) / model.target.multiprocessors)
        return each / work.resident, work

    def work(self, model: TimeModel) -> Work:
        return in_one_launch([x.scheduler.work(x.planned, model) for x in self.kernel.schedules])

    def estimated_seconds(self, model: TimeModel) -> float:
        return model.seconds(self.work(model))

    @functools.cached_property
    def source(self) -> KernelSource:
        kernel, known, bodies = (
            self.kernel,
            self.specialisation,
            (x.body for x in self.kernel.schedules),
        )
        return KernelSource(
            name=self.name,
            digest=cache.key_of(kernel.code),
            function=self.function,
            helpers=kernel.code.helpers,
            parameters=tuple(self._parameters()),
            blocks=kernel.blocks,
            options=kernel.options,
            target=known.target.name,
            most_programs=min(known.largest(kernel.programs), LARGEST_INT32),
            most_tensors=max(len(body.inputs) + len(body.outputs) for body in bodies),
            gemm_dtypes=tuple(dict.fromkeys(node.operands[0].dtype for node in self.gemms)),
            has_bf16_dot=known.target.multiplies_in_words(torch.bfloat16),
        )

    def _parameters(self) -> list[Parameter]:
        kernel, known = self.kernel, self.specialisation
        pointees = _POINTEES | (_FP8 if known.gpu_with_fp8 else dict.fromkeys(_FP8, "u8"))
        found = [
            Parameter("i64")
            if value.weak
            else Parameter(
                f"*{pointees[value.dtype]}", 1 if value in self.misaligned else ALIGNMENT
            )
            for value in self.tensors
        ]
        for tensor, _, _, box in kernel.descriptors:
            element = "u8" if tensor.dtype == torch.bool else pointees[tensor.dtype]
            found.append(Parameter(f"{of_triton.DESCRIPTOR}<{element}{list(box)}>"))
        for size in kernel.sizes:
            low, high = known.smallest(size), known.largest(size)
            is_narrow = size in self.limited or max(-low - 1, high) <= LARGEST_INT32
            found.append(Parameter("i32" if is_narrow else "i64", known.divisor(size), (low, high)))
        found += [Parameter("i64")] * len(kernel.streams)
        found += [Parameter("i32")] * self.is_dependent
        if kernel.steps is not None:
            found.append(Parameter("i64", bounds=(0, known.largest(kernel.steps))))
        return found
