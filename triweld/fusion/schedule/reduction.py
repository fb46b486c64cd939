"""Scheduling reductions and scans. A row that fits one block is loaded just once."""

from __future__ import annotations

import math

from triweld.fusion.loops.reduction import ReductionNest, row_passes
from triweld.fusion.schedule.config import LARGEST_TILE, KernelConfig, halved_to_fill, warps_for
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.symbolic.indexing import next_power_of_two


class ReductionScheduler(Scheduler[ReductionNest]):
    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        """Each further pass over a long row reads it again: from L2, if the rows in flight fit."""
        work, rows = super().work(config, model), model.guess(self.nest.extents["x"])
        if self.extents["r"] <= config.blocks["r"] or not rows:
            return work
        stores_rows = any(each.loops == self.nest.domain for each in self.addresses.stores.values())
        passes = len(row_passes(self.body)) + stores_rows
        along_rows = {value for value, _ in self.addresses.varying_with("r", "r")}
        loaded = sum(map(model.bytes, along_rows & self.addresses.loads.keys()))
        in_flight = loaded * min(config.blocks["x"] * model.target.multiprocessors / rows, 1)
        again = loaded * max(passes - 1, 0)
        if in_flight <= model.target.cache_bytes:
            return work._replace(cached_bytes=again)
        return work._replace(bytes=work.bytes + again)

    def _step(self, loop: str, config: KernelConfig) -> int:
        return (loop == "x" and self.nest.part_size) or config.blocks[loop]

    def _has_contiguous_rows(self) -> bool:
        """Otherwise neighbouring rows are adjacent in memory, as when columns are summed."""
        return self.addresses.contiguous_bytes("r") >= self.addresses.contiguous_bytes("x")

    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]:
        rows, length = self.extents["x"], self.extents["r"]
        columns, programs = next_power_of_two(length), gpu.programs_to_fill
        if part_size := self.nest.part_size:  # it also holds an accumulator for each column
            block = min(max(gpu.reduction_tile // 2 // columns, 1), part_size)
            warps = warps_for(block * columns, per_thread=8, most=gpu.most_warps)
            return [KernelConfig({"x": block, "r": columns}, warps)]
        if self._has_contiguous_rows():
            columns = columns if columns <= gpu.longest_resident_row else gpu.looped_tile
            block = halved_to_fill(max(gpu.reduction_tile // columns, 1), 1, rows, programs)
            block = min(block, next_power_of_two(rows))
        else:
            block = max(gpu.reduction_tile // columns, gpu.transpose_tile)
            block = halved_to_fill(block, gpu.coalesced_columns, rows, programs)
            block = min(block, next_power_of_two(rows))
            columns = min(columns, gpu.looped_tile // block)
        warps = warps_for(block * columns, per_thread=16, most=gpu.most_warps)
        if columns < length:  # each reduction then keeps a tile of accumulators in registers
            crowding = math.ceil(len(self.nest.reduction_reads) / gpu.accumulator_tiles)
            columns = max(columns // next_power_of_two(crowding), 1)
        return [KernelConfig({"x": block, "r": columns}, warps)]

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        rows, columns = self.extents["x"], next_power_of_two(self.extents["r"])
        in_l1 = next_power_of_two(cpu.l1_bytes // 16)  # elements, for a few fp32 tiles at once
        if part_size := self.nest.part_size:
            block = min(max(in_l1 // (2 * columns), 1), part_size)
        elif self._has_contiguous_rows():
            columns = columns if columns <= cpu.longest_cached_row else cpu.smallest_block
            block = min(max(in_l1 // columns, 1), next_power_of_two(rows))
        else:  # each thread takes many neighbouring rows, so that it reads long contiguous runs
            least = max(cpu.smallest_block // columns, 4 * cpu.lanes)
            block = halved_to_fill(cpu.coalesced_columns, least, rows, cpu.multiprocessors)
            block = min(block, next_power_of_two(rows))
            if block * columns > LARGEST_TILE:
                columns = max(cpu.smallest_block // block, 1)
        return [KernelConfig({"x": block, "r": columns})]
