"""Where a module that is exported for a GPU runs. It holds a copy of this file."""

import contextlib
import os
from typing import Any

import torch
import triton

from triweld.graph.eager.checks import common_device


def _device_of(inputs: dict[str, torch.Tensor]) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    device = common_device(inputs) or torch.empty(0, device=default).device
    if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
        raise ValueError(f"this module runs on CUDA tensors, not on {device}")
    return device


def _current(device: torch.device) -> Any:
    """Triton launches on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _forbids_tf32(backend: Any) -> bool:
    return backend.fp32_precision != "tf32" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def _where_to_launch() -> tuple[()]:
    return ()
