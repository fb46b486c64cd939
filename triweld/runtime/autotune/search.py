"""Finding a kernel's form on the chip: the first that fits, or under max-autotune the fastest.

A search runs on tensors of its own, drawn from a generator of its own.
"""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from triweld.codegen_triton.host.module import Launch, Module
from triweld.codegen_triton.host.single_launch import Alone
from triweld.fusion.schedule.config import Tiles
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.program import inline
from triweld.runtime.autotune.choices import Choice, cublas_form
from triweld.runtime.cuda.binary import Binary, compile_launch, in_parallel
from triweld.runtime.loader import DirectFunction
from triweld.support.tensors import copied, random_tensor

MOST_CANDIDATES = 16
MOST_OF_ONE_SHAPE = 3  # forms with the same blocks, so that the search covers several
MOST_RETRIES = 6


class Chip(Protocol):
    """What compiles, loads and times kernels: a `Gpu` or a `Processor`."""

    @property
    def device(self) -> torch.device: ...
    @property
    def stream(self) -> Callable[[], int]: ...
    def compile_launch(self, launch: Launch) -> Any: ...
    def load(self, module: Module, known: Mapping[Launch, Any]) -> DirectFunction: ...
    def seconds(self, work: Callable[[], object]) -> float: ...


def first_that_fits(launch: Launch, binary: Binary) -> Choice | None:
    """None if the cost model's choice, compiled as `binary`, is as good as any."""
    schedule, target = launch.kernel.schedules[0], launch.setting.target
    if binary.fits(target):
        return None
    alone, tried = Alone(launch), [(schedule.tiles, binary)]
    for tiles in _smaller(schedule.tiles, schedule.candidates):
        if (other := _candidate(compile_launch, alone.launch_with(tiles))) is not None:
            tried.append((tiles, other))
            if other.fits(target):
                break
    tiles, _ = min(tried, key=lambda x: (bool(x[1].excess_over(target)), x[1].spill_bytes))
    return Choice(tiles)


def _candidate(compile: Callable[[Launch], Any], launch: Launch) -> Any:
    """A form that Triton cannot compile is one form fewer."""
    try:
        return compile(launch)
    except Exception as error:
        form = launch.kernel.schedules[0].tiles
        logging.getLogger("triweld").warning(
            "Triton failed on %s as %s: %s", launch.name, form, error
        )
        return None


def _smaller(tiles: Tiles, candidates: Sequence[Tiles]) -> list[Tiles]:
    """The best candidate at each lower load on a thread, in the order of their estimates."""
    found: list[Tiles] = []
    most = tiles.elements_per_thread
    for other in candidates:
        if other.elements_per_thread < most or (not found and other != tiles):
            found.append(other)
            most = min(most, other.elements_per_thread)
    return found[:MOST_RETRIES]


def search(
    launch: Launch, start: Tiles, chip: Chip, sizes: Mapping[str, int], budget: float
) -> Choice:
    """`start` is known to fit. It is always timed, and says what the right values are."""
    deadline, alone = time.monotonic() + budget, Alone(launch)
    trial = _Trial(alone, chip, sizes)
    times = [(trial.seconds(alone.module_with(start)), start)]
    library = cublas_form(launch)
    cublas_seconds = None
    if library is not None:
        outputs = inline(library, alone.program.nodes[0].operands)
        cublas_seconds = trial.seconds(
            alone.module(alone.program.replace(nodes=(), outputs=outputs))
        )
    others = [tiles for tiles in _pruned(launch.kernel.schedules[0].candidates) if tiles != start]
    modules, cut_at = list(map(alone.module_with, others)), None
    compile = functools.partial(_candidate, chip.compile_launch)
    with in_parallel(compile, [module.launches[0] for module in modules]) as binaries:
        if chip.device.type == "cpu":  # compiling would disturb the times
            binaries = iter([next(binaries) for _ in modules if time.monotonic() < deadline])
        for tiles, module in zip(others, modules):
            if time.monotonic() >= deadline:
                cut_at = budget
                break
            if (binary := next(binaries)) and binary.fits(launch.setting.target):
                times.append((trial.seconds(module, binary), tiles))
    right = [(seconds, tiles) for seconds, tiles in times if seconds is not None]
    seconds, tiles = min(right, key=lambda timed: timed[0])
    return Choice(tiles, seconds, cublas_seconds, len(right), cut_at)


def _pruned(candidates: Sequence[Tiles]) -> list[Tiles]:
    counts: Counter[tuple[int, ...]] = Counter()
    kept = []
    for tiles in candidates:
        counts[shape := tuple(tiles.blocks.values())] += 1
        kept += [tiles] * (counts[shape] <= MOST_OF_ONE_SHAPE)
    return kept[:MOST_CANDIDATES]


class _Trial:
    """Values are compared on a few multiples of 1/4, whose sums are exact in any order.

    Times are taken on normal draws, since a chip runs faster on data with few bits.
    """

    def __init__(self, alone: Alone, chip: Chip, sizes: Mapping[str, int]) -> None:
        self._chip, self._sizes = chip, sizes
        self._generator = torch.Generator(chip.device).manual_seed(0)
        layouts = list(zip(alone.program.inputs, concrete(alone.strides, sizes)))
        self._exact = [self._drawn(*layout, is_exact=True) for layout in layouts]
        self._normal = [self._drawn(*layout, is_exact=False) for layout in layouts]
        self._expected: list[torch.Tensor] | None = None
        self._writes = any(node.op.effect for node in alone.program)

    def seconds(self, module: Module, binary: Binary | None = None) -> float | None:
        """None if the module computes other values than the first one did."""
        run = self._chip.load(module, {module.launches[0]: binary} if binary else {})
        call = functools.partial(self._call, run)
        results = call(list(map(copied, self._exact)) if self._writes else self._exact)
        self._expected = self._expected or results
        if not all(map(_agree, results, self._expected)):
            return None
        return self._chip.seconds(lambda: call(self._normal))

    def _call(
        self, run: Callable[..., list[torch.Tensor]], inputs: list[Any]
    ) -> list[torch.Tensor]:
        return run(inputs.copy(), self._sizes, self._chip.device, self._chip.stream(), ())

    def _drawn(self, value: Value, strides: Sequence[int], is_exact: bool) -> Any:
        if value.weak:
            return 1
        shape = concrete(value.shape, self._sizes)
        return random_tensor(shape, strides, value.dtype, self._generator, is_exact)


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if torch.equal(got, expected) or not got.dtype.is_floating_point:
        return torch.equal(got, expected)
    unit = 4 * max(torch.finfo(got.dtype).eps, 1e-4)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(got, expected, rtol=unit, atol=unit * scale, equal_nan=True)
