"""Which accesses can use the tensor memory accelerator (TMA), and through which descriptor.

TMA copies a block of a strided array. It clips the block at the array's edge and reads zeros
there, so such an access needs no mask.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.nodes import Value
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

_PER_TILE = {"b", "g", "group"}  # the variables that have one value for a whole tile


class TmaAccess(NamedTuple):
    """A descriptor's array over a tensor's storage. A block spans its last two axes.

    A vector's block has one row, and so only one loop.
    """

    shape: Shape
    strides: Shape
    origin: Shape  # of the block, when its two loops are at zero
    loops: tuple[str, ...]


def have_descriptors(accesses: Iterable[tuple[Value, Size]], known: Specialisation) -> bool:
    return all(tma_access(offset, value.dtype.itemsize, known) for value, offset in accesses)


def tma_access(
    offset: Size, itemsize: int, known: Specialisation, is_a_store: bool = False
) -> TmaAccess | None:
    """The access, if `offset` is linear in two of a tile's loops, one of them with stride 1."""
    access = _access(offset, itemsize, known, is_a_store)
    return access if access and len(access.loops) == 2 else None


def key_vector_access(offset: Size, itemsize: int, known: Specialisation) -> TmaAccess | None:
    """The access of one element for each of attention's keys, if those lie side by side."""
    access = _access(offset, itemsize, known, is_a_store=False)
    return access if access and access.loops == ("j",) else None


def _access(
    offset: Size, itemsize: int, known: Specialisation, is_a_store: bool
) -> TmaAccess | None:
    weights = by_variable(offset)
    start = weights.pop((), 0)
    if any(len(atoms) > 1 for atoms in weights):
        return None
    axes: list[tuple[Size, Size]] = [(Expr({atoms: 1}), by) for atoms, by in weights.items()]
    batch = [(i, by) for i, by in axes if isinstance(i, Expr) and i.variables <= _PER_TILE]
    tile = sorted((axis for axis in axes if axis not in batch), key=lambda axis: axis[1] == 1)
    loops = [atom for i, _ in tile if (atom := as_atom(i)) and atom.kind == "variable"]
    if not 0 < len(tile) == len(loops) <= 2 or tile[-1][1] != 1:
        return None
    if is_a_vector := len(tile) == 1:  # the only row of a matrix, whose stride is never taken
        tile.insert(0, (0, ALIGNMENT))
    strides = tuple(stride for _, stride in batch + tile)
    last = [bound(i, upper=True) for i, _ in batch + tile]
    if None in last or min(map(known.smallest, strides)) <= 0 or not at_most(0, start):
        return None
    if len(strides) > GpuTarget.most_descriptor_axes:
        return None
    # A constant offset, as from a slice, becomes rows and columns that the block skips.
    skipped = (0, start) if is_a_vector else divide(start, strides[-2])
    ends = zip(last, (*[0] * len(batch), *skipped))
    shape = tuple(i + more + 1 for i, more in ends if i is not None)
    # The chip clips a store in units of 16 bytes, so its rows have to end on one too.
    amounts = (*strides[:-1], skipped[1], shape[-1] if is_a_store else 0)
    if any(known.divisor(amount) * itemsize % ALIGNMENT for amount in amounts):
        return None
    is_empty = min(known.smallest(i + 1) for i in last if i is not None) <= 0
    if is_empty or not (is_a_vector or at_most(shape[-1], strides[-2])):
        return None
    origin = (*(i for i, _ in batch), *skipped)
    return TmaAccess(shape, strides, origin, tuple(loop.name for loop in loops))
