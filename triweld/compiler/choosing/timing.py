"""Timing the ways to run a region, on made-up tensors from a generator of its own."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from triweld.runtime.loader import DirectFunction
from triweld.runtime.plan import Buffer, KernelSource, Plan
from triweld.support.compat.of_operators import without_modes
from triweld.support.errors import TriweldError
from triweld.support.tensors import copied, span_of

ROUNDS, SECONDS_FOR_A_REGION = 5, 0.4
MOST_ADDED_BYTES = 1 << 30  # a quicker way may not raise the peak by more
DISTINCT_VALUES = 65537  # a prime, so that rows differ. Drawing every element would take long.


class Chip(Protocol):
    """What compiles, loads and times kernels: a `Gpu` or a `Processor`."""

    @property
    def device(self) -> torch.device: ...
    @property
    def stream(self) -> Callable[[], int]: ...
    def compile(self, kernel: KernelSource, binaries: dict[str, Any]) -> Any: ...
    def load(self, plan: Plan) -> DirectFunction: ...
    def seconds(self, work: Callable[[], object]) -> float: ...
    def is_capturing(self) -> bool: ...
    def free_bytes(self) -> int: ...


class Contender(NamedTuple):
    """One way to run a region. `run` takes the inputs, and earlier results that it may overwrite.

    `given` has the inputs that cannot be random, by position.
    """

    run: Callable[[list[Any], Sequence[Any]], Sequence[torch.Tensor]]
    inputs: Sequence[Buffer]  # with numbers for sizes
    bytes: int  # that a run holds
    library_calls: int = 0
    writes: bool = False  # to its inputs
    is_random: bool = False
    given: Mapping[int, torch.Tensor] = {}


def fastest(contenders: Mapping[str, Contender], chip: Chip) -> dict[str, float]:
    """The time of each way that has room, and that gives the values of the first, if any.

    Values are compared on a few multiples of 1/4, whose sums are exact in any order. Times are
    taken on normal draws, since a chip runs faster on data with few bits.
    """
    first, room = next(iter(contenders.values())), chip.free_bytes() // (2 + len(contenders))
    if first.bytes > room:
        return {}
    most = min(room, first.bytes + MOST_ADDED_BYTES)
    with without_modes():
        inputs = [made_up(x, chip.device) for x in first.inputs]
        _fill(inputs, first.given, chip.device, is_exact=True)
        results = _checked({way: x for way, x in contenders.items() if x.bytes <= most}, inputs)
        _fill(inputs, first.given, chip.device, is_exact=False)
        runs = {
            way: functools.partial(contenders[way].run, inputs, y) for way, y in results.items()
        }
        return _race(runs, chip) if runs else {}


def _checked(contenders: Mapping[str, Contender], inputs: list[Any]) -> dict[str, Sequence[Any]]:
    """The results of those that agree with the first. This run also warms each one up."""
    found: dict[str, Sequence[Any]] = {}
    for way, each in contenders.items():
        try:
            results = each.run(list(map(copied, inputs)) if each.writes else inputs, ())
        except TriweldError:  # a made-up index or divisor
            return {}
        if each.is_random or all(map(_agree, results, next(iter(found.values()), results))):
            found[way] = results
        else:
            logging.getLogger("triweld").info("Triweld drops %s, which gives other values", way)
    return found


def _race(runs: Mapping[str, Callable[[], object]], chip: Chip) -> dict[str, float]:
    """Time them in alternating rounds. Any but the first drops out once it is clearly slower."""
    end, times = time.monotonic() + SECONDS_FOR_A_REGION, dict.fromkeys(runs, math.inf)
    close, first = list(runs), next(iter(runs))
    for done in range(1, ROUNDS + 1):
        for way in close:
            times[way] = min(times[way], chip.seconds(runs[way]))
            if times[first] == math.inf:  # the machine is too busy
                return {}
        bound = min(times.values()) * (1 + 1 / done**2)
        close = [
            way for way, seconds in times.items() if way == first or not bound < seconds < math.inf
        ]
        if len(close) == 1 or (done > 1 and time.monotonic() > end):
            break
    return {way: seconds for way, seconds in times.items() if seconds < math.inf}


def made_up(buffer: Buffer, device: torch.device) -> Any:
    dtype, shape, strides, is_number, _ = buffer
    return 1 if is_number else torch.empty_strided(shape, strides, dtype=dtype, device=device)  # type: ignore[arg-type]


def _fill(
    inputs: Sequence[Any], given: Mapping[int, torch.Tensor], device: torch.device, is_exact: bool
) -> None:
    generator = torch.Generator(device).manual_seed(0)
    for position, x in enumerate(inputs):
        if position in given:
            x.copy_(given[position])
        elif torch.is_tensor(x):
            count = span_of(x.shape, x.stride())
            values = torch.empty(min(count, DISTINCT_VALUES), dtype=torch.float32, device=device)
            if not x.dtype.is_floating_point:
                values.random_(0, 2, generator=generator)
            elif is_exact:
                values.random_(-1, 2, generator=generator).div_(4)
            else:
                values.normal_(generator=generator)
            rows, rest = divmod(count, DISTINCT_VALUES)
            flat = x.as_strided((count,), (1,))
            flat[: count - rest].view(rows, len(values)).copy_(values.to(x.dtype))
            flat[count - rest :].copy_(values[:rest])


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if got is expected or not got.dtype.is_floating_point or not got.numel():
        return got is expected or torch.equal(got, expected)
    unit = torch.finfo(got.dtype).eps
    if got.itemsize == 1:  # torch can hardly compute with these
        return torch.allclose(got.float(), expected.float(), unit, equal_nan=True)
    if torch.equal(got, expected):
        return True
    unit, scale = 4 * max(unit, 1e-4), expected.nan_to_num(0, 0, 0).abs_().max().item()
    return torch.allclose(got, expected, rtol=unit, atol=unit * scale, equal_nan=True)
