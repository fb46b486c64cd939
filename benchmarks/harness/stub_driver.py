"""Triton's real CUDA driver and Triweld's real launch path, over a libcuda that has no GPU."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from triweld.compiler import engines
from triweld.runtime.cuda.gpu import Gpu


class StubGpu(Gpu):
    """An H100 whose tensors are the CPU's."""

    empty = staticmethod(torch._C._dynamo.guards._empty_strided_cpu)  # as strict as CUDA's

    def __init__(self) -> None:
        super().__init__(torch.device("cpu", 0))

    def is_current(self) -> bool:
        return True

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def is_capturing(self) -> bool:
        return False

    def free_bytes(self) -> int:
        return 80 << 30


@functools.cache
def _built() -> tuple[tempfile.TemporaryDirectory[str], ctypes.CDLL]:
    assert not torch.cuda.is_available(), "the stub would hide the real driver"
    folder = tempfile.TemporaryDirectory()
    file, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{file.name}", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["cc", *flags, source, "-o", file], check=True)
    return folder, ctypes.CDLL(str(file))


def library() -> ctypes.CDLL:
    return _built()[1]


@contextlib.contextmanager
def installed(kind: type[StubGpu] = StubGpu) -> Iterator[StubGpu]:
    """Inside, Triweld launches CPU tensors as it would CUDA tensors."""
    with mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=_built()[0].name):
        driver = nvidia.CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda index: 0
        driver.get_device_capability = lambda index: (9, 0)
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            gpu = kind()
            with mock.patch.object(engines, "gpu_of", lambda device: gpu):
                yield gpu
