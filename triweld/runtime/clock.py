"""Timing each launch of a run, whether it is a kernel or a call of torch's."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from triweld.runtime.plan import KernelCall


class Lap(NamedTuple):
    """`launch` is None for what torch runs."""

    name: str
    seconds: float
    launch: KernelCall | None


class _Clock(NamedTuple):
    before: Callable[[], object]
    wait: Callable[[], object]
    laps: list[Lap]


RUNNING: list[_Clock] = []


@contextlib.contextmanager
def timing_launches(
    before: Callable[[], object] = int, wait: Callable[[], object] = int
) -> Iterator[list[Lap]]:
    """`before` runs ahead of each launch, and is not timed. `wait` runs after it, and is."""
    RUNNING.append(clock := _Clock(before, wait, []))
    try:
        yield clock.laps
    finally:
        RUNNING.pop()


def clocked(name: str, work: Callable[..., Any], launch: KernelCall | None = None) -> Any:
    """`work`, timed while a clock runs. Launches within it get no laps of their own."""

    def timed(*args: Any, **kwargs: Any) -> Any:
        if not RUNNING:
            return work(*args, **kwargs)
        before, wait, laps = RUNNING[-1]
        before()
        earlier, start = len(laps), time.perf_counter()
        result = work(*args, **kwargs)
        wait()
        laps[earlier:] = [Lap(name, time.perf_counter() - start, launch)]
        return result

    return timed
