"""Jobs for the pool's tests. They note what they do in one file, whose order shows any overlap."""

import os
import signal
import time

from benchmarks.devices.cpu import peak


def note(path, *words):
    with path.open("a") as file:
        print(*words, file=file)


def nothing():
    pass


def until(path, text, count):
    while path.read_text().count(text) < count:
        time.sleep(0.005)


def trial(path, name, beside, turns):
    """It compiles only once `beside` jobs have started, so without those it never ends."""
    note(path, name, "starts", *os.sched_getaffinity(0))
    until(path, "starts", beside)
    for kind, turn in (("tunes", turns.on_the_device), *[("times", turns.alone)] * 2):
        with turn(lambda: note(path, name, "drains")):
            note(path, name, kind)
            time.sleep(0.02)  # room for a worker that should have waited
            with turns.on_the_device(nothing):
                note(path, name, f"has {kind}")
        note(path, name, "works")
    yield {"name": name}


def troubled(trouble, turns):
    """Its trouble comes while it has the machine, with everyone else waiting for it."""
    yield {"pid": os.getpid()}
    with turns.alone(nothing):
        if trouble == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if trouble == "raises":
            print("noise", flush=True)
            raise MemoryError("no room")
        if trouble == "hangs":
            signal.pause()
    yield {"timed": True}


def compiles_for_ever(turns):
    signal.pause()
    yield {}


def peak_of_20_megabytes(turns):
    """A step makes them and frees them, beside 30 MB that were there before."""
    peak.unmap_freed_blocks()
    held = b"x" * 30_000_000
    yield {"peak": peak.peak_bytes(lambda: b"x" * 20_000_000), "held": len(held)}
