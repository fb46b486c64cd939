"""Compiling side by side, and keeping the results."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from triweld.support import cache
from triweld.support.progress import with_progress

T = TypeVar("T")
R = TypeVar("R")


def stored(key: str, build: Callable[[], Any], binaries: dict[str, Any]) -> Any:
    """The entry of a plan's `binaries`, which comes from the disk cache or is built if missing."""
    if key not in binaries:
        if (entry := cache.read(key)) is None:
            cache.write(key, entry := build())
        binaries[key] = entry
    return binaries[key]


@contextlib.contextmanager
def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> Iterator[Iterator[R]]:
    """The results, in order. Leaving the block drops the work that has not begun.

    Threads will do: Triton's passes, ptxas and the C compiler all run outside Python's lock.
    """
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "triweld")
    try:
        yield pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def compiled_side_by_side(jobs: Mapping[str, Callable[[], R]]) -> dict[str, R]:
    with in_parallel(lambda job: job(), list(jobs.values())) as results:
        return dict(zip(jobs, list(with_progress(results, "compiling", len(jobs)))))
