"""Accesses that the tensor memory accelerator (TMA) can make: whole boxes of a strided array.

Its hardware clips a box at the array's edge and reads zeros there, so such an access has no mask.
"""

from __future__ import annotations

from typing import NamedTuple

from triweld.fusion.schedule.specialisation import ALIGNMENT, Setting
from triweld.graph.symbolic.expressions import (
    Expr,
    Size,
    as_atom,
    at_most,
    bound,
    by_variable,
    divide,
)
from triweld.graph.symbolic.indexing import Shape

MOST_AXES = 5
PER_PROGRAM = frozenset("b")  # loops that take one value in a program


class Window(NamedTuple):
    """An array over a tensor's storage. A box spans its last two axes, which `loops` walk.

    `corner` is where a box lies when those loops are at zero.
    """

    shape: Shape
    strides: Shape
    corner: Shape
    loops: tuple[str, str]


def window_of(offset: Size, itemsize: int, setting: Setting) -> Window | None:
    """The window through which the access at `offset` can go, if there is one."""
    weights = by_variable(offset)
    start = weights.pop((), 0)
    if any(len(atoms) > 1 for atoms in weights):
        return None
    axes: list[tuple[Size, Size]] = [(Expr({atoms: 1}), by) for atoms, by in weights.items()]
    batch = [(i, by) for i, by in axes if isinstance(i, Expr) and i.variables <= PER_PROGRAM]
    tile = sorted((axis for axis in axes if axis not in batch), key=lambda axis: axis[1] == 1)
    walked = [atom for i, _ in tile if (atom := as_atom(i)) and atom.kind == "variable"]
    if not len(tile) == len(walked) == 2 or tile[1][1] != 1 or len(axes) > MOST_AXES:
        return None
    strides = tuple(stride for _, stride in batch + tile)
    last = [bound(i, upper=True) for i, _ in batch + tile]
    if None in last or min(map(setting.smallest, strides)) <= 0 or not at_most(0, start):
        return None
    skipped = divide(start, strides[-2])
    ends = zip(last, (*[0] * len(batch), *skipped))
    shape = tuple(i + more + 1 for i, more in ends if i is not None)
    # The chip clips in units of 16 bytes, so a row has to end on one too.
    amounts = (*strides[:-1], skipped[1], shape[-1])
    if any(setting.divisor(amount) * itemsize % ALIGNMENT for amount in amounts):
        return None
    is_empty = min(setting.smallest(i + 1) for i in last if i is not None) <= 0
    if is_empty or not at_most(shape[-1], strides[-2]):
        return None
    corner = (*(i for i, _ in batch), *skipped)
    return Window(shape, strides, corner, (walked[0].name, walked[1].name))
