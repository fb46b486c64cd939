"""The checked mode, which finds what only a GPU would show, since there instances run at once."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from triweld.runtime.interpreter.memory import Access, Argument, Memory
from triweld.support.errors import TriweldError

_CONFLICTS: dict[Access, tuple[Access, ...]] = {
    "reads": ("writes", "adds to"),
    "writes": ("reads", "writes", "adds to"),
    "adds to": ("reads", "writes"),
}
_CHECKED: ContextVar[bool] = ContextVar("checked")
_ENVIRONMENT = vars(os.environ)["_data"]  # each call asks, and `os.environ.get` is ten times slower


@contextlib.contextmanager
def checked(enabled: bool = True) -> Iterator[None]:
    """Check the kernels that this thread runs on CPU tensors for stray accesses, races and gaps.

    They are then interpreted. `TRIWELD_CHECKED=1` in the environment does so for the whole process.
    """
    token = _CHECKED.set(enabled)
    try:
        yield
    finally:
        _CHECKED.reset(token)


def is_checked() -> bool:
    return _CHECKED.get(_ENVIRONMENT.get(b"TRIWELD_CHECKED", b"") not in (b"", b"0"))


def memory_for(kernel_name: str, instances: int) -> Memory:
    return (CheckedMemory if is_checked() else Memory)(kernel_name, instances)


class CheckedMemory(Memory):
    """Each storage has a shadow for each kind of access, in which ended instances left marks."""

    def __init__(self, kernel_name: str, instances: int) -> None:
        super().__init__(kernel_name, instances)
        self._shadows: dict[tuple[int, Access], np.ndarray] = {}
        self._unmarked: list[tuple[Argument, Access, np.ndarray]] = []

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

    def _write(self, argument: Argument, at: np.ndarray, values: np.ndarray) -> None:
        super()._write(argument, at, values)
        bits = values.view(f"i{values.itemsize}")
        if len(lost := at[argument.bytes.view(bits.dtype).take(at) != bits]):
            raise self._fault("has a race", argument, "writes", lost, ", with two values at once")

    def _check(
        self, argument: Argument, access: Access, at: np.ndarray, values: np.ndarray | None = None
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
        argument: Argument,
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

    def _marks(self, argument: Argument, access: Access) -> np.ndarray:
        """Laid over the storage byte for byte, so that arguments which overlap share marks."""
        tensor, storage = argument.tensor, argument.tensor.untyped_storage()
        if (key := (storage.data_ptr(), access)) not in self._shadows:
            self._shadows[key] = np.zeros(storage.nbytes(), np.uint8)
        start = int(tensor.storage_offset()) * tensor.itemsize
        return self._shadows[key][start : start + len(argument.bytes)].view(f"i{tensor.itemsize}")
