"""Targets by name."""

from __future__ import annotations

from triweld.fusion.targets.cpu import this_cpu
from triweld.fusion.targets.gpu import GPUS, OLDEST_CAPABILITY, GpuTarget
from triweld.fusion.targets.target import Target
from triweld.support.errors import TriweldError, unknown

TARGET_NAMES = (*GPUS, "cpu")


def find_target(name: str | Target) -> Target:
    if isinstance(name, GpuTarget) and name.capability < OLDEST_CAPABILITY:
        raise TriweldError(f"Triweld plans for sm_{OLDEST_CAPABILITY} or later, not {name.name}")
    if isinstance(name, Target):
        return name
    if name not in TARGET_NAMES:
        error = unknown("target", name, TARGET_NAMES)
        error.hint = "an A100 is sm_80, an H100 sm_90 and a B200 sm_100"
        raise error
    return this_cpu() if name == "cpu" else GPUS[name]
