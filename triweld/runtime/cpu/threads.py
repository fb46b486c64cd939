"""The threads that kernels share with torch: those of the very OpenMP that it calls."""

import ctypes
import os
from pathlib import Path

import torch

# As for torch's own calls, a runtime that was preloaded comes before the one that it is linked to.
_OPENMP = ctypes.CDLL(None)
if not hasattr(_OPENMP, "GOMP_parallel"):
    _OPENMP = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
# `in_parallel` and `thread_number` of call.h. They are None if torch is built without OpenMP.
ENTRY_POINTS = [getattr(_OPENMP, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
_SOFT_PAUSE = 1


class _Team:
    """A forked child has none of its parent's threads, and OpenMP would wait for them for ever.

    So they are ended before a fork, and both processes start new ones when they next need them.
    Where OpenMP cannot do that, the child uses one thread.
    """

    def __init__(self) -> None:
        self.is_usable, self._has_ended = None not in ENTRY_POINTS, False
        os.register_at_fork(before=self._end, after_in_child=self._inherit)

    def size(self) -> int:
        return torch.get_num_threads() if self.is_usable else 1

    def _end(self) -> None:
        pause = getattr(_OPENMP, "omp_pause_resource_all", None)
        self._has_ended = self.is_usable and pause is not None and pause(_SOFT_PAUSE) == 0

    def _inherit(self) -> None:
        self.is_usable = self._has_ended


thread_count = _Team().size
