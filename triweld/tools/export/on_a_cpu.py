"""How a module that is exported for the CPU builds its kernels. It holds a copy of this file."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from triweld.graph.eager.checks import common_device
from triweld.runtime.cpu.building import HOW_TO_INSTALL, build_library, find_compiler, load_library
from triweld.runtime.cpu.launching import Signature, launcher_of
from triweld.runtime.cpu.threads import thread_count


def _launchers(
    headers: Mapping[str, str], sources: Sequence[str], launches: Sequence[tuple[int, Signature]]
) -> list[Callable[..., None]]:
    """Each launch has the position of its C among the `sources`."""
    if (compiler := find_compiler(os.environ.get("CC", ""), None)) is None:
        raise ImportError(f"this module needs a C compiler; {HOW_TO_INSTALL}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, text in headers.items():
            Path(folder, name).write_text(text, "utf-8")

        @functools.cache
        def library(source: str, flags: Sequence[str] = ()) -> Any:
            file = Path(tempfile.mkdtemp(dir=folder), "kernel.so")
            build_library(*compiler, source, flags, Path(folder), file)
            _libraries.append(loaded := load_library(file))
            return loaded

        built = list(pool.map(library, sources))
        return [launcher_of(kernel, built[k], library) for k, kernel in launches]


def _device_of(inputs: dict[str, torch.Tensor]) -> torch.device:
    if (device := common_device(inputs) or torch.device("cpu")).type != "cpu":
        raise ValueError(f"this module runs on CPU tensors, not on {device}")
    return device


def _where_to_launch() -> tuple[int, tuple[()]]:
    return thread_count(), ()


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def is_unshared(x: torch.Tensor, lone: object) -> bool:
    """No operand is overwritten."""
    return False


temporary, _current = empty, contextlib.nullcontext
_libraries: list[Any] = []  # each is unloaded once nothing refers to it
