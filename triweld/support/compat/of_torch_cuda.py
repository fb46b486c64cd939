"""The private parts of torch that recording a CUDA graph needs. A build for CPUs lacks some."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

# The module and the function in which a thread waits for autograd's own.
WAIT_FOR_A_BACKWARD = "torch.autograd.graph", "_engine_run_backward"
# The modules of torch's background threads, which neither draw numbers nor synchronise a device.
HARMLESS_WORKERS = "torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker"


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """After a capture that failed. Later releases of torch have done so, and then refuse."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
