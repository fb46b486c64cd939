"""What the tests on a real GPU share."""

import functools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.helpers import DEVICE

on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="it needs a GPU")


def in_its_own_process(test):
    """For a test that needs a fresh process, or whose failure would spoil the CUDA context."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        if os.environ.get("TRIWELD_TEST_IS_ALONE"):
            return test(*args, **kwargs)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", name],
            env=os.environ | {"TRIWELD_TEST_IS_ALONE": "1"},
            cwd=Path(__file__).parents[3],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]

    return run


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(time.sleep, 0.2)  # until this one waits, nothing is recorded
        return thread.submit(work).result()


def relative_error(got, exact):
    got, exact = (x.detach().cpu().double() for x in (got, exact))
    return (torch.dist(got, exact) / (exact.norm() + 1e-30)).item()


def count_replays(monkeypatch):
    """A list of the graphs that are replayed, among those recorded from now on."""
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replayed.append(x) or replay(x))
    return replayed
