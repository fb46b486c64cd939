"""Scheduling a grouped GEMM. The sizes of its groups are not known, so it is taken as a batch."""

from __future__ import annotations

import math

from triweld.fusion.loops.gemm import GroupedGemmNest
from triweld.fusion.schedule.config import KernelConfig
from triweld.fusion.schedule.gemm import GemmScheduler
from triweld.fusion.schedule.gemm_configs import ranked_configs
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.symbolic.expressions import Size, smaller


class GroupedGemmScheduler(GemmScheduler):
    nest: GroupedGemmNest

    @property
    def spare_row_tiles(self) -> Size:
        """One more tile for each group of rows, which may end in a ragged one. The rest idle."""
        nest = self.nest
        return smaller(nest.ends.shape[0], nest.extents["m"]) if nest.grouped_loop == "m" else 0

    def masked_loops(self, config: KernelConfig) -> frozenset[str]:
        return super().masked_loops(config) | {self.nest.grouped_loop}

    def _blocks_of(self, loop: str, config: KernelConfig) -> Size:
        return super()._blocks_of(loop, config) + (self.spare_row_tiles if loop == "m" else 0)

    def _as_dense(self, extents: dict[str, int]) -> dict[str, int]:
        groups = max(self.model.guess(self.nest.ends.shape[0]), 1)
        if self.nest.grouped_loop == "k":
            return extents | {"k": math.ceil(extents.get("k", 0) / groups)}
        groups = max(min(groups, extents["m"]), 1)
        return extents | {"b": groups, "m": math.ceil(extents["m"] / groups)}

    def _cpu_configs(self, cpu: CpuTarget) -> list[KernelConfig]:
        """Configs with room for twice the average group, since a block's unused part is free."""
        loop, extents = self.nest.grouped_loop, self._problem.extents
        roomy = {**extents, loop: min(2 * extents[loop], self.extents[loop])}
        return ranked_configs(self._problem._replace(extents=roomy), self.model)

    def _has_descriptors(self) -> bool:
        """Whether TMA can load. It may read on into the next group's rows, but not its depth."""
        is_by_rows = self.nest.grouped_loop == "m" and self._runs(in_the_main_loop=True) is not None
        return is_by_rows and super()._has_descriptors()

    def _may_peel(self) -> bool:
        return False

    def _runs(self, in_the_main_loop: bool) -> list[tuple[str, bool]] | None:
        """As for a plain GEMM, but a group may start anywhere."""
        runs = super()._runs(in_the_main_loop)
        return None if any(loop == self.nest.grouped_loop for loop, _ in runs or ()) else runs
