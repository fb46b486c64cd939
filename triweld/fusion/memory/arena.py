"""Fixed places for a program's intermediates in one buffer, which spares a call for each."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from triweld.fusion.memory.allocation import Allocate, Free, Step
from triweld.graph.nodes import Value
from triweld.graph.symbolic.indexing import Shape, offset_of

CACHE_LINE = 64
FEWEST_TENSORS = 4
MOST_WASTE = 1.05  # of the peak, since the buffer is held for the whole call


class Arena(NamedTuple):
    size: int
    offsets: Mapping[Value, int]


def plan_arena(plan: Sequence[Step], strides: Mapping[Value, Shape]) -> Arena | None:
    """Greedy by size. It takes the temporaries of fixed size that need no other tensor's memory."""
    owners: dict[Value, Value] = {}  # a result that overwrites an operand shares its place
    spans: dict[Value, list[int]] = {}
    sizes: dict[Value, int] = {}
    for time, step in enumerate(plan):
        for value in _ending_at(step):
            spans.get(value, [0, 0])[1] = time
        if isinstance(step, Allocate):
            value, donor = step.value, step.donor
            last = offset_of(tuple(n - 1 for n in value.shape), strides[value])
            if not isinstance(last, int):
                return None
            sizes[value] = -(-max(last + 1, 0) * value.dtype.itemsize // CACHE_LINE) * CACHE_LINE
            spans[value] = [time, len(plan)]
            if donor is not None and donor in spans:
                spans[value][0] = spans.pop(donor)[0]
            if step.is_temporary and (donor is None or donor in owners):
                owners[value] = value if donor is None else owners[donor]
    placed = {owners[x]: range(*span) for x, span in spans.items() if x in owners}
    offsets = _first_fit(placed, sizes, len(plan))
    size = max((offsets[x] + sizes[x] for x in placed), default=0)
    others = {x: span for x, span in spans.items() if x not in owners}
    is_lean = size + _peak(others, sizes) <= MOST_WASTE * _peak(spans, sizes)
    is_worthwhile = is_lean and len(placed) >= FEWEST_TENSORS
    return (
        Arena(size, {x: offsets[owner] for x, owner in owners.items()}) if is_worthwhile else None
    )


def outside_of(arena: Arena, plan: Sequence[Step]) -> list[Step]:
    """The steps that are still needed."""
    steps: list[Step] = []
    for step in plan:
        is_placed = isinstance(step, Allocate) and step.value in arena.offsets
        if is_placed or isinstance(step, Free):
            freed = [x for x in _ending_at(step) if x not in arena.offsets]
            steps += [Free(freed)] if freed else []
        elif isinstance(step, Allocate) and step.reused in arena.offsets:
            steps.append(step._replace(reused=None))
        else:
            steps.append(step)
    return steps


def _ending_at(step: Step) -> list[Value]:
    if isinstance(step, Allocate):
        return [] if step.reused is None else [step.reused]
    return step.values if isinstance(step, Free) else []


def _first_fit(
    spans: Mapping[Value, range], sizes: Mapping[Value, int], end: int
) -> dict[Value, int]:
    taken: list[list[tuple[int, int]]] = [[] for _ in range(end)]
    offsets = {}
    for value in sorted(spans, key=lambda x: -sizes[x]):
        offset = 0
        for start, stop in sorted({each for time in spans[value] for each in taken[time]}):
            if offset + sizes[value] > start:
                offset = max(offset, stop)
        offsets[value] = offset
        for time in spans[value]:
            taken[time].append((offset, offset + sizes[value]))
    return offsets


def _peak(spans: Mapping[Value, list[int]], sizes: Mapping[Value, int]) -> int:
    changes = [(time, sign * sizes[x]) for x in spans for time, sign in zip(spans[x], (1, -1))]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
