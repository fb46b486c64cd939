"""Runs: consecutive launches that one native call makes, from a table.

A run's buffers are all allocated before it and dropped after it. Its call is given a *frame*: the
stream and each address or size that varies, once, as 64-bit words. Each word of a launch is then a
word of the frame plus a constant.
"""

from __future__ import annotations

import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from triweld.runtime.plan import SLACK_BYTES, Allocate, Free, KernelCall, Plan, Step, TorchCall
from triweld.support.tensors import span_of


class Run(NamedTuple):
    """`words` has for each launch its count of programs and its arguments, as (slot, constant).

    A descriptor is its address, shape and strides. `frame` is Python for each slot but the first,
    which holds 0.
    """

    launches: Sequence[KernelCall]
    words: Sequence[Sequence[tuple[int, int]]]
    frame: Sequence[str]

    def each(self) -> list[Run]:
        """A run for each launch, with the same frame."""
        return [Run([x], [words], self.frame) for x, words in zip(self.launches, self.words)]

    def table(self, head: Callable[[KernelCall], Sequence[int]]) -> bytes:
        """For each launch: its count of words, the constants of `head`, and its words. Then 0."""
        table = array.array("q")
        for launch, words in zip(self.launches, self.words):
            table.extend([len(words), *head(launch), *(n for word in words for n in word)])
        return table.tobytes() + bytes(8)


def in_runs(plan: Plan) -> Iterator[Step | list[KernelCall]]:
    """The steps, with the launches in lists. A reused buffer is dropped by a `Free`.

    A run ends before it would hold more than a little beyond what single launches would. That
    excess is at most what it allocates early, and at most what it frees late.
    """
    bytes_of, temporaries = _bytes_of_buffers(plan), set[str]()
    run, dropped, early, late = list[KernelCall](), list[str](), 0, 0
    between: list[Step] = []  # the steps since the last launch
    for step in [*plan.steps, None]:
        if not (step is None or isinstance(step, KernelCall | TorchCall)):
            between.append(step)
            if isinstance(step, Allocate) and step.reused:
                between.append(Free((step.reused,)))
            continue
        new = [x for x in between if isinstance(x, Allocate)]
        freed = [name for x in between if isinstance(x, Free) for name in x.buffers]
        passed_on = {x.reused for x in new if x.offset is None and bytes_of.get(x.reused or "")}
        temporaries.update(x.buffer for x in new if x.is_temporary)
        early += sum(bytes_of[x.buffer] for x in new if x.reused not in passed_on)
        late += sum(bytes_of[name] for name in freed if name not in passed_on)
        # Names that are dropped late would count as holders of a donor.
        asks = (dropped or freed) and any(x.donor and x.donor not in temporaries for x in new)
        if run and isinstance(step, KernelCall) and not asks and min(early, late) <= SLACK_BYTES:
            yield from (x for x in between if not isinstance(x, Free))
            dropped += freed
        else:
            if run:
                yield run
                yield Free(tuple(dropped))
            yield from between
            run, dropped, early, late = [], [], 0, 0
        between.clear()
        if isinstance(step, KernelCall):
            run.append(step)
        elif step is not None:
            yield step


def _bytes_of_buffers(plan: Plan) -> dict[str, int]:
    """With each size at its largest. A number takes none, nor does a buffer in the arena."""
    largest, found = {name: x.high for name, x in plan.sizes.items()}, {}
    for name, x in plan.buffers.items():
        shape, strides = plan.evaluate(x.shape, largest), plan.evaluate(x.strides, largest)
        found[name] = 0 if x.is_number else max(span_of(shape, strides), 1) * x.dtype.itemsize
    placed = (x.buffer for x in plan.steps if isinstance(x, Allocate) and x.offset is not None)
    return found | dict.fromkeys(placed, 0)
