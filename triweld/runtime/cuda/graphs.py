"""Replaying a host function as a CUDA graph, with no copies and no buffer that is handed out twice.

Outputs come from torch's allocator on every call, as in eager. A graph holds addresses, so there is
one for each set of input and output addresses, recorded when the set comes a second time. In a
steady loop the allocator soon repeats itself. Any other call launches its kernels one by one.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.cuda.recording import is_alone_with_torch
from triweld.runtime.loader import DirectFunction
from triweld.runtime.plan import Plan

MOST_GRAPHS = 64
MOST_REMEMBERED_ADDRESSES = 1024

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def gains_from_a_graph(plan: Plan) -> bool:
    """Whether a plan has several launches, and no fallback, which may wait for the device."""
    kinds = [call.kind for call in plan.torch_calls]
    return len(plan.launches) + kinds.count("library") > 1 and "fallback" not in kinds


class _Thread(threading.local):
    """torch sets up cuBLAS and cuDNN for each thread, and cannot do so within a capture."""

    has_run = False


class Replayer:
    """Called like a host function, always with the same shapes, strides, sizes and flags."""

    def __init__(self, run: DirectFunction, gpu: Gpu, draws: bool) -> None:
        self._run, self._gpu, self._draws, self._thread = run, gpu, draws, _Thread()
        # For each output: how to allocate it, or which of the inputs and earlier outputs it is.
        self._outputs: list[Layout | int] | None = None
        self._can_record = True
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, Callable[[], None]] = {}

    def __call__(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        gpu, stream = self._gpu, self._gpu.stream()
        if not self._can_record or gpu.is_capturing():
            return self._run(arguments, sizes, device, stream, ())
        if self._outputs is None:
            return self._warm_up(arguments, sizes, device)
        values = arguments.copy()
        for layout in self._outputs:
            values.append(values[layout] if isinstance(layout, int) else gpu.empty(*layout))
        inputs, outputs = values[: len(arguments)], values[len(arguments) :]
        arguments.clear()
        # A number is part of the graph. Its text tells 0.0 from -0.0.
        key = stream, *[x.data_ptr() if isinstance(x, torch.Tensor) else repr(x) for x in values]

        def work() -> None:
            results = self._run(inputs.copy(), sizes, device, gpu.stream(), outputs)
            for output, made in zip(outputs, results):
                if made is not output:
                    output.copy_(made)

        if (replay := self._graphs.get(key)) is None and self._is_worth_recording(key):
            replay = self._record(key, work)
        if replay is None:
            work()
            self._thread.has_run = True
        else:
            replay()
        return outputs

    def _record(self, key: Hashable, work: Callable[[], None]) -> Callable[[], None] | None:
        """If that fails, the launches run one by one, and so raise any error of their own."""
        try:
            self._graphs[key] = self._gpu.capture(work, self._draws)
        except torch.OutOfMemoryError:  # a graph's scratch comes on top of what torch has cached
            self._can_record = False
        except torch.AcceleratorError as error:  # a thread has synchronised the device meanwhile
            self._can_record = False
            cause = str(error).partition("\n")[0]
            logging.getLogger("triweld").warning("Triweld gives up a CUDA graph: %s", cause)
        return self._graphs.get(key)

    def _warm_up(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        """The first run lets libraries set themselves up, and shows what the outputs are."""
        values = arguments.copy()
        results = self._run(arguments, sizes, device, self._gpu.stream(), ())
        self._thread.has_run = True
        tensors = {id(x): k for k, x in enumerate(values) if isinstance(x, torch.Tensor)}
        if len(tensors) < sum(isinstance(x, torch.Tensor) for x in values):
            return results  # one tensor in two places: which of them was handed back?
        storages = {values[k].untyped_storage().data_ptr() for k in tensors.values()}
        outputs: list[Layout | int] = []
        for position, x in enumerate(results, len(values)):
            if id(x) not in tensors and x.numel():
                is_a_view = x.untyped_storage().data_ptr() in storages
                self._can_record &= not (is_a_view or (0 in x.stride() and not x.is_contiguous()))
                storages.add(x.untyped_storage().data_ptr())
            outputs.append(tensors.get(id(x), (tuple(x.shape), x.stride(), x.dtype)))
            tensors.setdefault(id(x), position)
        self._outputs = outputs
        return results

    def _is_worth_recording(self, key: Hashable) -> bool:
        if key in self._seen:
            has_room = len(self._graphs) < MOST_GRAPHS
            return has_room and self._thread.has_run and is_alone_with_torch()
        if len(self._seen) >= MOST_REMEMBERED_ADDRESSES:
            self._seen.clear()
        self._seen.add(key)
        return False
