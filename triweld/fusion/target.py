"""The GPUs that Triweld plans for. Rates are round figures: they rank choices and claim nothing."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

from triweld.graph.errors import unknown


@dataclass(frozen=True)
class Target:
    capability: int
    multiprocessors: int
    shared_bytes: int  # for one program
    bandwidth: float  # bytes a second
    matrix_rate: float  # 16-bit flops a second
    scalar_rate: float  # instructions a second, over all lanes
    launch_seconds: float = 3e-6

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


TARGETS = {
    target.name: target
    for target in (
        Target(80, 108, 166912, 1.7e12, 280e12, 10e12),  # A100
        Target(86, 82, 101376, 0.8e12, 70e12, 17e12),  # RTX 3090
        Target(89, 128, 101376, 0.9e12, 160e12, 40e12),  # RTX 4090
        Target(90, 132, 232448, 3.0e12, 800e12, 30e12),  # H100
        Target(100, 148, 232448, 6.5e12, 1600e12, 35e12),  # B200
    )
}
DEFAULT_TARGET = TARGETS["sm_90"]


def find_target(name: str | Target) -> Target:
    if not isinstance(name, Target) and name not in list(TARGETS):
        error = unknown("target", name, TARGETS)
        error.hint = "an A100 is sm_80, an H100 sm_90 and a B200 sm_100"
        raise error
    return name if isinstance(name, Target) else TARGETS[name]


@functools.cache
def target_of(device: torch.device) -> Target:
    """The device's own limits, with the rates of the nearest known chip."""
    if device.type != "cuda":
        return DEFAULT_TARGET
    chip: Any = torch.cuda.get_device_properties(device)
    capability = chip.major * 10 + chip.minor
    return dataclasses.replace(
        min(TARGETS.values(), key=lambda known: abs(known.capability - capability)),
        capability=capability,
        multiprocessors=chip.multi_processor_count,
        shared_bytes=chip.shared_memory_per_block_optin,
    )
