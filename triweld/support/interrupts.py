"""Holding Ctrl-C back while a library's shared state is half changed."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. Only the main thread ever gets one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[object] = []
    usual = signal.signal(signal.SIGINT, lambda *signal_and_frame: caught.append(None))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if caught:
            signal.raise_signal(signal.SIGINT)
