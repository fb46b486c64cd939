"""Scheduling a direct convolution that loops over its window.

A program takes *strips*: pixels that lie below each other on a GPU, and beside each other on a CPU.
Their windows overlap, so each loaded element and each weight serves several of them.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from triweld.fusion.limits import MOST_STRIP_SUMS
from triweld.fusion.loops.tiled import WindowSumNest
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Value
from triweld.graph.ops.parts import is_padded, look_through_padding
from triweld.graph.symbolic.expressions import (
    Size,
    ceil_divide,
    divisors_of,
    exact_quotient,
    product,
    variable,
    variables_of,
)
from triweld.graph.symbolic.indexing import (
    Index,
    Shape,
    channels_last_strides,
    counters,
    next_power_of_two,
    replaced,
)

CACHES_OF_IMAGES = 4  # a kernel whose images would fill L2 so many times gains by prefetching


class WindowSumScheduler(Scheduler[WindowSumNest]):
    @functools.cached_property
    def strip_height(self) -> int:
        """The height with the fewest instructions, of those that leave the chip enough threads."""
        rows, threads = self.specialisation.likely(self.nest.rows), self._threads_of_a_row

        def rank(height: int) -> tuple[bool, float]:
            strips = math.ceil(rows / height)
            is_starved = height > 1 and strips * threads < self._fewest_threads
            return is_starved, strips * self._instructions(height)

        return min(range(1, len(self._loads) + 1), key=rank)

    @property
    def strips(self) -> Size:
        """How many cover a column of pixels. The last may overlap the one before it."""
        return ceil_divide(self.nest.rows, self.strip_height)

    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        work, height = super().work(config, model), self.strip_height
        steps = (work.programs or 0) * model.guess(self.nest.extents["g"])
        lanes = steps * config.blocks["m"] * config.blocks["n"]
        return work._replace(
            steps=steps,
            waits=True,
            resident=max(work.resident // 3, 1),
            loop_instructions=lanes * self._instructions(height),
            global_accesses=lanes * self._loads[height - 1] / self._vector,
        )

    def masked_loops(self, config: KernelConfig) -> frozenset[str]:
        """With `m` if strips overlap, since only the first of two stores a row."""
        overlaps = self.strips * self.strip_height != self.nest.rows
        return super().masked_loops(config) | frozenset("m" * overlaps)

    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]:
        """In the best, each thread has one strip, of as many channels as one access takes."""
        channels, threads = self.extents["n"], gpu.strip_warps * gpu.warp_size
        vector = self._vector
        widths = [vector * lanes for lanes in (16, 8, 4, 2, 1) if 8 <= vector * lanes <= 64]
        columns = min(widths, key=lambda width: math.ceil(channels / width) * (width + 4))
        blocks = {"m": threads * vector // columns, "n": columns}
        best = KernelConfig(blocks, gpu.strip_warps, most_registers=gpu.strip_registers)
        return self._around(best, gpu.strip_scalings)

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        columns = min(next_power_of_two(self.extents["n"]), cpu.pixel_tile[1])
        best = KernelConfig({"m": cpu.shortest_tiled_axis, "n": columns})
        return self._around(best, cpu.tile_scalings)

    def _lengths(self, loop: str) -> list[Size]:
        if loop != "m":
            return super()._lengths(loop)
        batch, _, _, *others = self.nest.anchor.result.shape
        return [batch * self.strips * product(others)]

    def _blocks_of(self, loop: str, config: KernelConfig) -> Size:
        return ceil_divide(self._lengths(loop)[0], self._step(loop, config))

    @property
    def _tallest(self) -> int:
        return min(self.specialisation.smallest(self.nest.rows), GpuTarget.tallest_strip)

    @property
    def _vector(self) -> int:
        """How many channels one access takes."""
        most = ALIGNMENT // self.nest.anchor.operands[0].dtype.itemsize
        return math.gcd(most, self.specialisation.divisor(self.nest.extents["n"]))

    @property
    def _threads_of_a_row(self) -> float:
        rows = max(self.specialisation.likely(self.nest.rows), 1)
        return self.extents["m"] / rows * self.extents["n"] / self._vector

    @property
    def _fewest_threads(self) -> int:
        return self.model.target.programs_to_fill * GpuTarget.strip_warps * GpuTarget.warp_size

    def _instructions(self, height: int) -> float:
        """Those of one step for one channel. A loaded element is also addressed and widened."""
        return height * self.nest.taps + 2 * self._loads[height - 1]

    @functools.cached_property
    def _loads(self) -> list[int]:
        """How many distinct elements one step reads, for each height of a strip from 1 on."""
        nest, tallest = self.nest, max(self._tallest, 1)
        shape, top = nest.anchor.result.shape, variable("top", nest.rows - tallest + 1)
        seen, counts, step = set(), [], nest.counter("g")
        for row in range(tallest):
            for tap in range(nest.taps):
                at = *replaced(counters(shape), nest.axis % len(shape), top + row), step, tap
                seen |= {look_through_padding(x, at) for x in nest.anchor.operands}
            counts.append(len(seen))
        return counts


class Stream(NamedTuple):
    """A tensor that the visits pass through in order, and how far `ahead` to fetch it."""

    tensor: Value
    size: Size
    ahead: Size


class StripScheduler(WindowSumScheduler):
    """A CPU sums one strip in its registers, for one vector of channels or a few."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        cpu = self.model.target
        assert isinstance(cpu, CpuTarget)
        self.cpu, self.lanes = cpu, cpu.lanes
        self.uses_int64 = True  # C adds a constant to such an index as part of the load
        nest, channels = self.nest, self.nest.extents["n"]
        reads = nest.reads(nest.anchor, nest.index_map_of(nest.anchor))
        image, weights = (look_through_padding(x, read.at) for x, read in reads)
        self._is_dense = "n" not in variables_of(image.at)
        self.has_blocked_weights = self.lanes in divisors_of(weights.at, "n")
        self.group_width = self._width_of(image.at) or channels
        # Then all pixels pass by a few vectors' weights, which stay in the cache.
        share = cpu.cache_bytes // cpu.multiprocessors // 2
        self.keeps_weights = self.model.bytes(weights.value) > share
        self._image, self._weights = image.value, weights.value

    @property
    def goes_by_channels(self) -> bool:
        """Whether threads share out the channels. With few rows, each would read the others'."""
        shape, threads = self._image.shape, self.cpu.multiprocessors
        rows = self.model.guess(product(shape[:1] + shape[2:-1]))
        is_short = not self._is_dense and rows < threads * (self.nest.taps + 1)
        return self.keeps_weights or (is_short and len(shape) > 3)

    @functools.cached_property
    def tile(self) -> tuple[int, int]:
        """The pixels and the vectors that take the fewest cycles, of those that fit."""
        rows, taps, cpu = self.nest.rows, self.nest.taps, self.cpu
        is_wide = self._is_dense or self.group_width != self.nest.extents["n"]
        whole = [k for k in range(2, 6) if is_wide and exact_quotient(self._vectors, k)]
        tiles = [
            (height, vectors)
            for vectors in (1, *whole)
            for height in range(1, len(self._loads) + 1)
            if height * vectors <= max(cpu.registers - taps * vectors - 1, cpu.products_in_flight)
            and height * vectors <= MOST_STRIP_SUMS
        ]

        def rank(tile: tuple[int, int]) -> float:
            strips = math.ceil(rows / tile[0]) if isinstance(rows, int) else 1 / tile[0]
            return strips * self._cycles(*tile) / tile[1]

        return min(tiles, key=rank)

    @property
    def strip_height(self) -> int:  # type: ignore[override]
        return self.tile[0]

    def visits(self, height: int) -> Shape:
        """The images, groups and sets of vectors, and then the rows and the strips of each."""
        batch, channels, *rows, length = self.nest.anchor.result.shape
        sets = self._vectors // self.tile[1]
        return batch, channels // self.group_width, sets, *rows, ceil_divide(length, height)

    def streams(self) -> list[Stream]:
        """The tensors to prefetch. The hardware does not foresee a strip's scattered accesses."""
        _, groups, sets, *_ = self.visits(1)
        if self.keeps_weights:  # those of the next set
            size = self._weights.type.numel
            return [Stream(self._weights, size, size // (groups * sets))] * self.has_blocked_weights
        image, shape = self._image, self.nest.anchor.result.shape
        alike = dict.fromkeys(x for x, _ in self.addresses.offsets if x.shape == shape)
        images = [x for x in alike | {image: None} if x in self.strides and x.rank == len(shape)]
        images = [x for x in images if self.strides[x] == channels_last_strides(x.shape)]
        is_far = sum(map(self.model.bytes, images)) > CACHES_OF_IMAGES * self.cpu.cache_bytes
        if not (is_far and image in images):
            return []
        below = self.nest.taps // 2 + (self.nest.taps > 1)  # the rows that the window reaches
        ahead = {image: below * self.strides[image][-2]}
        return [Stream(x, x.type.numel, ahead.get(x, 0)) for x in images]

    @property
    def reads_planes(self) -> bool:
        """Whether its image is large and has channels first, as a network's cold input does."""
        is_large = self.model.bytes(self._image) > self.cpu.l1_bytes
        return self._is_dense and is_large and self.strides.get(self._image, ())[-1:] == (1,)

    def programs(self, config: KernelConfig) -> Size:
        return self.cpu.multiprocessors * self.cpu.balancing_programs

    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        steps = model.guess(product(self.visits(self.strip_height)) * self.nest.extents["g"])
        flops = 2 * model.guess(self.nest.anchor.operands[0].type.numel)
        idle = max(steps * self._cycles(*self.tile) * self.lanes - flops / 4, 0)
        work = Scheduler.work(self, config, model)
        return work._replace(
            flops=flops, dtype=torch.float32, instructions=work.instructions + idle
        )

    def masked_loops(self, config: KernelConfig) -> frozenset[str]:
        overlaps = self.strips * self.strip_height != self.nest.rows
        return frozenset("m" * overlaps + "n" * self._is_ragged)

    def enlarged(self, config: KernelConfig, masked: frozenset[str]) -> KernelConfig:
        return config

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        return [KernelConfig({"m": 1, "n": self.lanes})]

    @property
    def _tallest(self) -> int:
        """A shorter row goes pixel by pixel. The likely length is the top of a size class."""
        known, rows = self.specialisation, self.nest.rows
        return min(max(known.smallest(rows), known.likely(rows) // 2), MOST_STRIP_SUMS)

    @property
    def _vectors(self) -> Size:
        """How many cover a group."""
        return ceil_divide(self.group_width, self.lanes)

    @property
    def _is_ragged(self) -> bool:
        return exact_quotient(self.group_width, self.lanes) is None

    def _width_of(self, at: Index) -> int | None:
        """How many channels share a quotient in that index, unless a vector holds several such."""
        found = (n for n in divisors_of(at, "n") if isinstance(n, int) and self.lanes // 2 % n)
        return min(found, default=None)

    def _cycles(self, height: int, vectors: int) -> float:
        """Those of one step. A cycle has two products, and loads hold them up a little."""
        products = max(height * vectors, self.cpu.products_in_flight) * self.nest.taps
        loads = self._loads[height - 1] + (vectors - 1) * self.nest.taps
        if self._is_ragged and 1 < vectors != self._vectors:  # the last is behind a branch
            loads += self._loads[height - 1]
        if height == self.nest.rows:
            products -= vectors * self._taps_in_the_padding
        return max(products, loads) / 2 + loads / 8 + 1

    @functools.cached_property
    def _taps_in_the_padding(self) -> int:
        """Those that a step leaves out, if its strip is a whole row."""
        nest = self.nest
        *row, _ = counters(nest.anchor.result.shape)
        places = itertools.product(range(self._tallest), [nest.counter("g")], range(nest.taps))
        reads = (look_through_padding(nest.anchor.operands[0], (*row, *at)) for at in places)
        return sum(is_padded(read.value) for read in reads)
