"""A compiled program's copies of its constant inputs, and the work that is done on them once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from triweld.runtime.cuda.streams import Kept, is_only_recorded
from triweld.runtime.loader import HostFunction
from triweld.runtime.plan import Plan
from triweld.support.calling.arguments import INTEGER_OF_SIZE
from triweld.support.compat.of_eager import numeric_settings, version_of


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
        self.work: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constants, (self.values,)


class Setup:
    """A plan's work on its constant inputs, which is done again only under other flags."""

    def __init__(self, plan: Plan, loaded: Callable[[], HostFunction]) -> None:
        assert plan.setup is not None
        self._key, self._positions, self._loaded = plan.setup.key, plan.constant_inputs, loaded

    def results(
        self,
        arguments: list[Any],
        sizes: Mapping[str, int],
        device: torch.device,
        work: dict[Hashable, Any] | None,
    ) -> list[torch.Tensor]:
        """Plans with equal setups share them through `work`, which belongs to these constants."""
        work = {} if work is None else work
        if (kept := work.get(key := (self._key, device, numeric_settings()))) is None:
            constants = [arguments[k] for k in self._positions]
            kept = Kept(self._loaded()(constants.copy(), sizes, device), constants, device)
            if not is_only_recorded(device):
                work[key] = kept
        return kept.on_the_current_stream()


def _state_of(x: Any) -> Hashable:
    """What changes with each write to `x`, or None if writes are likely to go uncounted.

    They are for an inference tensor, for memory that NumPy shares, which cannot be resized, and for
    a weight that a fused optimizer updates.
    """
    if not isinstance(x, torch.Tensor) or x.is_inference() or x.requires_grad:
        return None
    return (version_of(x), x.data_ptr(), x.stride()) if x.untyped_storage().resizable() else None
