"""The time model: a roofline with waves. It is the only estimate of time in Triweld.

A caller describes a launch as `Work`, in counts that do not depend on any rate.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.fusion.targets.target import Target
from triweld.graph.nodes import Node, Op, Value
from triweld.graph.ops.approximations import quick_gelu_slope, quick_normal_cdf, quick_sigmoid
from triweld.graph.ops.generator import random
from triweld.graph.ops.pointwise import (
    Domain,
    Pointwise,
    divide,
    exp,
    exp2,
    multiply_add,
    rsqrt,
    sigmoid,
    sqrt,
)
from triweld.graph.ops.views import is_plain_view
from triweld.graph.symbolic.expressions import Size, evaluate
from triweld.graph.symbolic.indexing import Axes, Shape

UNKNOWN_SIZE = 256  # stands in for a symbolic size that has no hint
SPLIT_MARGIN = 1.25  # the estimates are rough, and each launch also costs the host time
BUNDLING_MARGIN = 1.1  # GEMMs that share a launch can no longer be tuned apart
_SPECIAL_FUNCTIONS = (divide, exp, exp2, rsqrt, sigmoid, sqrt)
# With the instructions of each.
_KNOWN_COUNTS: dict[Op, int] = {
    multiply_add: 1,
    quick_sigmoid: 5,
    quick_normal_cdf: 13,
    quick_gelu_slope: 15,
}


class Work(NamedTuple):
    """Totals over all programs. The three groups of counts overlap in time to different degrees."""

    # Traffic with memory, which overlaps all the rest.
    bytes: float = 0
    fresh_bytes: float = 0  # of those, what is written to buffers that malloc does not recycle
    # The main loop: matrix arithmetic, and the loads from L2 that feed it through a pipeline.
    flops: float = 0
    cached_bytes: float = 0
    dtype: torch.dtype = torch.float32
    stages: int = 1
    tma: bool = False
    # What the main loop does not hide.
    exposed_bytes: float = 0
    instructions: float = 0
    program_starts: float = 0

    programs: int | None = None  # None for a grid that is not known, and taken to fill the chip
    largest_share: float | None = None  # of the work in one program, unless all are equal
    launches: int = 1  # 0 for work that is added to other kernels


@dataclass(frozen=True)
class TimeModel:
    """`hints` holds a likely value for each symbolic size."""

    target: Target = DEFAULT_TARGET
    hints: Mapping[str, int] = field(default_factory=dict)
    tf32: bool = False

    def seconds(self, work: Work) -> float:
        target = self.target
        arithmetic = work.flops / target.flop_rate(work.dtype, self.tf32)
        loads = work.cached_bytes / (target.bandwidth * target.cache_speedup)
        on_chip = _overlapped(arithmetic, loads, exposed=1 / (2 * work.stages))
        on_chip /= target.tma_speedup if work.tma else 1
        on_chip += work.exposed_bytes / target.bandwidth + work.instructions / target.scalar_rate
        on_chip += work.program_starts * target.program_start_seconds / target.multiprocessors
        memory = target.memory_seconds(work.bytes, work.fresh_bytes)
        if programs := work.programs:
            on_chip = target.makespan(on_chip, programs, work.largest_share or 1 / programs)
            if work.stages == 1:  # with no pipeline, few programs keep too few loads in flight
                memory *= max(target.programs_to_fill / programs, 1)
        start = work.launches * target.launch_seconds + work.tma * target.program_start_seconds
        return start + _overlapped(on_chip, memory, exposed=target.memory_exposure)

    def roofline_seconds(self, work: Work) -> float:
        arithmetic = work.flops / self.target.flop_rate(work.dtype, self.tf32)
        return max(arithmetic, work.bytes / self.target.bandwidth)

    def prefers_split(self, whole: Work, parts: Sequence[Work]) -> bool:
        """A large kernel is never left to starve the chip, whatever the estimates say."""
        is_quicker = sum(map(self.seconds, parts)) * SPLIT_MARGIN < self.seconds(whole)
        return is_quicker or self.starves_the_chip(whole)

    def starves_the_chip(self, work: Work) -> bool:
        is_large = work.bytes + work.exposed_bytes > self.target.largest_starved_bytes
        return bool(is_large and work.programs and self.target.is_starved_by(work.programs))

    def instructions(self, node: Node) -> int:
        """A rough count, for one element."""
        if node.op is random:
            return self.target.random_instructions // (3 if node.attrs["bits"] else 1)
        if node.op in _KNOWN_COUNTS:
            return _KNOWN_COUNTS[node.op]
        if node.op in _SPECIAL_FUNCTIONS:
            return self.target.special_function_instructions
        if isinstance(node.op, Pointwise) and node.op.domain is Domain.FLOATS:
            return self.target.library_function_instructions
        return int(not is_plain_view(node.result))

    def guess(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return evaluate(size, {name: self.hints.get(name, UNKNOWN_SIZE) for name in size.symbols})

    def bytes(self, value: Value) -> int:
        return self.guess(value.type.numel) * value.dtype.itemsize

    def memory_order(self, strides: Shape) -> Axes:
        """The axes from outermost to innermost."""
        return tuple(sorted(range(len(strides)), key=lambda axis: -self.guess(strides[axis])))


def in_one_launch(parts: Sequence[Work]) -> Work:
    """The work of kernels that each take a range of the programs."""
    if len(parts) == 1:
        return parts[0]
    counts = "bytes fresh_bytes flops cached_bytes exposed_bytes instructions program_starts"
    totals: dict[str, Any] = {
        name: sum(getattr(part, name) for part in parts) for name in counts.split()
    }
    largest = max(part.flops / (part.programs or 1) for part in parts)
    return parts[0]._replace(
        **totals,
        programs=sum(part.programs or 0 for part in parts),
        largest_share=largest / totals["flops"] if largest else None,
    )


def _overlapped(a: float, b: float, exposed: float) -> float:
    """Two activities at once. A part of the shorter one still shows."""
    return max(a, b) + min(a, b) * exposed
