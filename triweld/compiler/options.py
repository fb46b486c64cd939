"""The options of a compilation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from triweld.fusion.attention.fusing import fuse_attention
from triweld.fusion.targets.calibration import calibrated
from triweld.fusion.targets.gpu import target_of
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import Target
from triweld.graph.passes.base import Pass, find_passes
from triweld.support.errors import TriweldError, unknown

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
CHOICES: dict[str, Sequence[Any]] = {
    "fallback": ("allow", "error"),
    "fuse": (False, True),
    "level": (0, 1, 2, 3),
    "gpu_tiles": (False, True),
    "debug": (False, True),
    "mode": MODES,
    "tuning": (False, True),
    "specialise": (False, True),
    "freezing": (None, False, True),
    "attention": ("auto", "kernel", "library"),
    "engine": ("auto", "native", "interpreter"),
    "gemm": ("auto", "triton", "library"),
    "convolution": ("auto", "triton", "library"),
}


@dataclass(frozen=True)
class Options:
    """What users may set, as docs/torch-compile.md describes it."""

    fallback: str = "allow"
    fuse: bool = True
    level: int = 2
    passes: Sequence[str | Pass] = ()
    target: str | Target | None = None
    device: str | torch.device | None = None
    gpu_tiles: bool = False
    debug: bool = False
    mode: str = "default"
    tuning_seconds: float = 10.0
    attention: str = "auto"
    engine: str = "auto"
    gemm: str = "auto"
    convolution: str = "auto"
    tuning: bool = True
    specialise: bool = False
    freezing: bool | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(Options)]
        for name in given.keys() - known:
            raise unknown("option", name, known)
        return Options(**{**given, "passes": tuple(find_passes(given.get("passes", ())))})

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise unknown(f"value for {name}:", getattr(self, name), map(str, allowed))
        if not (isinstance(self.tuning_seconds, int | float) and self.tuning_seconds >= 0):
            raise TriweldError(
                f"tuning_seconds is a time of 0 or more, not {self.tuning_seconds!r}"
            )
        if self.target is not None:
            find_target(self.target)
        if self.device is not None:
            _check_device(self.device)

    @property
    def tuning_budget(self) -> float | None:
        """The seconds of a wide search for each region, in the modes that make one."""
        return self.tuning_seconds if self.mode.startswith("max-autotune") else None

    @property
    def specialises(self) -> bool:
        """Whether each size class waits for a plan of its own."""
        return self.specialise or self.tuning_budget is not None

    @property
    def fuses_attention(self) -> bool:
        return self.fuse and self.level >= fuse_attention.level

    @property
    def uses_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    def target_for(self, device: torch.device) -> Target:
        """The named target, or else the GPU that tools plan for."""
        return calibrated(target_of(device)) if self.target is None else find_target(self.target)


def _check_device(device: str | torch.device) -> None:
    try:
        torch.device(device)
    except (RuntimeError, TypeError):
        raise TriweldError(f'a device is named like "cpu" or "cuda:0", not {device!r}') from None
