"""Shapes, logical indices and strides. An axis of size 1 is always indexed by 0."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

from triweld.graph.symbolic.expressions import (
    Atom,
    Expr,
    Size,
    divisions_in,
    product,
    recombine,
    substitute,
    variable,
    variables_of,
)
from triweld.support.errors import ShapeError

Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Size, ...]
Axes: TypeAlias = tuple[int, ...]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the axes from outermost to innermost."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def channels_last_strides(shape: Shape) -> Shape:
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def same_layout(shape: Shape, a: Shape, b: Shape) -> bool:
    return all(size == 1 or left == right for size, left, right in zip(shape, a, b, strict=True))


@functools.lru_cache(maxsize=1 << 14)
def offset_of(at: Index, strides: Shape) -> Size:
    return recombine(sum(i * stride for i, stride in zip(at, strides, strict=True)))


def flatten(at: Index, shape: Shape) -> Size:
    return offset_of(at, dense_strides(shape))


@functools.lru_cache(maxsize=1 << 14)
def unflatten(flat: Size, shape: Shape) -> Index:
    """The index of the `flat`-th element, which must exist unless the shape is empty."""
    if 0 in shape:
        return (0,) * len(shape)
    at: list[Size] = []
    for axis in reversed(range(len(shape))):
        size = shape[axis]
        is_outermost = product(shape[:axis]) == 1
        at.append(0 if size == 1 else flat if is_outermost else flat % size)
        flat //= size
    return tuple(reversed(at))


def reshape_index(at: Index, shape: Shape, new_shape: Shape) -> Index:
    """The same element in another shape. Axes that both shapes keep stay out of the algebra."""
    shared = min(len(shape), len(new_shape))
    head = next((k for k in range(shared) if shape[k] != new_shape[k]), shared)
    tail = next((k for k in range(shared - head) if shape[~k] != new_shape[~k]), shared - head)
    old, new = slice(head, len(shape) - tail), slice(head, len(new_shape) - tail)
    middle = unflatten(flatten(at[old], shape[old]), new_shape[new])
    return (*at[:head], *middle, *at[old.stop :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listing = " and ".join(str(list(shape)) for shape in shapes)
                raise ShapeError(
                    f"cannot broadcast {listing}: axis {axis - rank} is {result[axis]} in one "
                    f"and {size} in another"
                )
    return tuple(result)


def broadcast_index(at: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read for the result's element `at`."""
    at = at[len(at) - len(shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(at, shape)) if 1 in shape else at


def replaced(sizes: Shape, axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def picked(sizes: Shape, axes: Sequence[int]) -> Shape:
    return tuple(sizes[axis] for axis in axes)


def other_axes(rank: int, axes: Sequence[int]) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


def inverse_order(order: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def counter(name: str, extent: Size) -> Size:
    """A loop's variable as an index, which is 0 if the loop runs at most once."""
    return unflatten(variable(name, extent), (extent,))[0]


def counters(shape: Shape, stem: str = "axis") -> Index:
    """An index with a loop of its own for each axis."""
    return tuple(counter(f"{stem}{k}", size) for k, size in enumerate(shape))


def by_blocks(index: Size, name: str, block: int, number: Size) -> Size:
    """`index`, where the variable `name` lies in the block of that `number`.

    A quotient that is the same all over the block no longer has the variable. So a group's scale is
    loaded once for a block, and the keys of a page are seen to be contiguous.
    """
    if isinstance(index, int) or not divisions_in([index]):
        return index
    parts = {name: number * block + variable(name, block)}

    def simplified(atom: Atom) -> Size:
        whole = Expr({(atom,): 1})
        if atom.kind == "variable" or name not in atom.variables:
            return whole
        if name not in variables_of([exact := substitute(whole, parts)]):
            return exact
        dividend, divisor = atom.args
        quotient = substitute(dividend // divisor, parts)
        is_uniform = atom.kind == "%" and name not in variables_of([quotient])
        return dividend - quotient * divisor if is_uniform else whole

    return sum(product(map(simplified, atoms)) * count for atoms, count in index.terms.items())


def next_power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
