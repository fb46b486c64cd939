"""Jobs that compile side by side, each in a new process, and are timed one at a time.

They run in waves. Jobs start while there is a core and device memory for them. When all of them
wait to be timed, each has the machine in turn, and until the last is done no process starts, runs
or ends.
"""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import workers
from benchmarks.harness.turns import State, Turns, use_cores

JOBS_PER_CORE = 2  # one that waits needs no core, but it holds the host's memory
POLLING_SECONDS = 0.5
_RUNNING = (State.WORKING, State.HAS_DEVICE, State.HAS_MACHINE)
_COMPILING = (State.WORKING, State.WANTS_DEVICE, State.HAS_DEVICE)


@dataclass(eq=False)
class Job:
    """`work` yields its findings in parts, and those that it has yielded outlive a setback."""

    work: Callable[[Turns], Iterator[dict[str, Any]]]
    device_bytes: float = 0


class Limits(NamedTuple):
    """`job_seconds` leaves out waiting. `deadline` is by `time.monotonic`.

    `timing_seconds` are kept before the deadline for each job that is ready to be timed.
    """

    cores: Sequence[int]
    device_bytes: float
    job_seconds: float
    deadline: float
    timing_seconds: float = 2.0


@dataclass(eq=False)
class Worker:
    """It has a `core` until it first asks for the machine."""

    job: Job
    process: BaseProcess
    connection: Connection
    core: int | None
    state: State = State.WORKING
    seconds: float = 0.0
    was_alone: bool = False
    found: dict[str, Any] = field(default_factory=dict)


class Pool:
    """`start` is how multiprocessing makes a process, which then imports `module`."""

    def __init__(self, module: str, log: Path, start: str, limits: Limits) -> None:
        self.module, self.log, self.start, self.limits = module, log, start, limits
        self.queue: deque[Job] = deque()
        self._workers: list[Worker] = []
        self._ended: list[Worker] = []
        self._is_timing = self._is_closing = False

    def run(self) -> Iterator[tuple[Job, dict[str, Any]]]:
        """Each job as it ends, with what it found, or why it "failed" or is "unfinished".

        The caller may add to `queue` meanwhile. Jobs that there was no time to start stay there.
        """
        try:
            self._enforce_limits()
            self._advance()
            while self._workers:
                self._listen()
                self._enforce_limits()
                while self._ended:
                    ended = self._ended.pop(0)
                    yield ended.job, ended.found
                self._advance()
        finally:
            for worker in self._workers.copy():
                self._end(worker)

    def _those(self, *states: State) -> list[Worker]:
        return [worker for worker in self._workers if worker.state in states]

    def _advance(self) -> None:
        """Let all go on that may."""
        if self._those(State.HAS_MACHINE):
            return
        if not (self._is_timing and self._those(State.WANTS_MACHINE)):
            for worker in self._those(State.RESTING):
                self._grant(worker, State.WORKING)
            while self.queue and (core := self._core_for(self.queue[0])) is not None:
                self._workers.append(self._started(self.queue.popleft(), core))
            if (asking := self._those(State.WANTS_DEVICE)) and not self._those(State.HAS_DEVICE):
                self._grant(asking[0], State.HAS_DEVICE)
            self._is_timing = not self._those(*_COMPILING)
        if self._is_timing and (ready := self._those(State.WANTS_MACHINE)):
            ready[0].was_alone = True
            self._grant(ready[0], State.HAS_MACHINE)

    def _core_for(self, job: Job) -> int | None:
        """A free core, if the job may start now. One too large for the device runs alone."""
        limits, others = self.limits, self._workers
        claimed = job.device_bytes + sum(worker.job.device_bytes for worker in others)
        is_full = claimed > limits.device_bytes or len(others) >= JOBS_PER_CORE * len(limits.cores)
        if self._is_closing or (others and is_full) or any(x.was_alone for x in others):
            return None
        return min(set(limits.cores) - {worker.core for worker in others}, default=None)

    def _grant(self, worker: Worker, state: State) -> None:
        worker.state = state
        with contextlib.suppress(ConnectionError):  # it has died, which listening will show
            worker.connection.send(None)

    def _listen(self) -> None:
        start, running = time.monotonic(), self._those(*_RUNNING)
        # A compiler's own processes keep the connection of a dead worker open.
        signals = [x for each in self._workers for x in (each.connection, each.process.sentinel)]
        heard = wait(signals, POLLING_SECONDS)
        for worker in running:
            worker.seconds += time.monotonic() - start
        for worker in self._workers.copy():
            if worker.connection in heard or worker.process.sentinel in heard:
                self._hear(worker)

    def _hear(self, worker: Worker) -> None:
        try:
            if not worker.connection.poll():
                raise EOFError
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            worker.process.join(POLLING_SECONDS)
            self._end(worker, **workers.death(worker.process, self.log))
            return
        if message is None:
            self._end(worker)
        elif isinstance(message, dict):
            worker.found |= message
        elif message is State.WORKING:
            self._grant(worker, message)
        else:
            worker.state = message
            worker.core = None if message is State.WANTS_MACHINE else worker.core
            self._workers.sort(key=lambda each: each is worker)  # turns go in the order of asking

    def _enforce_limits(self) -> None:
        """Once the time left is needed for the jobs that have compiled, the others are dropped."""
        left = self.limits.deadline - time.monotonic()
        ready = sum(worker.core is None for worker in self._workers)
        self._is_closing |= left <= ready * self.limits.timing_seconds
        for worker in self._workers.copy():
            if worker.seconds > self.limits.job_seconds:
                self._end(worker, unfinished=f"over {self.limits.job_seconds:.0f} s")
            elif left <= 0 or (self._is_closing and worker.core is not None):
                self._end(worker, unfinished="the run's time was up")

    def _end(self, worker: Worker, **setback: str) -> None:
        workers.kill(worker.process)
        worker.process.join()  # only then is its device memory free
        worker.connection.close()
        worker.found |= setback
        self._workers.remove(worker)
        self._ended.append(worker)

    def _started(self, job: Job, core: int) -> Worker:
        with workers.starting(self.start, self.module) as context:
            ours, theirs = context.Pipe()
            arguments = job, theirs, core, self.limits.cores, self.module, self.log
            process = context.Process(target=_work, args=arguments)
            process.start()
        theirs.close()
        return Worker(job, process, ours, core)


def _work(
    job: Job, pool: Connection, core: int, all_cores: Sequence[int], module: str, log: Path
) -> None:
    def report() -> dict[str, Any]:
        for part in job.work(Turns(pool, all_cores)):
            pool.send(part)
        return {}

    use_cores([core])  # so that no compiler's threads slow another's
    workers.prepare(module, log)
    pool.send(workers.attempt(report))
    sys.stdout.flush()
    pool.send(None)
    os._exit(0)  # at once, so that the device drops its context while others drop theirs
