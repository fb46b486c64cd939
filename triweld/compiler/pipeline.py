"""The passes, in their order."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from triweld.compiler.engines import Engine, chip_of
from triweld.compiler.executable import Executable, engine_for
from triweld.compiler.hints import Hints
from triweld.compiler.options import Options
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import write
from triweld.graph.passes.base import Pass, find_passes
from triweld.graph.passes.manager import PassManager, PassRecord
from triweld.graph.program import Program
from triweld.runtime.autotune.convolutions import convolution_times
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags

SIMPLIFY = (
    "simplify",
    "decompose",
    "dce",
    "remove_identity",
    "simplify",
    "cse",
    "fold_transposes",
    "fold_constants",  # any earlier, it would hide that a fill and its transpose are one operand
    "cse",
    "accumulate_products",
)
GROUP = (
    "scatter_writes",
    "narrow_operands",
    "fuse_attention",
    "drop_hints",
    "split_keys",
    "lay_out_attention",
    "lower_convolutions",
    "widen_variances",
    "order_scatters",
    "lay_out_operands",
    "split_products",
    "unpack_operands",
    "unroll_reductions",
    "reduce_in_parts",
    "split_reductions",
    "cluster",
    "bundle_small_kernels",
    "bundle_gemms",
)


class Pipeline:
    """Runs the passes under one set of options, and keeps what each did."""

    def __init__(self, options: Options, keep_records: bool = False) -> None:
        self.options, self.keep_records = options, keep_records
        self.records: list[PassRecord] = []
        added = find_passes(options.passes)
        self._first = [each for each in added if not each.on_groups]
        on_groups = [each for each in added if each.on_groups]
        self._last: list[str | Pass] = [*on_groups, "specify_kernels"] if on_groups else []

    def simplify(self, program: Program) -> Program:
        program, _ = self._run([*self._first, *SIMPLIFY], program, {})
        for node in filter(is_fallback, program):
            self.allow_fallback(display_name(node), node.line)
        return program

    def group(
        self,
        program: Program,
        sizes: Mapping[str, int],
        device: torch.device,
        strides: Mapping[Value, tuple[int, ...]] | None = None,
        flags: Flags | None = None,
    ) -> Executable:
        """`sizes`, the inputs' `strides` and torch's `flags` are hints: the result runs at any."""
        options = self.options
        passes = [*GROUP, *self._last] if program.nodes else []
        timer = functools.partial(self._convolution_times, device)

        def run(hints: Hints) -> tuple[Program, list[PassRecord]]:
            model = TimeModel(self.target_for(device), hints.sizes, hints.flags.tf32)
            settings = FusionSettings(
                model,
                options.fuse,
                hints.strides,
                options.gemm,
                options.convolution,
                timer,
                options.attention,
                hints.flags,
            )
            return self._run(passes, program, settings.by_name())

        first = Hints(dict(sizes), strides or {}, flags or Flags.now())
        grouped, records = run(first)
        remarks = {origin: text for record in records for origin, text in record.remarks.items()}
        return Executable(
            grouped,
            target=options.target,
            gpu_tiles=options.gpu_tiles,
            tuning_budget=options.tuning_budget,
            uses_graphs=options.uses_graphs,
            remarks=remarks,
            engine=options.engine,
            gemm=options.gemm,
            regroup=lambda call: grouped if first.suit(call, grouped) else run(call)[0],
        )

    def target_for(self, device: torch.device) -> Target:
        """What a program on that device is grouped for."""
        is_the_engines = self.options.target is None and device.type == "cpu"
        return self.engine_for(device).target if is_the_engines else self.options.target_for(device)

    def engine_for(self, device: torch.device) -> Engine:
        options = self.options
        return engine_for(device, options.engine, options.gpu_tiles, options.uses_graphs)

    def allow_fallback(self, name: str, line: object) -> None:
        if self.options.fallback == "error":
            where = f" at {line}" if line else ""
            hint = 'with fallback="allow" it runs in eager, and the rest is still fused'
            raise TriweldError(f"Triweld has no kernel for {name}{where}", hint=hint)

    def _convolution_times(
        self, device: torch.device, node: Node, settings: FusionSettings
    ) -> Sequence[float] | None:
        def compile_as(program: Program, strides: dict[Value, Any], way: str) -> Executable:
            plain = Options(target=self.options.target, convolution=way)
            return Pipeline(plain).group(program, {}, device, strides)

        may_time = self.options.tuning_budget is not None and device.type != "meta"
        chip = chip_of(self.engine_for(device), settings.model.target) if may_time else None
        return convolution_times(node, settings, chip, compile_as)

    def _run(
        self, passes: Sequence[str | Pass], program: Program, settings: Mapping[str, object]
    ) -> tuple[Program, list[PassRecord]]:
        debug, level = self.options.debug, self.options.level
        manager = PassManager(
            passes, level=level, print_after=debug, file=sys.stderr, settings=settings
        )
        program = manager.run(program)
        if self.keep_records:
            self.records += manager.records
        return program, manager.records


def is_fallback(node: Node) -> bool:
    return not (
        is_fusible(node) or node.op.library or node.op is write or body_of(node) is not None
    )
