"""Recording a CUDA graph without harm to the rest of the process.

While any stream is captured, CUDA refuses to synchronise the device, and torch 2.11 refuses other
threads' random draws. So nothing is recorded while another thread is at work with torch.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.cuda import CUDAGraph, Stream

from triweld.support.compat import of_eager
from triweld.support.interrupts import uninterrupted

# Where a thread waits for a whole job or for the outside world, and so is not about to go on.
_WAITS = {
    ("threading", "join"),
    ("concurrent.futures._base", "result"),
    ("selectors", "select"),
    of_eager.WAIT_FOR_A_BACKWARD,
}
_SPOILT: list[CUDAGraph] = []  # torch's allocators still point to one whose capture did not end


def is_alone_with_torch() -> bool:
    """Whether no other thread is within code that has imported torch, and free to go on."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    return not any(map(_may_use_torch, stacks.values()))


def _may_use_torch(frame: FrameType | None) -> bool:
    found = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(of_eager.HARMLESS_WORKERS):
            return False
        if not found and (module, frame.f_code.co_name) in _WAITS:
            return False
        found, frame = found or "torch" in frame.f_globals, frame.f_back
    return found


class _Place(NamedTuple):
    """Where the graphs for one of the caller's streams are recorded, and those still alive."""

    stream: Stream
    graphs: weakref.WeakSet[CUDAGraph]


class Recorder:
    """Graphs for one stream share their scratch memory. `lock` is held during a capture."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.lock = device, threading.RLock()
        self._places: dict[Stream, _Place] = {}

    def record(self, work: Callable[[], object], draws: bool) -> CUDAGraph:
        """`work` is not run. `draws` says whether it may take numbers from torch's generator."""
        graph, current = CUDAGraph(), torch.cuda.current_stream(self._device)
        with self.lock, uninterrupted(), _without_collection():
            if current not in self._places:
                self._places[current] = _Place(Stream(self._device), weakref.WeakSet())
            side, others = self._places[current]
            other = next(iter(others), None)
            pool = torch.cuda.graph_pool_handle() if other is None else other.pool()
            # Beginning a capture resets the generator's offset, which queued replays still read.
            side.wait_stream(current)
            with torch.cuda.stream(side):
                with contextlib.nullcontext() if draws else self._another_generator():
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    try:
                        graph.capture_end()
                    except RuntimeError:
                        del self._places[current]
                        self._clear_up(graph, pool)
                        raise
            current.wait_stream(side)
            others.add(graph)
        return graph

    @contextlib.contextmanager
    def _another_generator(self) -> Iterator[None]:
        """A capture that begins here leaves torch's generator free for other threads."""
        generator = torch.cuda.default_generators[self._device.index]
        own, stand_in = generator.graphsafe_get_state(), torch.Generator(self._device)
        stand_in.seed()
        generator.graphsafe_set_state(stand_in)
        try:
            yield
        finally:
            generator.graphsafe_set_state(own)

    def _clear_up(self, spoilt: CUDAGraph, pool: Any) -> None:
        """torch leaves its allocator and its generator as if the capture were still under way."""
        _SPOILT.append(spoilt)
        of_eager.stop_allocating_to(self._device, pool)
        trivial, x = CUDAGraph(), torch.empty(1, device=self._device)
        trivial.capture_begin(capture_error_mode="thread_local")
        x.zero_()
        trivial.capture_end()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph would spoil a capture that is under way."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
