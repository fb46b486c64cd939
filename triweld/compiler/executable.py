"""A simplified program, ready to run at any sizes and on inputs of any strides.

A call picks a plan by engine, by torch's flags, by the layout and alignment of each input, and by
each symbolic size's class: the power of two at or above it, and whether it is a multiple of 16. A
new plan is scheduled and generated anew, but shares the binaries of equal kernels. It is grouped
anew only under other flags, or if its sizes or layouts are far from those that guided grouping.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triweld.codegen_triton.host.module import Module
from triweld.codegen_triton.host.planning import plan_of
from triweld.compiler import engines
from triweld.compiler.choosing.chooser import Chooser
from triweld.compiler.grouping import Grouping, Passes, group
from triweld.compiler.hints import Hints
from triweld.compiler.layouts import Layout, Layouts, ranges_of
from triweld.compiler.plan_cache import cached_plan, program_key
from triweld.compiler.variants import Variant
from triweld.fusion.offers import Offers
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import ALIGNMENT, Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import dense_strides
from triweld.runtime.constants import Setup
from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.interpreter.checking import is_checked
from triweld.runtime.loader import HostFunction
from triweld.runtime.plan import Plan
from triweld.support.compat.of_eager import matcher_of, numeric_settings, with_its_data
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags

MOST_REMEMBERED_CALLS = 1024
MOST_VARIANTS = 128


class _Loaded(NamedTuple):
    guards: Plan
    function: Callable[[], HostFunction]
    setup: Setup | None


class _Call(NamedTuple):
    """How to run one kind of call, and how to know another of its kind."""

    run: HostFunction
    setup: Setup | None
    sizes: Mapping[str, int]
    gpu: Gpu | None
    context: Hashable  # False if a tensor is misaligned, so that it serves no other call
    matches: Callable[..., bool]


class Executable:
    """`hints` and `target` guide grouping. With `has_setup`, work on constants runs only once."""

    def __init__(
        self, source: Program, passes: Passes, hints: Hints, target: Target, has_setup: bool
    ) -> None:
        self.source, self.options, self._passes = source, passes.options, passes
        self._hints, self._target, self._has_setup = hints, target, has_setup
        self._first = functools.cache(lambda: self._group(hints, {}))
        self._key = functools.cache(lambda: program_key(source))
        self._variants: dict[Hashable, _Loaded] = {}
        self._layouts = Layouts(source.inputs)
        self._calls: dict[Hashable, _Call] = {}
        self._last: _Call | None = None
        self._is_tensor = [not value.weak for value in source.inputs]
        if passes.keep_records:
            self._first()

    @property
    def program(self) -> Program:
        """The source, as the estimates group it."""
        return self._first().program

    def __call__(
        self,
        arguments: list[Any],
        sizes: Mapping[str, int],
        device: torch.device,
        kept: dict[Hashable, Any] | None = None,
    ) -> list[torch.Tensor]:
        """Run, and empty `arguments`. `kept` holds the work on the constant inputs among them."""
        call = self._last = self._look_up(arguments, sizes, device)
        if call.gpu is not None and not call.gpu.is_current():
            with call.gpu.as_current():
                return self(arguments, sizes, device, kept)
        if call.setup is not None:
            arguments += call.setup.results(arguments, call.sizes, device, kept)
        return call.run(arguments, call.sizes, device)

    def _look_up(
        self, arguments: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> _Call:
        """The call of this kind, which has passed its plan's guards. Most are like the last."""
        on_a_cpu = device.type == "cpu" and (is_checked(), torch.get_num_threads())
        # A CUDA graph holds the libraries' settings too, and each kind of call has its own graphs.
        context = device, numeric_settings(), on_a_cpu, *sizes.items()
        tensors, last = list(itertools.compress(arguments, self._is_tensor)), self._last
        if last and last.context == context and last.matches(*tensors):
            addresses = list(map(torch.Tensor.data_ptr, tensors))
            if math.gcd(*addresses) % ALIGNMENT == 0 and 0 not in addresses:
                return last
        key = context, *map(_facts_of, tensors)
        if (found := self._calls.get(key)) is None:
            if len(self._calls) >= MOST_REMEMBERED_CALLS:
                self._calls.clear()
            gpu = engines.gpu_of(device)
            with gpu.as_current() if gpu else contextlib.nullcontext():
                loaded, sizes = self._prepare(arguments, sizes, device)
            if objection := loaded.guards.objection(arguments, sizes, device):
                raise TriweldError(objection)
            run = loaded.function()
            if any(x.numel() and not x.data_ptr() for x in tensors):
                run = functools.partial(_with_their_data, run)
            is_aligned = all(x.data_ptr() % ALIGNMENT == 0 for x in tensors)
            found = _Call(
                run, loaded.setup, sizes, gpu, is_aligned and context, matcher_of(tensors)
            )
            self._calls[key] = found
        return found

    def module(
        self, strides: Sequence[Sequence[int]], sizes: Mapping[str, int], target: str | Target
    ) -> tuple[Module, dict[str, int]]:
        """What `target` would run for such a call, and with which sizes. Nothing is timed."""
        layout, sizes = Layouts(self.source.inputs).of(strides, sizes)
        known = Specialisation(find_target(target), ranges_of(sizes, layout), Flags.now())
        chooser = Chooser(self.options, known.target, known.flags)
        return self.variant(layout, sizes, known).module(chooser), sizes

    def variant(self, layout: Layout, sizes: Mapping[str, int], known: Specialisation) -> Variant:
        grouped = functools.partial(self.grouped, self._call(layout, sizes, known))
        return Variant(grouped, layout.strides, known, layout.misaligned, self.options)

    def grouped(self, call: Hints | None, answers: Mapping[Hashable, str]) -> Grouping:
        """The source, grouped by the first hints if they suit the call."""
        if call is not None and not self._hints.suit(call, self.source):
            return self._group(call, answers)
        return self._group(self._hints, answers) if answers else self._first()

    def _call(self, layout: Layout, sizes: Mapping[str, int], known: Specialisation) -> Hints:
        strides: dict[Value, Any] = dict(zip(self.source.inputs, concrete(layout.strides, sizes)))
        return Hints({name: sizes[name] for name in self.source.symbols}, strides, known.flags)

    def _group(self, hints: Hints, answers: Mapping[Hashable, str]) -> Grouping:
        options, model = self.options, TimeModel(self._target, hints.sizes, hints.flags.tf32)
        chosen = {
            name: getattr(options, name) for name in ("fuse", "gemm", "convolution", "attention")
        }
        settings = FusionSettings(
            model, strides=hints.strides, offers=Offers(answers), flags=hints.flags, **chosen
        )
        return group(self.source, settings, self._passes, self._has_setup)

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
        ranges, flags = ranges_of(sizes, layout), Flags.now()
        key = engine, layout, frozenset(ranges.items()), flags
        if (found := self._variants.pop(key, None)) is None:
            target = find_target(self.options.target or engine.target)
            found = self._load(engine, layout, sizes, Specialisation(target, ranges, flags))
        self._variants[key] = found  # the one that was wanted last comes last
        if len(self._variants) > MOST_VARIANTS:
            self._variants.pop(next(iter(self._variants)), None)
            self._calls.clear()  # some of them hold it
        return found, sizes

    def _load(
        self,
        engine: engines.Engine,
        layout: Layout,
        sizes: Mapping[str, int],
        known: Specialisation,
    ) -> _Loaded:
        known = engine.adapted(known)
        chip, is_first = engine.chip_for(known.target), not self._variants
        chooser = Chooser(self.options, known.target, known.flags, sizes, chip, is_first)
        variant = self.variant(layout, sizes, known)
        variant = dataclasses.replace(variant, checks_the_fit=bool(chip) and known.may_use_ptx)

        def planned() -> Plan:
            return plan_of(variant.module(chooser))

        # An interpreter's user may be debugging a pass, and so may one who prints or adds passes.
        is_plain = chip and not (
            self.options.passes or self.options.debug or self._passes.keep_records
        )
        if is_plain and (key := self._key()):
            call = self._call(layout, sizes, known)
            hints = self._hints if self._hints.suit(call, self.source) else call
            misaligned = [x in layout.misaligned for x in self.source.inputs]
            settings = (
                self.options,
                self._target,
                self._has_setup,
                is_first,
                hints.by_position(self.source),
            )
            plan = cached_plan((key, layout.strides, misaligned, known, settings), chooser, planned)
        else:
            plan = planned()
        function = engine.load(dataclasses.replace(plan, binaries=chooser.binaries))
        setup = None if plan.setup is None else Setup(plan, engine.load(plan.setup))
        return _Loaded(dataclasses.replace(plan, kernels=(), steps=()), function, setup)


def _facts_of(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return None
    address = x.data_ptr()
    return x.dtype, x.shape, x.stride(), x.device, address % ALIGNMENT == 0, address == 0


def _with_their_data(run: HostFunction, arguments: list[Any], *where: Any) -> list[torch.Tensor]:
    """Autograd can hand out zeros that have no storage. Any other such tensor has been freed."""
    arguments[:] = map(with_its_data, arguments)
    if any(torch.is_tensor(x) and x.numel() and not x.data_ptr() for x in arguments):
        raise TriweldError("a kernel's input has no memory: its storage was resized to nothing")
    return run(arguments, *where)
