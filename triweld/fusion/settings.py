"""The settings of the fusion passes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from triweld.fusion.offers import Offers
from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Value
from triweld.graph.passes.base import PassContext
from triweld.graph.passes.folding import known_values
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Shape
from triweld.support.flags import DEFAULT_FLAGS, Flags

_NAMED = ("fuse", "strides", "gemm", "convolution", "offers", "attention", "flags", "has_setup")


@dataclass(frozen=True)
class FusionSettings:
    """What guides the fusion passes. Without `fuse`, each op that computes gets a kernel.

    `strides` are the likely ones of the inputs that are not dense. `gemm`, `convolution` and
    `attention` are the user's options, and `flags` are torch's. With `has_setup`, work on constants
    runs only once.
    """

    model: TimeModel
    fuse: bool = True
    strides: Mapping[Value, Shape] = field(default_factory=dict)
    gemm: str = "auto"
    convolution: str = "auto"
    offers: Offers = field(default_factory=Offers)
    attention: str = "auto"
    flags: Flags = DEFAULT_FLAGS
    has_setup: bool = False

    @staticmethod
    def of(context: PassContext) -> FusionSettings:
        """A pass manager holds settings by name, since users' passes have their own."""
        given = context.settings
        target = find_target(given.get("target", DEFAULT_TARGET))
        model = TimeModel(target, given.get("hints", {}), given.get("tf32", False))
        rest = {name: given[name] for name in _NAMED if name in given}
        return FusionSettings(model, **rest)

    def known_in(self, program: Program) -> set[Value]:
        """The values that cost a run nothing, in whichever layout it wants them."""
        return known_values(program) if self.has_setup else set()

    def by_name(self) -> dict[str, object]:
        model = {"target": self.model.target, "hints": self.model.hints, "tf32": self.model.tf32}
        return model | {name: getattr(self, name) for name in _NAMED}
