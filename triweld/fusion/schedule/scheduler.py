"""What all kinds of kernel share when they are scheduled."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import ClassVar, Generic, TypeVar

from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.memory.layout import overwritten
from triweld.fusion.schedule.coalescing import Addresses
from triweld.fusion.schedule.config import LARGEST_TILE, KernelConfig
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import Scalings
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Expr, Size, ceil_divide, product, upper_bound
from triweld.graph.symbolic.indexing import Index, Shape, next_power_of_two, offset_of
from triweld.runtime.plan import LARGEST_INT32_INDEX

Nest = TypeVar("Nest", bound=LoopNest)
# The interpreter's time depends on the number of programs far more than on their size.
INTERPRETER_BLOCKS = {"x": 1 << 16, "r": 1 << 14, "m": 128, "n": 1024, "k": 256, "j": 256}


class Scheduler(ABC, Generic[Nest]):
    """One kernel with known strides and ranges of sizes. Each kind of kernel has a subclass.

    `is_aligned` says that every tensor starts on 16 bytes.
    """

    open_extents: ClassVar[Mapping[str, int]] = dict.fromkeys("mnkjrx", 256)

    def __init__(
        self,
        body: Program,
        nest: Nest,
        strides: Mapping[Value, Shape],
        specialisation: Specialisation,
        is_aligned: bool,
    ) -> None:
        self.body, self.strides, self.is_aligned = body, strides, is_aligned
        self.specialisation, self.model = specialisation, specialisation.model
        self.nest, self.addresses = self._loops(nest)
        self.extents = {loop: self._extent(loop, n) for loop, n in self.nest.extents.items()}
        large = [n for n in self._integers() if specialisation.largest(n) > LARGEST_INT32_INDEX]
        self.uses_int64 = bool(large)
        self.limited: list[Size] = []  # what a call has to keep within 32 bits
        if specialisation.guards_its_offsets:
            bounds = list(map(upper_bound, large))
            self.uses_int64 = (
                max(map(specialisation.likely, bounds), default=0) > LARGEST_INT32_INDEX
            )
            self.limited = [] if self.uses_int64 else bounds

    @property
    def is_wide(self) -> bool:
        """Whether it has to serve sizes far beyond those that it was scheduled for."""
        return any(self._is_open(size) for size in self.nest.extents.values())

    def configs(self) -> list[KernelConfig]:
        """The kernel's candidate configs, best first. No two print alike."""
        if isinstance(target := self.model.target, CpuTarget):
            found = self._cpu_configs(target)
        else:
            assert isinstance(target, GpuTarget)
            found = self._gpu_configs(target)
        distinct: dict[str, KernelConfig] = {}
        for config in found:
            distinct.setdefault(str(config), config)
        return list(distinct.values())

    def programs(self, config: KernelConfig) -> Size:
        return product(self._blocks_of(loop, config) for loop in sorted(self.nest.grid))

    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        """What a launch with `config` does, at the sizes of `model`."""
        elements = model.guess(product(self.nest.extents[loop] for loop in self.nest.domain))
        new = (model.bytes(x) for x in self.body.outputs if overwritten(x) is None)
        # An op on a row's statistics, or on a broadcast operand, is not repeated for each element.
        counts = (
            (node, max(model.guess(x.type.numel) for x in (node.result, *node.operands)))
            for node in self.body
        )
        return Work(
            bytes=self.addresses.bytes_moved(model),
            fresh_bytes=sum(n for n in new if n > model.target.largest_recycled_bytes),
            instructions=sum(model.instructions(node) * min(n, elements) for node, n in counts),
            programs=model.guess(self.programs(config)),
            warps=config.warps,
            resident=model.target.resident_programs(config.warps),
        )

    def offset_to_load(self, x: Value, at: Index) -> Size:
        return offset_of(at, self.strides[x])

    def masked_loops(self, config: KernelConfig) -> frozenset[str]:
        """The loops whose last block may be ragged."""
        steps = {loop: self._step(loop, config) for loop in config.blocks}
        return frozenset(
            loop
            for loop, step in steps.items()
            if any(not isinstance(n, int) or n == 0 or n % step for n in self._lengths(loop))
        )

    def enlarged(self, config: KernelConfig, masked: frozenset[str]) -> KernelConfig:
        """For the interpreter: the largest blocks for which the same source is still right."""
        blocks = dict(config.blocks)
        for loop in reversed(blocks):
            lengths = list(map(self.specialisation.largest, self._lengths(loop)))
            limit = INTERPRETER_BLOCKS.get(loop, 1) // (blocks.get("r", 1) if loop == "x" else 1)
            limit = self.nest.parts.get(loop, limit)
            while blocks[loop] < min(limit, max(lengths)):
                if loop not in masked and any(length % (2 * blocks[loop]) for length in lengths):
                    break
                blocks[loop] *= 2
        return dataclasses.replace(config, blocks=blocks)

    @abstractmethod
    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]: ...

    @abstractmethod
    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]: ...

    def _is_open(self, size: Size) -> bool:
        return self.specialisation.largest(size) > 2 * self.specialisation.likely(size)

    def _extent(self, loop: str, size: Size) -> int:
        """What a loop's blocks are chosen for. One that may grow is not taken to be short."""
        known = self.specialisation
        if not self._is_open(size):
            return known.largest(size) if loop == "r" else known.likely(size)
        return min(max(known.likely(size), self.open_extents.get(loop, 1)), known.largest(size))

    def _around(
        self, best: KernelConfig, scalings: Scalings, *tiles: tuple[int, ...]
    ) -> list[KernelConfig]:
        """`best`, and then other block sizes and warps: the `tiles`, and each scaling of `best`."""
        own, found = (*best.blocks.values(), best.warps), [best]
        scaled = ([int(n * f) for n, f in zip_longest(own, by, fillvalue=1)] for by in scalings)
        for *sizes, warps in (*tiles, *scaled):
            blocks = {loop: self._clipped(loop, n) for loop, n in zip(best.blocks, sizes)}
            elements = math.prod(blocks.values())
            if best.warps:
                warps = max(min(warps, GpuTarget.most_warps, elements // GpuTarget.warp_size), 1)
            if elements <= LARGEST_TILE:
                found.append(dataclasses.replace(best, blocks=blocks, warps=warps))
        return found

    def _clipped(self, loop: str, block: int) -> int:
        """The nearest block size that the loop can have."""
        return self.nest.parts.get(loop) or max(
            min(block, next_power_of_two(self.extents[loop])), 1
        )

    def _loops(self, nest: Nest) -> tuple[Nest, Addresses]:
        return nest, Addresses(self.body, nest, self.strides, self.model)

    def _step(self, loop: str, config: KernelConfig) -> int:
        """How much of a loop one program, or one iteration inside it, takes."""
        return config.blocks.get(loop, 1)

    def _blocks_of(self, loop: str, config: KernelConfig) -> Size:
        return ceil_divide(self.nest.extents[loop], self._step(loop, config))

    def _lengths(self, loop: str) -> list[Size]:
        return [self.nest.extents[loop]]

    def _integers(self) -> set[Size]:
        """The largest that the kernel's index arithmetic can reach."""
        strides, offsets = self.strides, (offset for _, offset in self.addresses.offsets)
        last = [offset_of(tuple(n - 1 for n in value.shape), strides[value]) for value in strides]
        # A slice of at most one element may have any step, which is still a number in the source.
        steps = [node.attrs.get("step", 0) for node in self.body]
        steps += [abs(n) for at in offsets if isinstance(at, Expr) for n in at.terms.values()]
        return {*last, *steps, *self._logical_indices()}

    def _logical_indices(self) -> Iterable[Size]:
        return (x.type.numel for node in self.body for x in (*node.operands, *node.results))
