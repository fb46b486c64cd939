"""What a program takes and gives, as plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    # Nothing indexes an empty axis, so dividing by 0 gives 0.
    "//": lambda pair: pair[0] // pair[1] if pair[1] else 0,
    "%": lambda pair: pair[0] % pair[1] if pair[1] else 0,
}


class Formula(NamedTuple):
    """A size that is computed from others."""

    operator: str
    operands: tuple[SizeSpec, ...]


SizeSpec: TypeAlias = int | str | Formula  # a text is the name of a size


def value_of(size: Any, sizes: Mapping[str, int]) -> Any:
    """The value of a `SizeSpec`, or of each in a tuple."""
    if isinstance(size, Formula):
        return _OPERATORS[size.operator]([value_of(x, sizes) for x in size.operands])
    if isinstance(size, tuple):
        return tuple(value_of(x, sizes) for x in size)
    return sizes[size] if isinstance(size, str) else size


def names_in(*sizes: SizeSpec) -> set[str]:
    inner = (names_in(*x.operands) for x in sizes if isinstance(x, Formula))
    return {x for x in sizes if isinstance(x, str)}.union(*inner)


class InputSpec(NamedTuple):
    """An input or a parameter. `label` and `type` are how messages speak of it."""

    name: str
    label: str
    type: str
    dtype: torch.dtype
    shape: tuple[SizeSpec, ...]
    is_number: bool


class OutputSpec(NamedTuple):
    """One of the core's results or inputs, and the views that are then taken of it.

    A view is the name of a function of `torch_calls`, and its keyword arguments.
    """

    position: int
    is_an_input: bool
    views: Sequence[tuple[str, Mapping[str, Any]]]


class SizeConditions(NamedTuple):
    """The named sizes of a program, and what its ops ask of them, such as that a window fits."""

    names: Sequence[str]
    never_negative: Sequence[tuple[SizeSpec, str]]  # each with the words for who needs that


class CallSpec(NamedTuple):
    """All that a call needs to know of a program, apart from how its *core* is run.

    The core takes the parameters that are `read` as its last inputs, and gives those that are `set`
    as its last results. A set of its inputs is an integer with a bit for each position.
    """

    name: str
    inputs: Sequence[InputSpec]
    conditions: SizeConditions
    outputs: Sequence[OutputSpec]
    is_single: bool  # whether the caller gets a tensor, and not a tuple
    read: Sequence[str]
    set: Sequence[str]
    sources: Sequence[int]  # for each result that is returned, the inputs that its gradient reaches
    written: Mapping[int, int]  # the same for the new value of each input that is written
    apart: int  # the written inputs that no other may overlap
