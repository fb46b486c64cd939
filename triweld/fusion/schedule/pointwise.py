"""Scheduling kernels that are bound by memory and have no inner loop."""

from __future__ import annotations

import functools
import math

from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.pointwise import PointwiseNest
from triweld.fusion.loops.tiled import TiledNest, TransposeNest
from triweld.fusion.memory.order import digits_of
from triweld.fusion.schedule.coalescing import Addresses
from triweld.fusion.schedule.config import KernelConfig, halved_to_fill, warps_for
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.ops.patches import Window
from triweld.graph.ops.views import windows
from triweld.graph.symbolic.expressions import Size, exact_quotient, product
from triweld.graph.symbolic.indexing import Shape, next_power_of_two


class PointwiseScheduler(Scheduler[LoopNest]):
    """It also takes scatters, and the partial reductions of tiles."""

    def _loops(self, nest: LoopNest) -> tuple[LoopNest, Addresses]:
        """A flat loop follows the output's layout. If an input lies across it, tiles do better."""
        flat = super()._loops(nest)[1]
        if isinstance(nest, PointwiseNest) and (channels := self._channels()) is not None:
            pixels = exact_quotient(nest.extents["x"], channels)
            assert pixels is not None
            return super()._loops(TransposeNest(b=1, m=pixels, n=channels))
        if not (isinstance(nest, PointwiseNest) and flat.uncoalesced_bytes()):
            return nest, flat
        shapes = dict.fromkeys(
            filter(None, (self._tile_for(offset, nest) for _, offset in flat.offsets))
        )
        nests = (TransposeNest(b=b, m=m, n=n) for b, m, n in shapes)
        tiled = (Addresses(self.body, each, self.strides, self.model) for each in nests)
        best = min([flat, *tiled], key=Addresses.uncoalesced_bytes)
        return best.nest, best

    @functools.cached_property
    def _has_windows(self) -> bool:
        return any(isinstance(node.op, Window) or node.op is windows for node in self.body)

    def _channels(self) -> Size | None:
        """Where a window slides over an image with channels last, a tile is pixels by channels.

        Each tap's bounds are then checked once for a pixel, and its weights loaded once for a tile.
        """
        images = (x for x in self.body.outputs if x.rank > 2 and self._has_windows)
        found = {x.shape[1] for x in images if self.strides[x][1] == 1 != x.shape[1]}
        return found.pop() if len(found) == 1 else None

    def _tile_for(self, offset: Size, flat: LoopNest) -> Shape | None:
        """The flat loop as `[b, m, n]`, so that this access is contiguous along `m`."""
        model, digits = self.model, digits_of(offset, "x", flat.extents["x"], self.model)
        for position in (k for k, digit in enumerate(digits) if digit.stride == 1):
            groups = digits[:position], digits[position : position + 1], digits[position + 1 :]
            b, m, n = (product(digit.size for digit in group) for group in groups)
            rows = model.guess(m) if isinstance(model.target, CpuTarget) else math.inf
            if min(rows, model.guess(n)) >= model.target.shortest_tiled_axis:
                return b, m, n
        return None

    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]:
        if isinstance(self.nest, TransposeNest) and self._has_windows:
            columns = min(next_power_of_two(self.extents["n"]), gpu.transpose_tile)
            return [KernelConfig({"m": gpu.reduction_tile // columns, "n": columns}, warps=4)]
        if isinstance(self.nest, TiledNest):
            rows = min(next_power_of_two(self.extents["m"]), gpu.transpose_tile)
            widest = max(next_power_of_two(self.extents["n"]), gpu.transpose_tile)
            columns = self.nest.part_size or min(max(gpu.looped_tile // rows, 1), widest)
            rows = max(gpu.looped_tile // columns, 1) if self.nest.part_size else rows
            return [KernelConfig({"m": rows, "n": columns}, warps_for(rows * columns, 16, most=8))]
        numel, is_crowded = (
            self.extents["x"],
            len(self.addresses.whole_tiles()) > gpu.tensors_at_full_block,
        )
        block = gpu.pointwise_block // 2 if is_crowded else gpu.pointwise_block
        block = halved_to_fill(block, gpu.smallest_pointwise_block, numel, gpu.programs_to_fill)
        clipped = min(block, max(next_power_of_two(numel), gpu.warp_size))
        return [KernelConfig({"x": clipped}, warps_for(block, per_thread=4, most=4))]

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        if isinstance(self.nest, TransposeNest) and self._has_windows:
            columns = min(next_power_of_two(self.extents["n"]), cpu.windowed_columns)
            programs = cpu.balancing_programs * cpu.multiprocessors
            programs = math.ceil(programs / math.ceil(self.extents["n"] / columns or 1))
            rows = halved_to_fill(
                cpu.windowed_rows, cpu.transpose_tile, self.extents["m"], programs
            )
            return [KernelConfig({"m": rows, "n": columns})]
        if isinstance(self.nest, TiledNest):
            columns = self.nest.part_size or cpu.transpose_tile
            return [KernelConfig({"m": cpu.transpose_tile, "n": columns})]
        numel, programs = self.extents["x"], cpu.balancing_programs * cpu.multiprocessors
        block = halved_to_fill(cpu.pointwise_block, cpu.smallest_block, numel, programs)
        return [KernelConfig({"x": min(block, next_power_of_two(numel))})]
