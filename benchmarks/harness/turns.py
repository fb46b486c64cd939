"""A worker's side of taking turns: it tells the pool what it needs, and waits for that."""

import contextlib
import enum
import os
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection


class State(enum.Enum):
    WORKING = "uses its core, and may launch a step's kernels once"
    WANTS_DEVICE = "waits until no other worker has the device"
    HAS_DEVICE = "tunes or checks, while others compile"
    WANTS_MACHINE = "waits, with nothing queued, until all the others wait too"
    HAS_MACHINE = "is timed, and nothing else runs"
    RESTING = "has been timed, and waits until the others have been"


class Turns:
    """A turn inside a turn is part of it. `waited` is the seconds spent waiting for all of them."""

    def __init__(self, pool: Connection, all_cores: Collection[int]) -> None:
        self._pool, self._all_cores, self._has_turn = pool, all_cores, False
        self.waited = 0.0

    def on_the_device(self, drain: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """No other worker has a turn meanwhile. `drain` waits for this one's queued kernels."""
        return self._turn(State.WANTS_DEVICE, State.WORKING, drain)

    @contextlib.contextmanager
    def alone(self, drain: Callable[[], None]) -> Iterator[None]:
        """Every other worker is blocked meanwhile, with nothing queued on the device."""
        with self._turn(State.WANTS_MACHINE, State.RESTING, drain):
            use_cores(self._all_cores)
            yield

    @contextlib.contextmanager
    def _turn(self, before: State, after: State, drain: Callable[[], None]) -> Iterator[None]:
        if self._has_turn:
            yield
            return
        drain()
        self._enter(before)
        self._has_turn = True
        try:
            yield
        finally:  # a compiler goes on after a candidate that fails
            self._has_turn = False
            drain()
            self._enter(after)

    def _enter(self, state: State) -> None:
        start = time.perf_counter()
        self._pool.send(state)
        self._pool.recv()
        self.waited += time.perf_counter() - start


def use_cores(cores: Collection[int]) -> None:
    """Confine every thread of this process to `cores`."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread), cores)
