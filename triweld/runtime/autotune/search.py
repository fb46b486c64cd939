"""Finding a kernel's config on the chip: the first that fits, or under max-autotune the fastest.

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

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.fusion.loops.gemm import GroupedGemmNest
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.schedule.config import KernelConfig
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.ops.views import view_base
from triweld.graph.program import inline
from triweld.graph.types import QUARTER_FLOATS
from triweld.runtime.autotune.choices import Choice
from triweld.runtime.autotune.library import library_alternative
from triweld.runtime.compilation import in_parallel
from triweld.runtime.cuda.binary import Binary, compile_launch
from triweld.runtime.loader import DirectFunction
from triweld.support.tensors import copied, random_tensor

MOST_CANDIDATES = 16
MOST_OF_ONE_SHAPE = 3  # configs with the same blocks, so that the search covers several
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
    schedule, target = launch.kernel.schedules[0], launch.specialisation.target
    if binary.fits(target):
        return None
    single, tried = SingleLaunch(launch), [(schedule.config, binary)]
    for config in _smaller(schedule.config, schedule.candidates):
        if (other := _candidate(compile_launch, single.launch_with(config))) is not None:
            tried.append((config, other))
            if other.fits(target):
                break
    config, _ = min(tried, key=lambda x: (bool(x[1].excess_over(target)), x[1].spill_bytes))
    return Choice(config)


def _candidate(compile: Callable[[Launch], Any], launch: Launch) -> Any:
    """A config that Triton cannot compile is one config fewer."""
    try:
        return compile(launch)
    except Exception as error:
        config = launch.kernel.schedules[0].config
        logging.getLogger("triweld").warning(
            "Triton failed on %s as %s: %s", launch.name, config, error
        )
        return None


def _smaller(config: KernelConfig, candidates: Sequence[KernelConfig]) -> list[KernelConfig]:
    """In the order of their estimates, the candidates that each give a thread fewer elements."""
    found: list[KernelConfig] = []
    most = config.elements_per_thread
    for other in candidates:
        if other.elements_per_thread < most or (not found and other != config):
            found.append(other)
            most = min(most, other.elements_per_thread)
    return found[:MOST_RETRIES]


def fastest(
    launch: Launch, start: KernelConfig, chip: Chip, sizes: Mapping[str, int], budget: float
) -> Choice:
    """`start` is known to fit. It is always timed, and says what the right values are."""
    deadline, single = time.monotonic() + budget, SingleLaunch(launch)
    trial = _Trial(single, chip, sizes)
    times = [(trial.seconds(single.module_with(start)), start)]
    library = library_alternative(launch)
    library_seconds = None
    if library is not None:
        outputs = inline(library, single.program.nodes[0].operands)
        library_seconds = trial.seconds(
            single.module(single.program.replace(nodes=(), outputs=outputs))
        )
    others = [
        config for config in _pruned(launch.kernel.schedules[0].candidates) if config != start
    ]
    modules, cut_at = list(map(single.module_with, others)), None
    compile = functools.partial(_candidate, chip.compile_launch)
    with in_parallel(compile, [module.launches[0] for module in modules]) as binaries:
        if chip.device.type == "cpu":  # compiling would disturb the times
            binaries = iter([next(binaries) for _ in modules if time.monotonic() < deadline])
        for config, module in zip(others, modules):
            if time.monotonic() >= deadline:
                cut_at = budget
                break
            if (binary := next(binaries)) and binary.fits(launch.specialisation.target):
                times.append((trial.seconds(module, binary), config))
    right = [(seconds, config) for seconds, config in times if seconds is not None]
    seconds, config = min(right, key=lambda timed: timed[0])
    return Choice(config, seconds, library_seconds, len(right), cut_at)


def _pruned(candidates: Sequence[KernelConfig]) -> list[KernelConfig]:
    counts: Counter[tuple[int, ...]] = Counter()
    kept = []
    for config in candidates:
        counts[shape := tuple(config.blocks.values())] += 1
        if counts[shape] <= MOST_OF_ONE_SHAPE:
            kept.append(config)
    return kept[:MOST_CANDIDATES]


class _Trial:
    """Values are compared on a few multiples of 1/4, whose sums are exact in any order.

    Times are taken on normal draws, since a chip runs faster on data with few bits.
    """

    def __init__(self, single: SingleLaunch, chip: Chip, sizes: Mapping[str, int]) -> None:
        self._chip, self._sizes = chip, sizes
        self._generator = torch.Generator(chip.device).manual_seed(0)
        layouts = list(zip(single.program.inputs, concrete(single.strides, sizes)))
        self._exact = [self._drawn(*layout, is_exact=True) for layout in layouts]
        self._normal = [self._drawn(*layout, is_exact=False) for layout in layouts]
        for position, ends in self._even_groups(single).items():
            self._exact[position].copy_(ends)
            self._normal[position].copy_(ends)
        self._expected: list[torch.Tensor] | None = None
        self._writes = any(node.op.effect for node in single.program)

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

    def _even_groups(self, single: SingleLaunch) -> dict[int, torch.Tensor]:
        """The ends of a grouped GEMM, by the input's position. Random ones would be an error."""
        kernel = single.program.nodes[0]
        if not isinstance(nest := nest_of(kernel), GroupedGemmNest):
            return {}
        ends = kernel.operands[kernel.attrs["body"].inputs.index(view_base(nest.ends))]
        length, count = concrete((nest.extents[nest.grouped_loop], ends.type.numel), self._sizes)
        even = torch.arange(1, count + 1) * length // count
        return {single.program.inputs.index(ends): even.view(concrete(ends.shape, self._sizes))}

    def _drawn(self, value: Value, strides: Sequence[int], is_exact: bool) -> Any:
        if value.weak:
            return 1
        shape = concrete(value.shape, self._sizes)
        return random_tensor(shape, strides, value.dtype, self._generator, is_exact)


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if got.dtype in QUARTER_FLOATS:  # torch can hardly compute with these
        return torch.allclose(
            got.float(), expected.float(), torch.finfo(got.dtype).eps, equal_nan=True
        )
    if torch.equal(got, expected) or not got.dtype.is_floating_point:
        return torch.equal(got, expected)
    unit = 4 * max(torch.finfo(got.dtype).eps, 1e-4)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(got, expected, rtol=unit, atol=unit * scale, equal_nan=True)
