"""Calls in other processes, so that a crash, a hang or a spoilt CUDA context costs one result."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

SETBACKS = ("failed", "unfinished")


class Workers:
    """One process works at a time. `spares` more import `module` meanwhile, and then wait.

    With `forks`, each is a fork of a process that has only imported `module`, and starts at once.
    """

    def __init__(self, module: str, log: Path, spares: int, forks: bool = False) -> None:
        self.module, self.log, self.spares, self.forks = module, log, spares, forks
        self._started: deque[tuple[ProcessPoolExecutor, BaseProcess]] = deque()
        self._is_used = False

    def call(self, job: Callable[[], dict[str, Any]], seconds: float, new: bool) -> dict[str, Any]:
        """What `job` gives, or else why it "failed" or is "unfinished".

        With `new`, its process has run no other job.
        """
        if new and self._is_used:
            self._retire()
        while len(self._started) <= self.spares:
            self._start()
        (pool, process), self._is_used = self._started[0], True
        try:
            found = pool.submit(attempt, job).result(seconds)
        except TimeoutError:
            found = {"unfinished": f"over {seconds:.0f} s"}
        except BrokenExecutor:
            pool.shutdown()
            found = {"failed": f"its process ended with code {process.exitcode}; see {self.log}"}
        if found.keys() & SETBACKS:
            self._retire()
        return found

    def close(self) -> None:
        while self._started:
            self._retire()

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver" if self.forks else "spawn")
        if self.forks:
            context.set_forkserver_preload([self.module])
        others = multiprocessing.active_children()
        # Python frees the semaphores of a killed process, and would say so below the results.
        with mock.patch.dict(os.environ, PYTHONWARNINGS="ignore:resource_tracker"):
            pool = ProcessPoolExecutor(1, context, _prepare, (self.module, self.log))
            pool.submit(int)  # this starts its process
        (process,) = set(multiprocessing.active_children()).difference(others)
        self._started.append((pool, process))

    def _retire(self) -> None:
        """A compiler's own workers go too: they are in the process's group."""
        (pool, process), self._is_used = self._started.popleft(), False
        with contextlib.suppress(ProcessLookupError):  # it has no group yet, or none is left
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        pool.shutdown()


def _prepare(module: str, log: Path) -> None:
    os.setsid()
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    importlib.import_module(module)


def attempt(job: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return job()
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"failed": summary, "traceback": traceback.format_exc()}
