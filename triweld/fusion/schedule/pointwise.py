"""Scheduling kernels that are bound by memory and have no inner loop."""

from __future__ import annotations

from triweld.fusion.loops.nest import LoopNest
from triweld.fusion.loops.pointwise import PointwiseNest
from triweld.fusion.loops.tiled import TiledNest, TransposeNest
from triweld.fusion.schedule.coalescing import Addresses
from triweld.fusion.schedule.config import KernelConfig, halved_to_fill, warps_for
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.symbolic.expressions import product
from triweld.graph.symbolic.indexing import Axes, next_power_of_two, picked


class PointwiseScheduler(Scheduler[LoopNest]):
    """It also takes scatters, and the partial reductions of tiles."""

    def _loops(self, nest: LoopNest) -> tuple[LoopNest, Addresses]:
        """A flat loop follows the output's layout. If an input lies across it, tiles do better."""
        flat, model, output = super()._loops(nest)[1], self.model, self.body.outputs[-1]
        is_one_shape = all(value.shape == output.shape for value in self.body.outputs)
        if not (isinstance(nest, PointwiseNest) and is_one_shape and flat.uncoalesced_bytes()):
            return nest, flat
        *outer, inner = model.memory_order(self.strides[output])
        lengths = list(map(model.guess, output.shape))
        tiled = [
            self._in_tiles((*(other for other in outer if other != axis), axis, inner))
            for axis in outer
            if min(lengths[axis], lengths[inner]) >= model.target.shortest_tiled_axis
        ]
        best = min([flat, *tiled], key=Addresses.uncoalesced_bytes)
        return best.nest, best

    def _in_tiles(self, order: Axes) -> Addresses:
        *batch, rows, columns = picked(self.body.outputs[-1].shape, order)
        nest = TransposeNest(b=product(batch), m=rows, n=columns)
        return Addresses(self.body, nest, self.strides, self.model, lambda _: order)

    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]:
        if isinstance(self.nest, TiledNest):
            columns = self.nest.part_size or gpu.transpose_tile
            return [KernelConfig({"m": max(gpu.looped_tile // columns, 1), "n": columns}, warps=8)]
        numel, is_crowded = (
            self.extents["x"],
            len(self.addresses.whole_tiles()) > gpu.tensors_at_full_block,
        )
        block = gpu.pointwise_block // 2 if is_crowded else gpu.pointwise_block
        block = halved_to_fill(block, gpu.smallest_pointwise_block, numel, gpu.programs_to_fill)
        clipped = min(block, max(next_power_of_two(numel), gpu.warp_size))
        return [KernelConfig({"x": clipped}, warps_for(block, per_thread=4, most=4))]

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        if isinstance(self.nest, TiledNest):
            columns = self.nest.part_size or cpu.transpose_tile
            return [KernelConfig({"m": cpu.transpose_tile, "n": columns})]
        numel, programs = self.extents["x"], cpu.balancing_programs * cpu.multiprocessors
        block = halved_to_fill(cpu.pointwise_block, cpu.smallest_block, numel, programs)
        return [KernelConfig({"x": min(block, next_power_of_two(numel))})]
