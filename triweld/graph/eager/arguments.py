"""Checking what a caller passes to a program, and finding the sizes and the device in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from triweld.graph.eager.checks import checked_number, checked_tensor, common_device
from triweld.graph.nodes import Input, Node
from triweld.graph.ops.composite import decomposed
from triweld.graph.ops.group import all_nodes
from triweld.graph.program import Program
from triweld.graph.symbolic import expressions as algebra
from triweld.support.errors import DTypeError, ShapeError, TriweldError, unknown


def by_name(names: list[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TriweldError(f"{len(args)} inputs were given, but the inputs are {names}")
    given = dict(zip(names, args))
    for name in kwargs:
        if name not in names:
            raise unknown("input", name, names)
        if name in given:
            raise TriweldError(f"the input {name!r} was given both by position and by name")
    return given | dict(kwargs)


def as_argument(value: Input, given: Any) -> Any:
    """A tensor of the input's dtype and rank, or a number for a weak input."""
    what, type_text = f"the input {value.name!r}", str(value.type)
    if isinstance(given, np.ndarray | np.generic):
        if np.ma.is_masked(given):
            raise DTypeError(f"{what} cannot have masked elements", hint="fill them in")
        if given.dtype.name != str(value.dtype).removeprefix("torch."):
            message = f"{what} is {type_text}, but was given NumPy's {given.dtype}"
            raise DTypeError(message, hint=f"convert it to {value.dtype}")
        # torch takes no negative strides, foreign byte order, or read-only or misaligned memory.
        given = torch.from_numpy(np.require(given, given.dtype.newbyteorder("="), ["C", "W", "A"]))
    elif isinstance(given, int | float) and value.rank == 0:
        given = checked_number(what, type_text, given, value.dtype)
    needs = "a dense tensor or an array"
    given = checked_tensor(what, type_text, given, value.dtype, value.rank, needs)
    return given.item() if value.weak else given


def find_sizes(inputs: Sequence[Input], arguments: Sequence[Any]) -> dict[str, int]:
    tensors = [(value, x) for value, x in zip(inputs, arguments, strict=True) if not value.weak]
    sizes: dict[str, int] = {}
    for value, x in tensors:
        for size, length in zip(value.shape, x.shape):
            if (name := size_name(size)) is not None:
                sizes.setdefault(name, length)
    for value, x in tensors:
        # An axis such as `2 * n` says nothing until `n` is known; `SizeConditions` asks for that.
        expected = [algebra.substitute(size, sizes) for size in value.shape]
        if any(isinstance(a, int) and a != b for a, b in zip(expected, x.shape)):
            raise _wrong_shape(value, x, sizes)
    return sizes


def size_name(size: algebra.Size) -> str | None:
    """The name of a size that is just one symbol."""
    atom = None if isinstance(size, int) else algebra.as_atom(size)
    return atom.name if atom is not None and atom.kind == "symbol" else None


def find_device(inputs: Sequence[Input], arguments: Sequence[Any]) -> torch.device | None:
    tensors = {value.name: x for value, x in zip(inputs, arguments, strict=True) if not value.weak}
    return common_device(
        tensors, "move them to one device; program.to(device) moves the parameters"
    )


class SizeConditions:
    """What a program's ops ask of its symbolic sizes, such as that a window fits."""

    def __init__(self, program: Program) -> None:
        self.symbols = program.symbols
        self.conditions: dict[algebra.Size, Node] = {}
        if not self.symbols:
            return
        live = program.keeping(program.live_nodes())
        for node in dict.fromkeys([*all_nodes(live), *all_nodes(decomposed(live))]):
            required = node.op.requires(*node.operands, **node.attrs) if node.op.requires else ()
            for size in (*required, *(size for value in node.results for size in value.shape)):
                if not algebra.at_most(0, size):
                    self.conditions.setdefault(size, node)

    def check(self, sizes: Mapping[str, int]) -> None:
        self.check_all_known(sizes)
        for size in self.conditions:
            if algebra.evaluate(size, sizes) < 0:
                raise ShapeError(f"{self.wording(size)}, but {_listed(size, sizes)}")

    def check_all_known(self, known: Iterable[str | None]) -> None:
        if missing := sorted(self.symbols.difference(known)):
            raise ShapeError(f"no input has the size {missing[0]!r} as an axis, so it has no value")

    def wording(self, size: algebra.Size) -> str:
        node = self.conditions[size]
        where = f" at {node.line}" if node.line else ""
        return f"{node.origin.op if node.origin else node.op.name}{where} needs {size} >= 0"


def _listed(size: algebra.Size, sizes: Mapping[str, int]) -> str:
    names = sorted(algebra.symbols_of([size]) & sizes.keys())
    return ", ".join(f"{name} is {sizes[name]}" for name in names)


def _wrong_shape(value: Input, given: torch.Tensor, sizes: Mapping[str, int]) -> ShapeError:
    known = _listed(sum(value.shape), sizes)
    return ShapeError(
        f"the input {value.name!r} is {value.type}{f' where {known}' if known else ''}, "
        f"but was given the shape {list(given.shape)}"
    )
