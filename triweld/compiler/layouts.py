"""What a variant assumes about a call: where its inputs lie, and the range of each size.

A stride that leaves a *gap* is a constant until it changes, and then a size like any other. So
`logits[:, -1]` takes the same kernels for every token.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from triweld.compiler.hints import SMALLEST_SIZE_CLASS
from triweld.fusion.targets.target import ALIGNMENT
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.symbolic.expressions import Size, symbol, symbols_of
from triweld.graph.symbolic.indexing import Shape, next_power_of_two

MOST_EXACT_LAYOUTS = 8  # n inputs that change apart from each other would have 2^n
# A stride's range is as wide as keeps its axis within this many elements, and so in 32 bits.
SPAN_OF_AN_AXIS = 1 << 28

Range = tuple[int, int]


class Layout(NamedTuple):
    strides: tuple[Shape, ...]
    misaligned: frozenset[Value]
    ranges: frozenset[tuple[str, Range]]  # of the strides that are symbols


class Layouts:
    """The layouts of a program's inputs, as seen over its calls.

    The first few are exact. Any other assumes only what has held in every call so far.
    """

    def __init__(self, inputs: Sequence[Value]) -> None:
        self._inputs = inputs
        self._exact: set[Layout] = set()
        self._fixed: dict[
            int, tuple[Sequence[int], Shape]
        ] = {}  # a weight's last strides, described
        self._first_gaps: dict[str, int] = {}
        self._divisors: dict[str, int] = {}  # for each symbol, what has divided all its values
        self._misaligned: frozenset[Value] = frozenset()

    def of(
        self,
        strides: Sequence[Sequence[int]],
        sizes: Mapping[str, int],
        misaligned: frozenset[Value] = frozenset(),
    ) -> tuple[Layout, dict[str, int]]:
        """A call's layout, and its sizes with those of the strides that are symbols."""
        layout, known = self._described(strides, sizes, misaligned, is_exact=True)
        self._misaligned |= misaligned
        if layout in self._exact or not (layout.ranges or misaligned):
            return layout, known
        if len(self._exact) < MOST_EXACT_LAYOUTS:
            self._exact.add(layout)
            return layout, known
        return self._described(strides, sizes, self._misaligned, is_exact=False)

    def _described(
        self,
        strides: Sequence[Sequence[int]],
        sizes: Mapping[str, int],
        misaligned: frozenset[Value],
        is_exact: bool,
    ) -> tuple[Layout, dict[str, int]]:
        known, found, ranges = dict(sizes), [], {}
        for position, (value, given) in enumerate(zip(self._inputs, strides, strict=True)):
            if is_exact and (fixed := self._fixed.get(position)) and fixed[0] == given:
                found.append(fixed[1])
                continue
            lengths, is_static = concrete(value.shape, sizes), not symbols_of(value.shape)
            layout: list[Size] = [0] * value.rank
            dense: Size = 1
            for axis, has_a_gap, rows in _from_the_inside(given, lengths):
                name, stride = f"<stride {position} {axis}>", given[axis]
                varies = has_a_gap and not (
                    is_static and self._first_gaps.setdefault(name, stride) == stride
                )
                has_varied = name in self._divisors and stride != 1 and lengths[axis] != 1
                if varies or (has_varied and not is_exact):
                    divisor = math.gcd(self._divisors.get(name, ALIGNMENT), stride)
                    self._divisors[name], known[name] = divisor, stride
                    ranges[name] = _range_of_a_stride(stride, rows, stride if is_exact else divisor)
                    layout[axis] = symbol(name)
                else:
                    layout[axis] = stride if has_a_gap else dense
                dense = layout[axis] * value.shape[axis]
            found.append(tuple(layout))
            if is_static and not symbols_of(layout):
                self._fixed[position] = given, found[-1]
        return Layout(tuple(found), misaligned, frozenset(ranges.items())), known


def _from_the_inside(
    strides: Sequence[int], lengths: Sequence[int]
) -> Iterator[tuple[int, bool, int]]:
    """Each axis that is not broadcast, whether it leaves a gap, and how many steps it can take.

    Those steps include the ones that the axes around it stand for.
    """
    axes = [k for k, length in enumerate(lengths) if length == 1 or strides[k] != 0]
    axes.sort(key=lambda k: (strides[k], lengths[k] != 1, -k))
    dense = 1
    for position, axis in enumerate(axes):
        rows = math.prod(size_class(lengths[k])[1] for k in axes[position:] if lengths[k] != 1)
        yield axis, lengths[axis] != 1 and strides[axis] != dense, rows
        dense = dense if lengths[axis] == 1 else strides[axis] * lengths[axis]


def _range_of_a_stride(stride: int, rows: int, divisor: int) -> Range:
    top = next_power_of_two(max(stride, SPAN_OF_AN_AXIS // next_power_of_two(rows), ALIGNMENT))
    top *= 2 if top == stride and divisor % ALIGNMENT else 1
    return 1, top - 1 if divisor % ALIGNMENT else top


def size_class(size: int) -> Range:
    """Up to the power of two at or above the size, or one less if 16 does not divide the size."""
    top = max(next_power_of_two(size), SMALLEST_SIZE_CLASS)
    # Zero is apart from the other small sizes, since TMA takes no tensor that may be empty.
    bottom = top // 2 + 1 if top > SMALLEST_SIZE_CLASS else min(size, 1)
    return bottom, top if size % ALIGNMENT == 0 else top - 1


def ranges_of(sizes: Mapping[str, int], layout: Layout) -> dict[str, Range]:
    ranges = {name: size_class(size) for name, size in sizes.items()} | dict(layout.ranges)
    return dict(sorted(ranges.items()))
