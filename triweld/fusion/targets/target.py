"""The chips that Triweld plans for. Rates are round figures that rank choices and claim nothing."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from triweld.support.errors import TriweldError, unknown


@dataclass(frozen=True)
class Target:
    capability: int
    multiprocessors: int
    shared_bytes: int  # for one program
    bandwidth: float  # bytes a second
    matrix_rate: float  # flops a second; on a GPU, of 16 bits
    scalar_rate: float  # instructions a second, over all lanes
    launch_seconds: float = 3e-6

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def tensor_memory_columns(self) -> float:
        """Of 128 rows each. Blackwell's tensor cores sum there, and other chips' in registers."""
        return 512 if self.capability // 10 in (10, 11) else math.inf

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


@dataclass(frozen=True)
class Cpu(Target):
    """Its multiprocessors are threads, and its shared memory is one core's second cache."""

    vector_bytes: int = 16
    first_cache_bytes: int = 32 << 10

    @property
    def name(self) -> str:
        return "cpu"

    @property
    def lanes(self) -> int:
        """Of fp32."""
        return self.vector_bytes // 4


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
OLDEST_CAPABILITY = 80
DEFAULT_TARGET = TARGETS["sm_90"]
TARGET_NAMES = (*TARGETS, "cpu")
_FIRST_CACHE, _SECOND_CACHE = 188, 191  # glibc's numbers for them in sysconf


def find_target(name: str | Target) -> Target:
    if isinstance(name, Target):
        if not isinstance(name, Cpu) and name.capability < OLDEST_CAPABILITY:
            raise TriweldError(
                f"Triweld plans for sm_{OLDEST_CAPABILITY} or later, not {name.name}"
            )
        return name
    if name not in TARGET_NAMES:
        error = unknown("target", name, TARGET_NAMES)
        error.hint = "an A100 is sm_80, an H100 sm_90 and a B200 sm_100"
        raise error
    return this_cpu() if name == "cpu" else TARGETS[name]


def this_cpu() -> Cpu:
    """With as many threads as torch now uses."""
    threads, features = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    vector_bytes = {"AVX512": 64, "AVX2": 32}.get(features, 16)
    lane_rate = threads * vector_bytes / 4 * 2.5e9
    return Cpu(
        capability=0,
        multiprocessors=threads,
        shared_bytes=max(os.sysconf(_SECOND_CACHE), 512 << 10),
        bandwidth=10e9 * min(threads, 8),
        matrix_rate=4 * lane_rate,
        scalar_rate=lane_rate,
        launch_seconds=4e-6,
        vector_bytes=vector_bytes,
        first_cache_bytes=max(os.sysconf(_FIRST_CACHE), 32 << 10),
    )


def refusal_of(device: torch.device) -> str | None:
    """Why Triweld cannot run on a GPU that torch calls "cuda", if it cannot."""
    if torch.version.hip is not None:
        return "this is a ROCm build of torch, and Triweld's kernels are for NVIDIA GPUs"
    chip: Any = torch.cuda.get_device_properties(device)
    if chip.major * 10 + chip.minor < OLDEST_CAPABILITY:
        needed = f"sm_{OLDEST_CAPABILITY} (Ampere) or later"
        return f"{chip.name} is sm_{chip.major}{chip.minor}, and Triweld needs {needed}"
    return None


@functools.cache
def target_of(device: torch.device) -> Target:
    """A GPU's own limits, with the rates of the nearest known chip. An H100 stands in for none."""
    if device.type != "cuda" or refusal_of(device):
        return DEFAULT_TARGET
    chip: Any = torch.cuda.get_device_properties(device)
    capability = chip.major * 10 + chip.minor
    return dataclasses.replace(
        min(TARGETS.values(), key=lambda known: abs(known.capability - capability)),
        capability=capability,
        multiprocessors=chip.multi_processor_count,
        shared_bytes=chip.shared_memory_per_block_optin,
    )
