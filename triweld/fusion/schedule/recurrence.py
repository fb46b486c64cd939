"""Scheduling a recurrence.

Programs never wait for each other, so one launch for all steps can divide only the batch. A launch
for each step divides the units too, and each thread then reads only its part of the weight.
"""

from __future__ import annotations

import dataclasses
import math

from triweld.fusion.loops.recurrence import RecurrenceNest
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS, KernelConfig
from triweld.fusion.schedule.scheduler import Scheduler
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.symbolic.expressions import Size, ceil_divide, larger, smaller

FEW_ROWS = 4  # fewer take as long, since they wait for the weight
MANY_ROWS = 32  # for each thread; reading others' states then costs more than the whole weight


class RecurrenceScheduler(Scheduler[RecurrenceNest]):
    def programs(self, config: KernelConfig) -> Size:
        """Blocks of units times equal shares of the rows. On a CPU masked rows are free."""
        target, rows, shares = self.model.target, self.nest.extents["m"], super().programs(config)
        threads = target.multiprocessors if isinstance(target, CpuTarget) else 1
        blocks, most = self._parts(config), rows
        if config.stepwise:
            shares = larger(shares, smaller(rows // (MANY_ROWS * threads), 1) * threads)
            most = larger(rows // FEW_ROWS, 1)
        even = threads // math.gcd(threads, blocks)
        return blocks * smaller(ceil_divide(shares, even) * even, most)

    def masked_loops(self, config: KernelConfig) -> frozenset[str]:
        return super().masked_loops(config) | {"m"}

    def work(self, config: KernelConfig, model: TimeModel) -> Work:
        weight, programs = self.nest.anchor.operands[0], model.guess(self.programs(config))
        rows, steps = (model.guess(self.nest.extents[loop]) for loop in "mg")
        return Work(
            bytes=sum(map(model.bytes, (*self.body.inputs, *self.body.outputs))),
            flops=2 * steps * rows * model.guess(weight.type.numel),
            cached_bytes=steps * programs / self._parts(config) * model.bytes(weight),
            dtype=weight.dtype,
            programs=programs,
        )

    def _parts(self, config: KernelConfig) -> int:
        """Among how many programs the units are divided."""
        return self.model.guess(self._blocks_of("n", config)) if config.stepwise else 1

    def _gpu_configs(self, gpu: GpuTarget) -> list[KernelConfig]:
        return [self._config(16, n, k, warps=8) for n, k in ((64, 16), (32, 32), (16, 16))]

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        whole, threads = [self._config(64, n, 1024) for n in (256, 64, 1024)], cpu.multiprocessors
        if threads == 1 or not self.nest.has_a_large_weight:
            return whole
        n = next((n for n in (256, 128) if self.extents["n"] % (n * threads) == 0), 64)
        return [dataclasses.replace(self._config(64, n, 1024), stepwise=True), *whole]

    def _config(self, *sizes: int, warps: int = 0) -> KernelConfig:
        blocks = {x: max(self._clipped(x, n), SMALLEST_DOT_AXIS) for x, n in zip("mnk", sizes)}
        # With no loop over `k`, a pipeline might fetch a state before it has been stored.
        return KernelConfig(blocks, warps, stages=2 if self.extents["k"] > blocks["k"] else 1)
