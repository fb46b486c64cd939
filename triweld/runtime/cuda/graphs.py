"""Replaying a host function as a CUDA graph, with no buffer that is handed out twice.

Outputs come from torch's allocator on every call, as in eager. A graph holds addresses, so there is
one for each set of input and output addresses, recorded when the set comes a second time. In a
steady loop the allocator soon repeats itself. Any other call launches its kernels one by one.

A few small tensors may never settle, such as a decoding step's token, position and logits. They
are then *staged*: copied to or from buffers that stay where they are.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.cuda.recording import is_alone_with_torch
from triweld.runtime.loader import DirectFunction, HostFunction
from triweld.runtime.plan import Plan, Rename

MOST_GRAPHS = 64
MOST_REMEMBERED_ADDRESSES = 1024
MISSES_BEFORE_STAGING, MOST_SETTLED_ADDRESSES = 8, 3
LARGEST_STAGED = 1 << 20  # bytes
LAUNCHES_FOR_A_COPY = 4  # that a graph has to spare

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Key = tuple[int | str, ...]  # the stream, and then each input and output


def with_graphs(run: DirectFunction, gpu: Gpu, plan: Plan) -> Callable[[], HostFunction]:
    """What gives each kind of call its function, with graphs of its own since they hold sizes.

    A plan needs several launches, and no fallback, which may wait for the device.
    """
    kinds = [call.kind for call in plan.torch_calls]
    if (launches := len(plan.launches) + kinds.count("library")) < 2 or "fallback" in kinds:
        return lambda: run
    renamed = (step.earlier for step in plan.steps if isinstance(step, Rename))
    viewed = (x for call in plan.torch_calls if call.kind == "view" for x in call.operands)
    exposed = {*plan.outputs, *renamed, *viewed}
    pinned = {k for k, name in enumerate(plan.inputs) if name in exposed}
    draws = any(call.may_draw for call in plan.torch_calls)
    return functools.partial(Replayer, run, gpu, draws, pinned, launches // LAUNCHES_FOR_A_COPY)


class _Thread(threading.local):
    """torch sets up cuBLAS and cuDNN for each thread, and cannot do so within a capture."""

    def __init__(self) -> None:
        self.has_run = False
        self.stages: dict[tuple[int, int], torch.Tensor] = {}  # by stream and position


class Replayer:
    """Called like a host function, always with the same shapes, strides, sizes and flags.

    No copy can stand for a `pinned` input, which is written, viewed or returned.
    """

    def __init__(
        self, run: DirectFunction, gpu: Gpu, draws: bool, pinned: Collection[int], most_staged: int
    ) -> None:
        self._run, self._gpu, self._draws, self._thread = run, gpu, draws, _Thread()
        self._pinned, self._most_staged = pinned, most_staged
        # For each output: how to allocate it, or which of the inputs and earlier outputs it is.
        self._outputs: list[Layout | int] | None = None
        self._can_record = True
        self._staged: Collection[int] = ()  # positions among the inputs and then the outputs
        self._seen: set[Key] = set()
        self._graphs: dict[Key, Callable[[], None]] = {}

    def __call__(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        gpu, stream = self._gpu, self._gpu.stream()
        if not self._can_record or gpu.is_capturing():
            return self._run(arguments, sizes, device, stream, ())
        if self._outputs is None:
            return self._warm_up(arguments, sizes, device)
        values, count = arguments.copy(), len(arguments)
        for layout in self._outputs:
            values.append(values[layout] if isinstance(layout, int) else gpu.empty(*layout))
        arguments.clear()
        used, staged = values.copy(), self._staged
        for k in staged:
            used[k] = self._stage(stream, k, values[k])
            if k < count:
                used[k].copy_(values[k])
        inputs, outputs = used[:count], used[count:]
        # A number is part of the graph. Its text tells 0.0 from -0.0.
        key = stream, *[x.data_ptr() if isinstance(x, torch.Tensor) else repr(x) for x in used]

        def work() -> None:
            results = self._run(inputs.copy(), sizes, device, gpu.stream(), outputs)
            for output, made in zip(outputs, results):
                if made is not output:
                    output.copy_(made)

        if (replay := self._graphs.get(key)) is None and self._is_worth_recording(key, values):
            replay = self._record(key, work)
        if replay is None:
            work()
            self._thread.has_run = True
        else:
            replay()
        for k in staged:
            if k >= count:
                values[k].copy_(used[k])
        return values[count:]

    def _stage(self, stream: int, position: int, like: torch.Tensor) -> torch.Tensor:
        stages = self._thread.stages
        if (key := (stream, position)) not in stages:
            with torch.inference_mode(False):  # or no later call outside it could write there
                stages[key] = self._gpu.empty(tuple(like.shape), like.stride(), like.dtype)
        return stages[key]

    def _record(self, key: Key, work: Callable[[], None]) -> Callable[[], None] | None:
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

    def _is_worth_recording(self, key: Key, values: list[Any]) -> bool:
        if key in self._seen:
            has_room = len(self._graphs) < MOST_GRAPHS
            return has_room and self._thread.has_run and is_alone_with_torch()
        if len(self._seen) >= MOST_REMEMBERED_ADDRESSES:
            self._seen.clear()
        self._seen.add(key)
        if len(self._seen) % MISSES_BEFORE_STAGING == 0:
            self._stage_what_moves(values)
        return False

    def _stage_what_moves(self, values: list[Any]) -> None:
        repeated = {k for k in self._outputs or () if isinstance(k, int)}
        _, *addresses = zip(*self._seen.copy())
        moving = {
            k
            for k, (x, seen) in enumerate(zip(values, addresses))
            if len(set(seen)) > MOST_SETTLED_ADDRESSES and k not in self._pinned
            if isinstance(x, torch.Tensor) and x.is_contiguous() and x.nbytes <= LARGEST_STAGED
            if not any(x is values[n] for n in repeated)
        }
        if len(staged := moving.union(self._staged)) <= self._most_staged:
            self._staged = staged
