"""Starting and ending worker processes, so that a crash or a hang costs one result."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock


@contextlib.contextmanager
def starting(method: str, module: str) -> Iterator[Any]:
    """A context of multiprocessing, to start a process with inside the block."""
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload([module])
    # Python frees the semaphores of a killed process, and would say so below the results.
    with mock.patch.dict(os.environ, PYTHONWARNINGS="ignore:resource_tracker"):
        yield context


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
    """What `job` gives, or else why it "failed"."""
    try:
        return job()
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"failed": summary, "traceback": traceback.format_exc()}
