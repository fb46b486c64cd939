"""A progress bar that shows only once the work has turned out to be long."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.std import tqdm

from triweld.support.interrupts import uninterrupted

T = TypeVar("T")
PATIENCE_SECONDS = 2


class _Bar(tqdm):
    monitor_interval = 0  # no thread of its own


def with_progress(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield the items under a bar, in a terminal or a notebook but not in a log file.

    Ctrl-C inside tqdm could leave its lock taken, and every other thread's bar would then hang.
    """
    hidden = False if "ipykernel" in sys.modules else None  # None: unless there is a terminal
    with uninterrupted():
        bar = _Bar(None, f"triweld: {title}", total, False, delay=PATIENCE_SECONDS, disable=hidden)
    try:
        for item in items:
            yield item
            with uninterrupted():
                bar.update()
    finally:
        with uninterrupted():
            bar.close()
