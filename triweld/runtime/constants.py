"""A compiled program's copies of its constant inputs."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from triweld.runtime.setup import Work
from triweld.runtime.streams import is_only_recorded
from triweld.support.calling.arguments import INTEGER_OF_SIZE
from triweld.support.compat.of_eager import version_of


class Constant:
    """`given` is what the caller passed, and `tensor` is that as a checked tensor."""

    def __init__(self, given: Any, tensor: torch.Tensor) -> None:
        with torch.inference_mode(False):  # a later call may need it for a backward
            self.copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._remember(given)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (None, self.copy)

    def equals(self, given: Any, tensor: torch.Tensor) -> bool:
        """Bit for bit, since a write through `.data` leaves no other trace.

        While a CUDA graph is recorded nothing can be read, so the version counter has to do.
        """
        if given is self.copy:
            return True
        last = self._last if is_only_recorded(tensor.device) else None
        if last and last[0]() is given and last[1] == _state_of(given):
            return True
        bits = INTEGER_OF_SIZE[tensor.itemsize]
        if not tensor.view(bits).equal(self.copy.to(tensor.device).view(bits)):
            return False
        self._remember(given)
        return True

    def _remember(self, given: Any) -> None:
        state = _state_of(given)
        self._last = None if state is None else (weakref.ref(given), state)


class Constants:
    """One value for each constant input so far, and the `work` that was done on these values."""

    def __init__(self, values: dict[str, Constant]) -> None:
        self.values, self.copies = values, {name: x.copy for name, x in values.items()}
        self.work: Work = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constants, (self.values,)


def _state_of(x: Any) -> Hashable:
    """What changes with each write to `x`, or None if writes are likely to go uncounted.

    They are for an inference tensor, for memory that NumPy shares, which cannot be resized, and for
    a weight that a fused optimizer updates.
    """
    if not isinstance(x, torch.Tensor) or x.is_inference() or x.requires_grad:
        return None
    return (version_of(x), x.data_ptr(), x.stride()) if x.untyped_storage().resizable() else None
