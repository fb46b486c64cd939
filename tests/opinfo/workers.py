"""Running checks in other processes, so that a crash or a hang costs only its own entry."""

import contextlib
import gc
import logging
import multiprocessing
import time
from multiprocessing.connection import wait

import torch

from tests.opinfo.check import Verdict, check
from tests.opinfo.samples import entries


def _serve(connection, settings):
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    entries()
    gc.freeze()  # the database is large, and every full collection would walk it
    with contextlib.suppress(EOFError):
        while True:
            connection.send(check(*connection.recv(), settings))


class Worker:
    def __init__(self, settings):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, settings), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, task, seconds):
        self.task, self.deadline = task, time.monotonic() + seconds
        self.connection.send(task)

    def finish(self):
        """The verdict. Without one, the process is ended."""
        try:
            if self.connection.poll():
                return self.connection.recv()
            detail = "ran out of time"
        except (EOFError, ConnectionError):
            self.process.join()
            detail = f"the process ended with code {self.process.exitcode}"
        self.stop()
        return Verdict(*self.task, "crash", detail)

    def stop(self, patience=0):
        self.connection.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join()


def verdicts(tasks, settings, jobs, seconds):
    """A verdict for each (mode, name), as they come."""
    pending, busy, idle = list(reversed(tasks)), [], []
    try:
        while pending or busy:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else Worker(settings))
                busy[-1].start(pending.pop(), seconds)
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if worker.connection in ready or time.monotonic() > worker.deadline:
                    yield worker.finish()
                    busy.remove(worker)
                    idle += [worker] if worker.process.is_alive() else []
    finally:
        for worker in busy + idle:
            worker.stop(patience=10 if worker in idle else 0)
