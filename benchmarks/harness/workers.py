"""Calls in other processes, so that a crash, a hang or a spoilt CUDA context costs one result."""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

SETBACKS = ("failed", "unfinished")


class Workers:
    """One process works at a time. Each is a fork of one that has only imported `module`."""

    def __init__(self, module: str, log: Path) -> None:
        self.module, self.log = module, log
        self._current: tuple[ProcessPoolExecutor, BaseProcess] | None = None

    def call(self, job: Callable[[], dict[str, Any]], seconds: float, new: bool) -> dict[str, Any]:
        """What `job` gives, or else why it "failed" or is "unfinished".

        With `new`, its process has run no other job.
        """
        if new:
            self.close()
        pool, process = self._current = self._current or self._start()
        try:
            found = pool.submit(attempt, job).result(seconds)
        except TimeoutError:
            found = {"unfinished": f"over {seconds:.0f} s"}
        except BrokenExecutor:
            pool.shutdown()
            found = death(process, self.log)
        if found.keys() & SETBACKS:
            self.close()
        return found

    def close(self) -> None:
        if self._current:
            (pool, process), self._current = self._current, None
            kill(process)
            pool.shutdown()

    def _start(self) -> tuple[ProcessPoolExecutor, BaseProcess]:
        others = multiprocessing.active_children()
        with starting("forkserver", self.module) as context:
            pool = ProcessPoolExecutor(1, context, prepare, (self.module, self.log))
            pool.submit(int)  # this starts its process
        (process,) = set(multiprocessing.active_children()).difference(others)
        return pool, process


@contextlib.contextmanager
def starting(method: str, module: str) -> Iterator[Any]:
    """A context of multiprocessing, to start a process with inside the block."""
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload([module])
    # Python frees the semaphores of a killed process, and would say so below the results.
    with mock.patch.dict(os.environ, PYTHONWARNINGS="ignore:resource_tracker"):
        yield context


def import_ahead(modules: Iterable[str]) -> None:
    """Import what is slow to import in the process that workers are forks of, as its last act."""
    logging.disable(logging.WARNING)  # this process writes to the terminal, and not to the log
    for module in modules:
        # What fails here fails again in the row that needs it, and is reported there.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    logging.disable(logging.NOTSET)
    gc.freeze()  # or each worker's collector would walk, and so copy, all that was imported


def prepare(module: str, log: Path) -> None:
    """Give this process a group of its own, send its output to `log`, and import `module`."""
    os.setsid()
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    importlib.import_module(module)


def kill(process: BaseProcess) -> None:
    """End a worker and its compiler's own workers, which are in its group."""
    with contextlib.suppress(ProcessLookupError):  # it has no group yet, or none is left
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def death(process: BaseProcess, log: Path) -> dict[str, Any]:
    return {"failed": f"its process ended with code {process.exitcode}; see {log}"}


def attempt(job: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return job()
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"failed": summary, "traceback": traceback.format_exc()}
