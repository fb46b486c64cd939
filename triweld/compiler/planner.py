"""Making the plans of one simplified program.

A plan for a size class is scheduled and generated anew, but shares the binaries of equal kernels.
It is grouped anew only under other flags, or if its sizes or layouts are far from the first hints.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from triweld.codegen_triton.host.module import Module
from triweld.codegen_triton.host.planning import plan_of
from triweld.compiler.choosing.chooser import Chooser
from triweld.compiler.engines import Engine
from triweld.compiler.general import general_ranges
from triweld.compiler.grouping import Grouping, Passes, group
from triweld.compiler.hints import Hints
from triweld.compiler.layouts import Layout, Layouts, ranges_of
from triweld.compiler.plan_cache import cached_plan, program_key
from triweld.compiler.variants import Variant
from triweld.fusion.offers import Offers
from triweld.fusion.schedule.specialisation import Specialisation
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.lookup import find_target
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import UNKNOWN_SIZE, TimeModel
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.runtime.plan import Plan
from triweld.support.flags import Flags


class Planner:
    """`hints` and `target` guide grouping. With `has_setup`, work on constants runs only once."""

    def __init__(
        self, source: Program, passes: Passes, hints: Hints, target: Target, has_setup: bool
    ) -> None:
        self.source, self.options, self._passes = source, passes.options, passes
        self.hints, self._target, self._has_setup = hints, target, has_setup
        if passes.keep_records:
            self.grouped(None, {})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no plans yet, but knows their key in the disk cache."""
        given = self.source, Passes(self.options), self.hints, self._target, self._has_setup
        return type(self), given, {"_key": self._key}

    @property
    def program(self) -> Program:
        """The source, as the estimates group it."""
        return self._first.program

    def module(
        self, strides: Sequence[Sequence[int]], sizes: Mapping[str, int], target: str | Target
    ) -> tuple[Module, dict[str, int]]:
        """What `target` would run for such a first call, and with which sizes. Nothing is timed."""
        layout, sizes = Layouts(self.source.inputs).of(strides, sizes)
        known = Specialisation(find_target(target), ranges_of(sizes, layout), Flags.now())
        is_general = self.may_generalise(sizes) and not known.target.keeps_its_first_class
        variant = self._variant(layout, sizes, known, self.hints.ranges if is_general else None)
        return variant.module(Chooser(self.options, known.target, known.flags)), sizes

    def plan(
        self,
        engine: Engine,
        layout: Layout,
        sizes: Mapping[str, int],
        is_first: bool,
        declared: Mapping[str, range] | None = None,
    ) -> Plan:
        """The plan for the class of these sizes, or with `declared` ranges a general one."""
        options, target = self.options, find_target(self.options.target or engine.target)
        known = engine.adapted(Specialisation(target, ranges_of(sizes, layout), Flags.now()))
        chip = engine.chip_for(known.target)
        chooser = Chooser(options, known.target, known.flags, sizes, chip, is_first)

        def planned() -> Plan:
            variant = self._variant(layout, sizes, known, declared)
            fitted = dataclasses.replace(variant, checks_the_fit=bool(chip) and known.may_use_ptx)
            return plan_of(fitted.module(chooser))

        # An interpreter's user may be debugging a pass, and so may one who prints or adds passes.
        is_watched = options.passes or options.debug or self._passes.keep_records
        if chip is None or is_watched or self._key is None:
            plan = planned()
        else:
            call = self._call(layout, sizes, known.flags)
            hints = self.hints if self.hints.suit(call, self.source) else call
            misaligned = [x in layout.misaligned for x in self.source.inputs]
            facts = self._key, layout.strides, misaligned, known, hints.by_position(self.source)
            settings = options, self._target, self._has_setup, is_first, declared
            plan = cached_plan((facts, settings), chooser, planned)
        return dataclasses.replace(plan, binaries=chooser.binaries)

    def may_generalise(self, sizes: Mapping[str, int]) -> bool:
        """Whether a general plan is wanted, and could serve these sizes."""
        return bool(sizes) and all(sizes.values()) and not self.options.specialises

    def grouped(self, call: Hints | None, answers: Mapping[Hashable, str]) -> Grouping:
        """The source, grouped by the first hints if they suit the call."""
        if call is not None and not self.hints.suit(call, self.source):
            return self._group(call, answers)
        return self._group(self.hints, answers) if answers else self._first

    @functools.cached_property
    def _first(self) -> Grouping:
        return self._group(self.hints, {})

    @functools.cached_property
    def _key(self) -> str | None:
        return program_key(self.source)

    def _variant(
        self,
        layout: Layout,
        sizes: Mapping[str, int],
        known: Specialisation,
        declared: Mapping[str, range] | None,
    ) -> Variant:
        call = self._call(layout, sizes, known.flags)
        if declared is None:
            grouped: Any = functools.partial(self.grouped, call)
            return Variant(grouped, layout.strides, known, layout.misaligned, self.options)
        grouping = self.grouped(call, {})
        ranges = general_ranges(grouping.program, sizes, layout, declared)
        if known.target.keeps_its_first_class:  # so this one is for larger calls, and splits less
            large = {
                name: min(max(n, UNKNOWN_SIZE), ranges[name][1]) for name, n in call.sizes.items()
            }
            grouping = self.grouped(dataclasses.replace(call, sizes=large), {})
            ranges = general_ranges(grouping.program, sizes, layout, declared)
        likely = {name: min(high, ranges[name][1]) for name, (_, high) in known.ranges.items()}
        known = dataclasses.replace(known, ranges=ranges, likely_sizes=likely)
        return Variant(lambda _: grouping, layout.strides, known, layout.misaligned, self.options)

    def _call(self, layout: Layout, sizes: Mapping[str, int], flags: Flags) -> Hints:
        strides: dict[Value, Any] = dict(zip(self.source.inputs, concrete(layout.strides, sizes)))
        return Hints({name: sizes[name] for name in self.source.symbols}, strides, flags)

    def _group(self, hints: Hints, answers: Mapping[Hashable, str]) -> Grouping:
        model = TimeModel(self._target, hints.sizes, hints.flags.tf32)
        names = "fuse", "gemm", "convolution", "attention"
        chosen = {name: getattr(self.options, name) for name in names}
        settings = FusionSettings(
            model, strides=hints.strides, offers=Offers(answers), flags=hints.flags, **chosen
        )
        return group(self.source, settings, self._passes, self._has_setup)
