"""Peak memory. The resident size sees every allocator, and needs Linux and glibc."""

import ctypes
import gc
import itertools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

STEPS = 3
_M_MMAP_THRESHOLD, _LARGE_BLOCK = -3, 16 << 10


def unmap_freed_blocks() -> None:
    """From now on a freed tensor leaves the resident size. That slows steps: time none after it."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that a few steps add to the resident size.

    They run on a new thread, so scratch memory that is kept for each thread is made again, and
    counts.
    """

    def measure() -> int:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = _status_bytes("VmRSS")
        for _ in range(STEPS):
            run()
        return max(_status_bytes("VmHWM") - before, 0)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()


def peak_of_tensors(run: Callable[[], object]) -> int:
    """The most that a step takes from torch's allocator, which leaves out the threads' scratch.

    It is for a process that has done other work, whose free memory would hide a rise in its size.
    """
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = (x for x in profile.kineto_results.events() if x.name() == "[memory]")
    changes = (x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))
    return max(itertools.accumulate(changes), default=0)


def _status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) << 10
