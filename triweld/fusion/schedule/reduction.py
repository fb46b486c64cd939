"""Scheduling reductions and scans. A row that fits one block is loaded just once."""

from __future__ import annotations

import dataclasses
import functools
import math

from triweld.fusion.loops.one_hot import one_hot_sum
from triweld.fusion.loops.reduction import ReductionNest, needs_a_storing_pass, row_passes
from triweld.fusion.memory.order import subloops_of
from triweld.fusion.schedule.coalescing import Addresses
from triweld.fusion.schedule.config import LARGEST_TILE, KernelConfig, halved_to_fill, warps_for
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Value
from triweld.graph.ops.pointwise import Pointwise, cast
from triweld.graph.ops.reductions import Scan
from triweld.graph.scans import associative_scan
from triweld.graph.symbolic.expressions import substitute
from triweld.graph.symbolic.indexing import flatten, inverse_order, next_power_of_two, picked


class ReductionScheduler(Scheduler[ReductionNest]):
    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        """With each further pass over a long row, which is from L2 if the rows in flight fit."""
        work, rows = super().work(config, model), model.guess(self.nest.extents["x"])
        if part_size := self.nest.part_size:
            steps = (work.programs or 0) * math.ceil(part_size / config.blocks["x"])
            work = work._replace(steps=steps, waits=True)
        elif config.blocks["r"] > 1 and (self._loaded_across_rows or self._gathers_across_rows()):
            work = work._replace(strided_results=rows * len(self.nest.reduction_reads))
        if self.extents["r"] <= config.blocks["r"] or not rows:
            return work
        passes = needs_a_storing_pass(self.body, self.nest, self.addresses.stores) + sum(
            not all(one_hot_sum(node, self.nest) for node, _ in members)
            for members in row_passes(self.body)
        )
        blocks = math.ceil(model.guess(self.nest.extents["r"]) / config.blocks["r"])
        work = work._replace(steps=(work.programs or 0) * passes * blocks, waits=True)
        along_rows = {value for value, _ in self.addresses.varying_with("r", "r")}
        loaded = sum(map(model.bytes, along_rows & self.addresses.loads.keys()))
        in_flight = loaded * min(config.blocks["x"] * model.target.multiprocessors / rows, 1)
        again = loaded * max(passes - 1, 0)
        if in_flight <= model.target.cache_bytes:
            return work._replace(cached_bytes=again)
        return work._replace(bytes=work.bytes + again)

    def _loops(self, nest: ReductionNest) -> tuple[ReductionNest, Addresses]:
        """Loops that visit the rows, and the elements of each, in the order of the largest load."""
        addresses, model = super()._loops(nest)[1], self.model
        loads = [each for each in addresses.offsets if each[0] in addresses.loads]
        if nest.part_size or not loads:
            return nest, addresses
        _, offset = max(loads, key=lambda load: model.bytes(load[0]))
        has_scans = any(isinstance(node.op, Scan) for node in nest.reduction_reads)
        orders = {}
        for loop in "x" if has_scans else "xr":
            subloops = subloops_of(offset, loop, nest.extents[loop], model)
            sizes, strides = tuple(x.size for x in subloops), tuple(x.stride for x in subloops)
            order = model.memory_order(strides)
            if all(strides) and list(order) != sorted(order):
                at = picked(nest.index(loop, picked(sizes, order)), inverse_order(order))
                orders[loop] = flatten(at, sizes)
        return super()._loops(nest.renumbered(orders)) if orders else (nest, addresses)

    def _step(self, loop: str, config: KernelConfig) -> int:
        return (loop == "x" and self.nest.part_size) or config.blocks[loop]

    def _clipped(self, loop: str, block: int) -> int:
        """With column sums, a program holds whole rows, and its blocks of them divide its part."""
        if part_size := self.nest.part_size:
            whole_row = next_power_of_two(self.extents["r"])
            return whole_row if loop == "r" else math.gcd(max(block, 1), part_size)
        return super()._clipped(loop, block)

    @property
    def _scans_tuples(self) -> bool:
        return any(node.op is associative_scan for node in self.body)

    def _has_contiguous_rows(self) -> bool:
        """Whether the reduced axis is the contiguous one, in most of the bytes."""
        return self.addresses.contiguous_bytes("r") >= self.addresses.contiguous_bytes("x")

    @functools.cached_property
    def _loaded_across_rows(self) -> list[Value]:
        """The tensors in which rows are adjacent, so that a program has to take several at once."""
        addresses = self.addresses
        tiles = (each for each in addresses.varying_with("r", "x") if each[0] in addresses.loads)
        return [x for x, at in tiles if addresses.step(at, "x") == 1 != addresses.step(at, "r")]

    def _gathers_across_rows(self) -> bool:
        """Whether rows are adjacent in a tensor that is gathered along them, as experts are."""
        addresses = self.addresses
        offsets = (at for _, at in addresses.offsets if "r" in addresses.gathered_loops(at))
        return any(addresses.step(at, "x") == 1 for at in offsets)

    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]:
        """The best config, TorchInductor's choice, a row that stays in registers, and others."""
        best, row = self._best_on(gpu), next_power_of_two(self.extents["r"])
        if self.nest.part_size:
            return self._around(best, gpu.row_scalings)
        tiles: list[tuple[int, ...]] = []
        if not self._has_contiguous_rows() or self._loaded_across_rows:
            tiles += gpu.column_tiles
        elif row < gpu.reduction_tile:
            tiles.append((gpu.reduction_tile // 2 // row, row, 1))
        else:
            tiles.append((2 * gpu.reduction_tile // row, gpu.reduction_tile, gpu.most_warps))
            tiles += [(1, row, gpu.most_warps)] * (row <= gpu.longest_tried_row)
        return [self._with_its_loop(x, gpu) for x in self._around(best, gpu.row_scalings, *tiles)]

    def _best_on(self, gpu: GpuTarget) -> KernelConfig:
        rows, length = self.extents["x"], self.extents["r"]
        columns, programs = next_power_of_two(length), gpu.programs_to_fill
        if part_size := self.nest.part_size:  # it also holds an accumulator for each column
            block = min(max(gpu.reduction_tile // 2 // columns, 1), part_size)
            warps = warps_for(block * columns, per_thread=8, most=gpu.most_warps)
            return KernelConfig({"x": block, "r": columns}, warps)
        across, per_thread = self._loaded_across_rows, 16
        if self._has_contiguous_rows() and not across:
            columns = columns if columns <= gpu.longest_resident_row else gpu.looped_tile
            block = halved_to_fill(max(gpu.reduction_tile // columns, 1), 1, rows, programs)
            block = min(block, next_power_of_two(rows))
        elif self._is_better_held_whole(gpu):
            block = min(gpu.longest_resident_row // columns, next_power_of_two(rows))
            per_thread *= 2
        else:
            block = max(gpu.reduction_tile // columns, gpu.transpose_tile)
            least = max(
                (gpu.columns_at_once(x.dtype) for x in across), default=gpu.coalesced_columns
            )
            # Each warp of a scan combines the totals of all those before it.
            tile = gpu.looped_tile // (2 if self._scans_tuples else 1)
            if gpu.is_starved_by(rows // least) and self._is_in_the_cache():
                # Partial results, say. Half of each sector is wasted, for programs enough.
                least //= 2
                tile, per_thread = 2 * tile, 2 * per_thread
            block = halved_to_fill(block, least, rows, programs)
            block = min(block, next_power_of_two(rows))
            columns = min(columns, max(tile // block, 1))
        warps = warps_for(block * columns, per_thread, most=gpu.most_warps)
        if columns < length or across:  # the tiles of accumulators and of loads fill the registers
            loads = len(set(self.addresses.varying_with("r", "x")))
            reductions = len(self.nest.reduction_reads)
            crowding = max(reductions / gpu.accumulator_tiles, loads / gpu.loaded_tiles)
            columns = max(columns // next_power_of_two(math.ceil(crowding)), 1)
            itemsize = min((x.dtype.itemsize for x in across), default=ALIGNMENT)
            is_narrow = block * columns * itemsize < warps * gpu.warp_size * ALIGNMENT
            if across and is_narrow and reductions > 2 * gpu.accumulator_tiles:
                # Half the threads have twice the registers each, and so keep their loads wide.
                warps = min(warps, max(warps // 2, gpu.strip_warps))
        return KernelConfig({"x": block, "r": columns}, warps)

    def _with_its_loop(self, config: KernelConfig, gpu: GpuTarget) -> KernelConfig:
        """`config` with the form of the loop along the row that suits its blocks."""
        steps = math.ceil(self.extents["r"] / config.blocks["r"])
        peeled, most = steps > 1 and self._has_padded_rows, self._most_registers(steps, gpu)
        return dataclasses.replace(config, peeled=peeled, most_registers=most)

    def _most_registers(self, steps: int, gpu: GpuTarget) -> int | None:
        """A limit for a short sum of 16-bit columns, which ptxas would unroll and spill."""
        itemsizes = [x.dtype.itemsize for x in self._loaded_across_rows]
        is_one_sum = len(self.nest.reduction_reads) == len(self.addresses.loads) == 1
        is_unrolled = itemsizes == [2] and is_one_sum and steps in gpu.unrolled_sum_steps
        is_bare = all(node.op is cast for node in self.body if isinstance(node.op, Pointwise))
        return gpu.unrolled_sum_registers if is_unrolled and is_bare else None

    def _is_better_held_whole(self, gpu: GpuTarget) -> bool:
        """Whether rows that are transposed as they load, and read twice, fit a larger tile."""
        block = gpu.longest_resident_row // next_power_of_two(self.extents["r"])
        fits = gpu.coalesced_columns <= block <= 2 * gpu.coalesced_columns
        is_light = len(set(self.addresses.varying_with("r", "x"))) <= gpu.loaded_tiles // 2
        is_read_twice = needs_a_storing_pass(self.body, self.nest, self.addresses.stores)
        return fits and is_light and is_read_twice and self._has_contiguous_rows()

    def _is_in_the_cache(self) -> bool:
        return self.addresses.bytes_moved(self.model) <= self.model.target.cache_bytes / 2

    @functools.cached_property
    def _has_padded_rows(self) -> bool:
        """Whether some rows start on 16 bytes and end short of them, so that a mask cuts a load."""
        known, length = self.specialisation, self.nest.extents["r"]
        return self.is_aligned and any(
            known.divisor(length) * x.dtype.itemsize % ALIGNMENT
            and not known.divisor(substitute(offset, {"r": 0})) * x.dtype.itemsize % ALIGNMENT
            for x, offset in self.addresses.varying_with("r", "x")
            if self.addresses.step(offset, "r") == 1
        )

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        rows, columns = self.extents["x"], next_power_of_two(self.extents["r"])
        in_l1 = next_power_of_two(cpu.l1_bytes // 16)  # elements, for a few fp32 tiles at once
        if part_size := self.nest.part_size:
            block = min(max(in_l1 // (2 * columns), 1), part_size)
        elif self._has_contiguous_rows():
            columns = columns if columns <= cpu.longest_cached_row else cpu.smallest_block
            block = min(max(in_l1 // columns, 1), next_power_of_two(rows))
        elif self._scans_tuples:
            # A step along the row then combines whole vectors of neighbouring rows.
            programs = cpu.balancing_programs * cpu.multiprocessors
            block = halved_to_fill(cpu.coalesced_columns, 16 * cpu.lanes, rows, programs)
            block, columns = min(block, next_power_of_two(rows)), 1
        else:  # each thread takes many neighbouring rows, so that it reads long contiguous runs
            least = max(cpu.smallest_block // columns, 4 * cpu.lanes)
            block = halved_to_fill(cpu.coalesced_columns, least, rows, cpu.multiprocessors)
            block = min(block, next_power_of_two(rows))
            if block * columns > LARGEST_TILE:
                columns = max(cpu.smallest_block // block, 1)
        return self._around(KernelConfig({"x": block, "r": columns}), cpu.row_scalings)
