"""A kernel config: block sizes, warps, pipeline depth, and the variants of a GEMM's loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from triweld.fusion.targets.gpu import GpuTarget

LARGEST_TILE = 1 << 20  # elements; Triton takes no more
SMALLEST_DOT_AXIS = 16  # `tl.dot` takes no less
EXACT_INT8_DEPTH = 1 << 10  # fp32 holds any sum of so many products of int8


@dataclass(frozen=True)
class KernelConfig:
    blocks: Mapping[str, int]  # for each loop
    warps: int = 0  # none on a CPU
    stages: int = 1
    tma: bool = False  # for the operands that the main loop streams, and for stores
    persistent: bool = False  # one program for each multiprocessor loops over the tiles
    subtiled: bool = False  # the epilogue takes half of the columns at a time
    peeled: bool = False  # the main loop is written twice, once without masks for whole blocks
    most_registers: int | None = None  # of a thread. A GEMM's lets two programs run at once.
    unrolled: int = 1  # the steps of the main loop whose loads are fetched together
    stepwise: bool = False  # a recurrence is launched for each step, and so divides its units
    may_spill: bool = field(default=False, compare=False)

    @property
    def elements_per_thread(self) -> float:
        """A thread's share of the tile, as far as an epilogue holds it at once."""
        elements = math.prod([*self.blocks.values()][:2])
        return elements / (GpuTarget.warp_size * self.warps * (2 if self.subtiled else 1))

    def __str__(self) -> str:
        flags = {"TMA": self.tma, "persistent": self.persistent, "subtiled": self.subtiled}
        if "k" in self.blocks:
            flags |= {"peeled": self.peeled, "two at once": bool(self.most_registers)}
            flags |= {"stepwise": self.stepwise}
        sizes = "x".join(map(str, self.blocks.values()))
        on_a_gpu = [f"{self.warps} warps", f"{self.stages} stages"] if self.warps else []
        return ", ".join([sizes, *on_a_gpu, *(name for name in flags if flags[name])])


def halved_to_fill(block: int, least: int, extent: int, programs: int) -> int:
    """Halve a block, down to `least`, until a loop of `extent` has so many `programs`."""
    while block > least and extent < programs * block:
        block //= 2
    return block


def warps_for(elements: int, per_thread: int, most: int) -> int:
    return max(1, min(most, elements // (GpuTarget.warp_size * per_thread)))
