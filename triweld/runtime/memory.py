"""The interpreter's memory. An address is a tensor's number and an offset, and never a real one.

So a stray access is an error, where it would read a neighbour unnoticed or crash the process.
`CheckedMemory` also finds what only a GPU would show, since there the instances run at once.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

import numpy as np
import torch

from triweld.graph.errors import TriweldError
from triweld.graph.storage import span_of

Access = Literal["reads", "writes", "adds to"]

_OFFSET_BITS = 48
_NEW_OUTPUT = re.compile(r"out\d")  # codegen's name for a tensor that the kernel has to fill
_CONFLICTS: dict[Access, tuple[Access, ...]] = {
    "reads": ("writes", "adds to"),
    "writes": ("reads", "writes", "adds to"),
    "adds to": ("reads", "writes"),
}
_CHECKED: ContextVar[bool] = ContextVar("checked")


@contextlib.contextmanager
def checked(enabled: bool = True) -> Iterator[None]:
    """Check the kernels that this thread runs on CPU tensors for stray accesses, races and gaps.

    `TRIWELD_CHECKED=1` in the environment does so for the whole process.
    """
    token = _CHECKED.set(enabled)
    try:
        yield
    finally:
        _CHECKED.reset(token)


def memory_for(kernel_name: str, instances: int) -> Memory:
    is_checked = _CHECKED.get(os.environ.get("TRIWELD_CHECKED", "0") not in ("", "0"))
    return (CheckedMemory if is_checked else Memory)(kernel_name, instances)


class _Argument:
    """A tensor as the run of storage from its first element to its last."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.length = span_of(tensor.shape, tensor.stride())
        self.bytes = tensor.detach().as_strided((self.length,), (1,)).view(torch.uint8).numpy()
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
        self._arguments: list[_Argument] = []

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """The address of the tensor's first element. Addresses count elements, not bytes."""
        self._arguments.append(_Argument(name, tensor))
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

    def store(self, addresses: np.ndarray, values: np.ndarray, mask: np.ndarray, add: bool) -> None:
        if not mask.any():
            return
        argument, offsets = self._locate(addresses, mask)
        offsets, values = offsets[mask], values[mask]
        self._check(argument, "adds to" if add else "writes", offsets, values)
        if add:
            np.add.at(argument.bytes.view(values.dtype), offsets, values)
        else:
            argument.bytes.view(values.dtype)[offsets] = values

    def end_instance(self) -> None:
        self._instance += 1

    def end_launch(self) -> None:
        pass

    def _locate(self, addresses: np.ndarray, mask: np.ndarray) -> tuple[_Argument, np.ndarray]:
        addresses = addresses.view(np.int64)
        number = round(int(addresses.flat[mask.argmax()]) / (1 << _OFFSET_BITS))
        if not 0 < number <= len(self._arguments):
            raise TriweldError(f"the kernel {self._kernel_name} reaches outside its tensors")
        return self._arguments[number - 1], addresses - (number << _OFFSET_BITS)

    def _check(
        self, argument: _Argument, access: Access, at: np.ndarray, values: np.ndarray | None = None
    ) -> None:
        unsigned = at.view(np.uint64)
        if unsigned.max() >= argument.length:
            beyond = at[unsigned >= argument.length]
            raise self._fault("reaches outside its tensors", argument, access, beyond)

    def _fault(
        self, fault: str, argument: _Argument, access: Access, at: np.ndarray, why: str = ""
    ) -> TriweldError:
        error = TriweldError(
            f"the kernel {self._kernel_name} {fault}: instance {self._instance} {access} "
            f"{argument.name} at offset {at.flat[0]}{why}"
        )
        tensor = argument.tensor
        error.seen = [f"{argument.name}: shape {list(tensor.shape)}, strides {tensor.stride()}"]
        return error


class CheckedMemory(Memory):
    """Each storage has a shadow for each kind of access, in which ended instances left marks."""

    def __init__(self, kernel_name: str, instances: int) -> None:
        super().__init__(kernel_name, instances)
        self._shadows: dict[tuple[int, Access], np.ndarray] = {}
        self._unmarked: list[tuple[_Argument, Access, np.ndarray]] = []

    def end_instance(self) -> None:
        super().end_instance()
        for argument, access, at in self._unmarked:
            self._marks(argument, access)[at] = -1
        self._unmarked.clear()

    def end_launch(self) -> None:
        for argument in self._arguments:
            if not argument.is_new or not argument.length:
                continue
            written = argument.shaped(self._marks(argument, "writes"))
            if missing := written.size - np.count_nonzero(written):
                first = np.argwhere(written == 0)[0].tolist()
                raise TriweldError(
                    f"the kernel {self._kernel_name} leaves {missing} of the {written.size} "
                    f"elements of {argument.name} unwritten, the first at {first}"
                )

    def _check(
        self, argument: _Argument, access: Access, at: np.ndarray, values: np.ndarray | None = None
    ) -> None:
        super()._check(argument, access, at)
        if (owned := argument.is_element) is not None and not (inside := owned.take(at)).all():
            why = ", which lies between its elements"
            raise self._fault("reaches outside its tensors", argument, access, at[~inside], why)
        for earlier in _CONFLICTS[access]:
            if len(shared := self._shared(argument, access, earlier, at, values)):
                why = f", which another instance {earlier}"
                raise self._fault("has a race", argument, access, shared, why)
        if argument.is_new and access != "writes":
            own = (x for owner, kind, x in self._unmarked if owner is argument and kind == "writes")
            if len(unset := functools.reduce(np.setdiff1d, own, at)):
                raise self._fault("uses an output before writing it", argument, access, unset)
        if argument.is_new or self._instance < self._instances - 1:
            self._unmarked.append((argument, access, at))

    def _shared(
        self,
        argument: _Argument,
        access: Access,
        earlier: Access,
        at: np.ndarray,
        values: np.ndarray | None,
    ) -> np.ndarray:
        """The offsets at which the order of this access and an earlier one would matter."""
        if (argument.tensor.untyped_storage().data_ptr(), earlier) not in self._shadows:
            return at[:0]
        marks = self._marks(argument, earlier)
        is_shared = marks.take(at) != 0
        # A scatter's indices and a broadcast output's addresses repeat by the program's own wish.
        may_repeat = not argument.is_new or 0 in argument.tensor.stride()
        if may_repeat and access == earlier and values is not None:
            is_shared &= argument.bytes.view(marks.dtype).take(at) != values.view(marks.dtype)
        return at[is_shared]

    def _marks(self, argument: _Argument, access: Access) -> np.ndarray:
        """Laid over the storage byte for byte, so that arguments which overlap share marks."""
        tensor, storage = argument.tensor, argument.tensor.untyped_storage()
        if (key := (storage.data_ptr(), access)) not in self._shadows:
            self._shadows[key] = np.zeros(storage.nbytes(), np.uint8)
        start = int(tensor.storage_offset()) * tensor.itemsize
        return self._shadows[key][start : start + len(argument.bytes)].view(f"i{tensor.itemsize}")
