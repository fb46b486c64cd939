"""The interpreter's memory. An address is a tensor's number and an offset, and never a real one.

So a stray access is an error, where it would read a neighbour unnoticed or crash the process.
"""

from __future__ import annotations

import numpy as np
import torch

from triweld.graph.errors import TriweldError

_OFFSET_BITS = 48


class Memory:
    def __init__(self, kernel_name: str) -> None:
        self._kernel_name = kernel_name
        self._bytes: list[np.ndarray] = []

    def add(self, tensor: torch.Tensor) -> int:
        """The address of the tensor's first element. Addresses count elements, not bytes."""
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        span = tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))
        self._bytes.append(span.view(torch.uint8).numpy())
        return len(self._bytes) << _OFFSET_BITS

    def load(self, addresses: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        if not mask.any():
            return other
        elements, offsets = self._locate(addresses, mask, other.dtype)
        if mask.all():
            return elements.take(self._checked(offsets, elements))
        return np.where(mask, elements.take(self._checked(offsets * mask, elements)), other)

    def store(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray, add: bool) -> None:
        if not mask.any():
            return
        elements, offsets = self._locate(addresses, mask, values.dtype)
        offsets = self._checked(offsets[mask], elements)
        if add:
            np.add.at(elements, offsets, values[mask])
        else:
            elements[offsets] = values[mask]

    def _locate(
        self, addresses: np.ndarray, mask: np.ndarray, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        addresses = addresses.view(np.int64)
        number = round(int(addresses.flat[mask.argmax()]) / (1 << _OFFSET_BITS))
        return self._bytes[number - 1].view(dtype), addresses - (number << _OFFSET_BITS)

    def _checked(self, offsets: np.ndarray, elements: np.ndarray) -> np.ndarray:
        if offsets.view(np.uint64).max() >= len(elements):
            raise TriweldError(f"the kernel {self._kernel_name} reaches outside its tensors")
        return offsets
