"""The settings of the fusion passes."""

from __future__ import annotations

from dataclasses import dataclass

from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.passes.base import PassContext


@dataclass(frozen=True)
class FusionSettings:
    """Without `fuse`, each op that computes anything gets a kernel of its own."""

    model: TimeModel
    fuse: bool = True

    @staticmethod
    def of(context: PassContext) -> FusionSettings:
        """A pass manager holds settings by name, since users' passes have their own."""
        given = context.settings
        model = TimeModel(find_target(given.get("target", DEFAULT_TARGET)), given.get("hints", {}))
        return FusionSettings(model, given.get("fuse", True))

    def by_name(self) -> dict[str, object]:
        return {"target": self.model.target, "hints": self.model.hints, "fuse": self.fuse}
