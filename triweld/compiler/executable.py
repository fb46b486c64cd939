"""A simplified program, ready to run at any sizes and on inputs of any strides.

A call picks a plan by engine, by torch's flags, and by the layout and alignment of each input. With
symbolic sizes, the first call makes a general plan that serves the later ones too. Otherwise there
is a plan for each size class: the power of two at or above a size, and whether 16 divides it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from triweld.compiler import engines
from triweld.compiler.engines import Engine
from triweld.compiler.general import in_classes
from triweld.compiler.grouping import Passes
from triweld.compiler.hints import Hints
from triweld.compiler.layouts import Layout, Layouts, ranges_of
from triweld.compiler.planner import Planner
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import ALIGNMENT, Target
from triweld.graph.eager.evaluate import concrete
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import dense_strides
from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.guards import Guard, guard_of
from triweld.runtime.interpreter.checking import is_checked
from triweld.runtime.loader import HostFunction
from triweld.runtime.plan import Plan
from triweld.runtime.setup import Setup
from triweld.support.compat.of_eager import numeric_settings, with_its_data
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags
from triweld.support.progress import with_progress

MOST_REMEMBERED_CALLS = 1024
MOST_VARIANTS = 128


class _Loaded(NamedTuple):
    guards: Plan
    function: Callable[[], HostFunction]
    setup: Setup | None


class _Call(NamedTuple):
    """How to run one kind of call, and how to know another of its kind."""

    run: HostFunction
    guards: Plan
    setup: Setup | None
    sizes: Mapping[str, int]
    gpu: Gpu | None
    guard: Guard | None = None  # made when it comes again


class Executable(Planner):
    """Calls a program's plans, and makes each when it is first needed."""

    def __init__(
        self, source: Program, passes: Passes, hints: Hints, target: Target, has_setup: bool
    ) -> None:
        super().__init__(source, passes, hints, target, has_setup)
        self._general: list[tuple[Engine, _Loaded]] = []  # the narrowest first
        self._variants: dict[Hashable, _Loaded] = {}
        self._layouts = Layouts(source.inputs)
        self._calls: dict[Hashable, _Call] = {}
        self._last: dict[Hashable, _Call] = {}  # by sizes
        self._is_tensor = [not value.weak for value in source.inputs]

    def __call__(
        self,
        arguments: list[Any],
        sizes: Mapping[str, int],
        device: torch.device,
        kept: dict[Hashable, Any] | None = None,
    ) -> list[torch.Tensor]:
        """Run, and empty `arguments`. `kept` holds the work on the constant inputs among them."""
        call = self._last.get(key := tuple(sizes.items()) if sizes else ())
        if call is None or call.guard is None or not call.guard(arguments, device):
            call = self._last[key] = self._look_up(arguments, sizes, device, call)
        if call.gpu is not None and not call.gpu.is_current():
            with call.gpu.as_current():
                return self(arguments, sizes, device, kept)
        if call.setup is not None:
            results = call.setup.results(arguments, call.sizes, device, kept, not call.guard)
            if not results:  # the constants are new, and the guard has not checked them
                call = self._last[key] = self._look_up(arguments, sizes, device)
            if not results and call.setup is not None:
                results = call.setup.results(arguments, call.sizes, device, kept)
            arguments += results
        return call.run(arguments, call.sizes, device)

    def _look_up(
        self,
        arguments: list[Any],
        sizes: Mapping[str, int],
        device: torch.device,
        refused: _Call | None = None,
    ) -> _Call:
        """The call of this kind, which has passed its plan's guards. One may have `refused` it."""
        on_a_cpu = device.type == "cpu" and (is_checked(), torch.get_num_threads())
        # A CUDA graph holds the libraries' settings too, and each kind of call has its own graphs.
        context = device, numeric_settings(), on_a_cpu, *sizes.items()
        tensors = list(itertools.compress(arguments, self._is_tensor))
        key = context, *map(_facts_of, tensors)
        if (found := self._calls.get(key)) is None:
            if len(self._calls) >= MOST_REMEMBERED_CALLS:
                self._forget_calls()
            gpu = engines.gpu_of(device)
            with _as_current(gpu):
                loaded, sizes = self._prepare(arguments, sizes, device)
            if objection := loaded.guards.objection(arguments, sizes, device):
                raise TriweldError(objection)
            run = loaded.function()
            if any(x.numel() and not x.data_ptr() for x in tensors):
                run = functools.partial(_with_their_data, run)
            found = self._calls[key] = _Call(run, loaded.guards, loaded.setup, sizes, gpu)
        elif found.guard is None or found is refused:
            # A guard also tells apart what needs no other plan, such as the inference mode.
            is_native = on_a_cpu and found.guards.target == "cpu"
            settings = _of_a_cpu if is_native else _of_any_chip if on_a_cpu else numeric_settings
            unchecked = found.setup.own_inputs if found.setup else ()
            guard = guard_of(found.guards, arguments, device, settings, unchecked)
            found = self._calls[key] = found._replace(guard=guard)
        return found

    def _forget_calls(self) -> None:
        self._calls, self._last = {}, {}

    def prepare(self, ranges: Mapping[str, range], device: torch.device) -> None:
        """Compile now a plan for each size class within these ranges, for dense inputs."""
        engine, gpu = engines.engine_for(device, self.options), engines.gpu_of(device)
        boxes = list(itertools.product(*map(in_classes, ranges.values())))
        for box in with_progress(boxes, "preparing", len(boxes)):
            declared = dict(zip(ranges, box))
            sizes = {name: allowed[-1] for name, allowed in declared.items()}
            strides = [concrete(dense_strides(x.shape), sizes) for x in self.source.inputs]
            layout, sizes = self._layouts.of(strides, sizes)
            with _as_current(gpu):
                self._general.insert(0, (engine, self._load(engine, layout, sizes, declared)))
        self._forget_calls()

    def anticipate(self, device: torch.device) -> None:
        """Compile now what a first call would, if it has the sizes and strides of the hints."""
        sizes = {name: self.hints.sizes[name] for name in sorted(self.source.symbols)}
        stand_ins = {
            x: torch.empty_strided(concrete(x.shape, sizes), strides, dtype=x.dtype, device="meta")
            for x, strides in self.hints.strides.items()
        }
        with _as_current(engines.gpu_of(device)):
            self._prepare(list(map(stand_ins.get, self.source.inputs)), sizes, device)

    def _prepare(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> tuple[_Loaded, dict[str, int]]:
        if device.type not in ("cpu", "cuda"):
            hint = "tw.explain plans a program from meta tensors" if device.type == "meta" else None
            raise TriweldError(f"Triweld runs on cuda and cpu tensors, not on {device}", hint=hint)
        inputs = self.source.inputs
        tensors = {  # the guards refuse any other
            value: x
            for value, x in zip(inputs, arguments, strict=True)
            if torch.is_tensor(x) and not value.weak and x.shape == concrete(value.shape, sizes)
        }
        strides = [
            tensors[x].stride() if x in tensors else concrete(dense_strides(x.shape), sizes)
            for x in inputs
        ]
        misaligned = frozenset(value for value, x in tensors.items() if x.data_ptr() % ALIGNMENT)
        layout, sizes = self._layouts.of(strides, sizes, misaligned)
        engine = engines.engine_for(device, self.options)
        key = engine, layout, frozenset(ranges_of(sizes, layout).items()), Flags.now()
        if key not in self._variants:
            for own, each in self._general:
                if own == engine and not each.guards.objection(arguments, sizes, device):
                    return each, sizes
        if (found := self._variants.pop(key, None)) is None:
            target = find_target(self.options.target or engine.target)
            if self.may_generalise(sizes) and engine.chip_for(target) is not None:
                if target.keeps_its_first_class and not self._variants:
                    found = self._load(engine, layout, sizes)
                general = self._load(engine, layout, sizes, self.hints.ranges)
                self._general = [*self._general[-MOST_VARIANTS:], (engine, general)]
                if found is None and not general.guards.objection(arguments, sizes, device):
                    return general, sizes
            found = found or self._load(engine, layout, sizes)
        self._variants[key] = found  # the one that was wanted last comes last
        if len(self._variants) > MOST_VARIANTS:
            self._variants.pop(next(iter(self._variants)), None)
            self._forget_calls()  # some of them hold it
        return found, sizes

    def _load(
        self,
        engine: Engine,
        layout: Layout,
        sizes: Mapping[str, int],
        declared: Mapping[str, range] | None = None,
    ) -> _Loaded:
        is_prepared = declared is not None and declared is not self.hints.ranges
        is_first = is_prepared or not (self._variants or self._general)
        plan = self.plan(engine, layout, sizes, is_first, declared)
        function = engine.load(plan)
        setup = None if plan.setup is None else Setup(plan, engine.load(plan.setup))
        return _Loaded(
            dataclasses.replace(plan, kernels=(), steps=(), binaries={}), function, setup
        )


def _as_current(gpu: Gpu | None) -> contextlib.AbstractContextManager[Any]:
    return gpu.as_current() if gpu else contextlib.nullcontext()


def _of_a_cpu() -> Hashable:
    """The settings that a plan for a CPU depends on."""
    return is_checked(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


def _of_any_chip() -> Hashable:
    """Those of a GPU's plan, if it is run on a CPU."""
    return _of_a_cpu(), numeric_settings()


def _facts_of(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return None
    address, strides = x.data_ptr(), x.is_contiguous() or x.stride()
    return x.dtype, x.shape, strides, x.device, address % ALIGNMENT == 0, address == 0


def _with_their_data(run: HostFunction, arguments: list[Any], *where: Any) -> list[torch.Tensor]:
    """Autograd can hand out zeros that have no storage. Any other such tensor has been freed."""
    arguments[:] = map(with_its_data, arguments)
    if any(torch.is_tensor(x) and x.numel() and not x.data_ptr() for x in arguments):
        raise TriweldError("a kernel's input has no memory: its storage was resized to nothing")
    return run(arguments, *where)
