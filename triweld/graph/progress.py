"""A progress bar that shows only once the work has turned out to be long."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.std import tqdm

T = TypeVar("T")
PATIENCE_SECONDS = 2


class _Bar(tqdm):
    monitor_interval = 0  # no thread of its own


def with_progress(items: Iterable[T], title: str, total: int) -> Iterable[T]:
    """Terminals and notebooks get the bar; a log file does not."""
    hidden = False if "ipykernel" in sys.modules else None  # None: unless there is a terminal
    return _Bar(items, f"triweld: {title}", total, False, delay=PATIENCE_SECONDS, disable=hidden)
