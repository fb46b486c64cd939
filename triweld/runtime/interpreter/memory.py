"""The interpreter's memory. An address is a tensor's number and an offset, and never a real one.

So a stray access is an error, where it would read a neighbour unnoticed or crash the process.
"""

from __future__ import annotations

import functools
import re
from typing import Literal

import numpy as np
import torch

from triweld.support.errors import TriweldError
from triweld.support.tensors import bytes_of, span_of

Access = Literal["reads", "writes", "adds to"]

_OFFSET_BITS = 48
_NEW_OUTPUT = re.compile(r"out\d")  # codegen's name for a tensor that the kernel has to fill


class Argument:
    """A tensor as the run of storage from its first element to its last."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.length = span_of(tensor.shape, tensor.stride())
        self.bytes = np.frombuffer(bytes_of(tensor), np.uint8)
        self.is_new = bool(_NEW_OUTPUT.match(name))

    def shaped(self, run: np.ndarray) -> np.ndarray:
        """The entries of `run` that stand for the tensor's elements. A broadcast axis has one."""
        axes = list(zip(self.tensor.shape, self.tensor.stride()))
        shape = [size if stride else min(size, 1) for size, stride in axes]
        return np.lib.stride_tricks.as_strided(run, shape, [s * run.itemsize for _, s in axes])

    @functools.cached_property
    def is_element(self) -> np.ndarray | None:
        """For each offset, whether the tensor owns it. None if it is known to own them all."""
        covered = 1
        for stride, size in sorted(zip(self.tensor.stride(), self.tensor.shape)):
            if stride > covered and size > 1:
                owned = np.zeros(self.length, bool)
                self.shaped(owned)[...] = True
                return owned
            covered += (size - 1) * stride
        return None


class Memory:
    """The tensors of one launch. Its program instances run one after another."""

    def __init__(self, kernel_name: str, instances: int) -> None:
        self._kernel_name, self._instances, self._instance = kernel_name, instances, 0
        self._arguments: list[Argument] = []

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """The address of the tensor's first element. Addresses count elements, not bytes."""
        self._arguments.append(Argument(name, tensor))
        return len(self._arguments) << _OFFSET_BITS

    def load(self, addresses: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        if not mask.any():
            return other
        argument, offsets = self._locate(addresses, mask)
        is_whole = mask.all()
        offsets = offsets if is_whole else np.where(mask, offsets, offsets.flat[mask.argmax()])
        self._check(argument, "reads", offsets)
        loaded = argument.bytes.view(other.dtype).take(offsets)
        return loaded if is_whole else np.where(mask, loaded, other)

    def store(
        self,
        addresses: np.ndarray,
        values: np.ndarray,
        mask: np.ndarray,
        combine: np.ufunc | None = None,
    ) -> None:
        if not mask.any():
            return
        argument, offsets = self._locate(addresses, mask)
        offsets, values = offsets[mask], values[mask]
        self._check(argument, "adds to" if combine else "writes", offsets, values)
        if combine:
            combine.at(argument.bytes.view(values.dtype), offsets, values)
        else:
            self._write(argument, offsets, values)

    def end_instance(self) -> None:
        self._instance += 1

    def end_launch(self) -> None:
        pass

    def _locate(self, addresses: np.ndarray, mask: np.ndarray) -> tuple[Argument, np.ndarray]:
        addresses = addresses.view(np.int64)
        number = round(int(addresses.flat[mask.argmax()]) / (1 << _OFFSET_BITS))
        if not 0 < number <= len(self._arguments):
            raise TriweldError(f"the kernel {self._kernel_name} reaches outside its tensors")
        return self._arguments[number - 1], addresses - (number << _OFFSET_BITS)

    def _write(self, argument: Argument, at: np.ndarray, values: np.ndarray) -> None:
        argument.bytes.view(values.dtype)[at] = values

    def _check(
        self, argument: Argument, access: Access, at: np.ndarray, values: np.ndarray | None = None
    ) -> None:
        unsigned = at.view(np.uint64)
        if unsigned.max() >= argument.length:
            beyond = at[unsigned >= argument.length]
            raise self._fault("reaches outside its tensors", argument, access, beyond)

    def _fault(
        self, fault: str, argument: Argument, access: Access, at: np.ndarray, why: str = ""
    ) -> TriweldError:
        error = TriweldError(
            f"the kernel {self._kernel_name} {fault}: instance {self._instance} {access} "
            f"{argument.name} at offset {at.flat[0]}{why}"
        )
        tensor = argument.tensor
        error.seen = [f"{argument.name}: shape {list(tensor.shape)}, strides {tensor.stride()}"]
        return error
