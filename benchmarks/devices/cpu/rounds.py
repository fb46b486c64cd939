"""Timing in rounds, so that a machine's noise falls on all contenders alike."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

IDLE_SECONDS = 0.1


def orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Each goes first in turn. Then the order is reversed, so none always follows the same one."""
    for order in itertools.cycle((list(names), list(reversed(names)))):
        for first in range(len(order)):
            yield order[first:] + order[:first]


def alternate(
    runs: Mapping[str, Callable[[], object]], least_rounds: int, seconds: float
) -> dict[str, list[float]]:
    """The seconds of each call, after a round that is not timed. They include freeing a result."""
    for run in runs.values():
        run()
    taken: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + seconds
    for done, order in enumerate(orders(list(runs)) if runs else ()):
        if done >= least_rounds and time.perf_counter() >= deadline:
            break
        for name in order:
            start = time.perf_counter()
            runs[name]()
            taken[name].append(time.perf_counter() - start)
    return taken


def in_stretches(
    runs: Mapping[str, Callable[[], object]], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """As `alternate`, but each keeps its turn for several calls, once other threads have gone idle.

    That is for runtimes with thread pools of their own, which spin for a while after a call.
    """
    taken: dict[str, list[float]] = {name: [] for name in runs}
    for order in itertools.islice(orders(list(runs)), rounds) if runs else ():
        for name in order:
            time.sleep(IDLE_SECONDS)
            taken[name] += alternate({name: runs[name]}, 2, seconds / rounds / len(runs))[name]
    return taken
