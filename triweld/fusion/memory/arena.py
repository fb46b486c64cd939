"""Places for a program's intermediates in one buffer, which spares a call for each."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from triweld.fusion.memory.allocation import Allocate, Free, Step
from triweld.graph.nodes import Value
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Shape, next_power_of_two, offset_of
from triweld.runtime.plan import SLACK_BYTES

GRAIN = 128  # bytes: a GPU's cache line, and two of a CPU's
FEWEST_TENSORS = 4
MOST_WASTE = 1.05  # of the peak, since the buffer is held for the whole call
MOST_POOLED_WASTE = 1.3  # a pool would keep an idle block of each size instead
LARGEST_UNPOOLED = 2 << 20  # bytes; it adds to a backward's peak, which may come at its start
MOST_RUNS = 512  # in one list of taken addresses, so that placing n tensors takes n log n steps


class Placement(NamedTuple):
    """`levels` has each place in rising order, and then the end, as the largest of some sums.

    A sum is an earlier level and a count of bytes. `places` has the level of each tensor.
    """

    levels: Sequence[Sequence[tuple[int, Size]]]
    places: Mapping[Value, int]
    most_bytes: int | None  # beyond which it would raise the peak


def plan_arena(
    plan: Sequence[Step],
    strides: Mapping[Value, Shape],
    guess: Callable[[Size], int],
    is_pooled: bool,
) -> Placement | None:
    """Greedy by size, for a `guess` at each size. At other sizes the tensors keep that order.

    It takes the temporaries that need no other tensor's memory. Memory that `is_pooled` would be
    held anyway.
    """
    owners: dict[Value, Value] = {}  # a result that overwrites an operand shares its place
    spans: dict[Value, list[int]] = {}
    exact: dict[Value, Size] = {}
    sizes: dict[Value, int] = {}
    for time, step in enumerate(plan):
        for value in _ending_at(step):
            spans.get(value, [0, 0])[1] = time
        if isinstance(step, Allocate):
            value, donor = step.value, step.donor
            last = offset_of(tuple(n - 1 for n in value.shape), strides[value])
            exact[value] = ((last + 1) * value.dtype.itemsize + GRAIN - 1) // GRAIN * GRAIN
            sizes[value] = max(guess(exact[value]), GRAIN)
            spans[value] = [time, len(plan)]
            if donor is not None and donor in spans:
                spans[value][0] = spans.pop(donor)[0]
            if step.is_temporary and (donor is None or donor in owners):
                owners[value] = value if donor is None else owners[donor]
    placed = {owners[x]: range(*span) for x, span in spans.items() if x in owners}
    is_fixed = all(isinstance(exact[x], int) for x in placed)
    size, offsets = _first_fit(placed, sizes, len(plan))
    others = {x: span for x, span in spans.items() if x not in owners}
    allowed = (MOST_POOLED_WASTE if is_pooled else MOST_WASTE) * _peak(spans, sizes)
    excess = size + _peak(others, sizes) - allowed
    limits = [int(size * SLACK_BYTES / excess)] if excess > 0 else []
    most = min(limits + [LARGEST_UNPOOLED] * (not is_pooled), default=None)
    if len(placed) < FEWEST_TENSORS or (is_fixed and most is not None and size > most):
        return None
    starts = sorted({0, *offsets.values(), size})
    places = {x: bisect.bisect_left(starts, offsets[owner]) for x, owner in owners.items()}
    if is_fixed:
        return Placement([[], *([(0, start)] for start in starts[1:])], places, None)
    levels: list[dict[tuple[int, Size], None]] = [{(k - 1, 0): None} for k in range(len(starts))]
    for x in placed:
        levels[bisect.bisect_left(starts, offsets[x] + sizes[x])][places[x], exact[x]] = None
    return Placement([[], *map(list, levels[1:])], places, most)


def _ending_at(step: Step) -> list[Value]:
    if isinstance(step, Allocate):
        return [] if step.reused is None else [step.reused]
    return step.values if isinstance(step, Free) else []


def _first_fit(
    spans: Mapping[Value, range], sizes: Mapping[Value, int], end: int
) -> tuple[int, dict[Value, int]]:
    taken, offsets = _Occupancy(end), {}
    for value in sorted(spans, key=lambda x: -sizes[x]):
        offset = 0
        for start, stop in sorted(taken.during(spans[value])):
            if offset + sizes[value] > start:
                offset = max(offset, stop)
        offsets[value] = offset
        taken.add(spans[value], offset, offset + sizes[value])
    return max((offsets[x] + sizes[x] for x in spans), default=0), offsets


class _Occupancy:
    """The addresses in use at each time, as a segment tree over time.

    A node holds runs of addresses as a sorted list of their edges. `_always` has those of the
    spans that the node is a piece of, and `_sometimes` those of the spans with a piece below it.
    """

    def __init__(self, end: int) -> None:
        self._leaves = next_power_of_two(end)
        self._always: defaultdict[int, list[int]] = defaultdict(list)
        self._sometimes: defaultdict[int, list[int]] = defaultdict(list)

    def during(self, span: range) -> list[tuple[int, int]]:
        pieces, ancestors = self._nodes(span)
        found = [self._always[k] for k in (*pieces, *ancestors)]
        found += [self._sometimes[k] for k in pieces]
        return [run for edges in found for run in zip(edges[::2], edges[1::2])]

    def add(self, span: range, start: int, stop: int) -> None:
        for nodes, runs in zip(self._nodes(span), (self._always, self._sometimes)):
            for node in nodes if start < stop else ():
                _add_run(runs[node], start, stop)

    def _nodes(self, span: range) -> tuple[list[int], set[int]]:
        """The fewest nodes that make up `span`, and all that lie above them."""
        pieces, ancestors = list[int](), set[int]()
        low, high = span.start + self._leaves, span.stop + self._leaves
        while low < high:
            pieces += [low] * (low % 2) + [high - 1] * (high % 2)
            low, high = (low + 1) // 2, high // 2
        for node in pieces:
            while (node := node // 2) and node not in ancestors:
                ancestors.add(node)
        return pieces, ancestors


def _add_run(edges: list[int], start: int, stop: int) -> None:
    """Runs that touch become one. With too many, the narrowest gap counts as taken."""
    first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
    edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)
    if len(edges) > 2 * MOST_RUNS:
        gap = min(range(1, len(edges) - 1, 2), key=lambda k: edges[k + 1] - edges[k])
        del edges[gap : gap + 2]


def _peak(spans: Mapping[Value, list[int]], sizes: Mapping[Value, int]) -> int:
    changes = [(time, sign * sizes[x]) for x in spans for time, sign in zip(spans[x], (1, -1))]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
