"""Running the passes that turn a simplified program into kernels."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from triweld.compiler.options import Options
from triweld.fusion.memory.layout import strides_of
from triweld.fusion.offers import Offer, Offers
from triweld.fusion.settings import FusionSettings
from triweld.graph.passes.base import Pass, Remarks, find_passes
from triweld.graph.passes.folding import split_constant_work
from triweld.graph.passes.manager import PassManager, PassRecord
from triweld.graph.program import Program

LAY_OUT = (
    "scatter_writes",
    "group_recurrences",
    "narrow_operands",
    "fuse_attention",
    "drop_hints",
    "split_keys",
    "lay_out_attention",
    "lower_convolutions",
    "widen_variances",
    "chunk_heads",
    "order_scatters",
    "lower_sorts",
    "multiply_in_planes",
    "lay_out_operands",
)
GROUP = (
    "split_products",
    "unpack_operands",
    "unroll_reductions",
    "reduce_in_parts",
    "split_reductions",
    "split_scatters",
    "cluster",
    "sum_while_concatenating",
    "chain_convolutions",
    "bundle_small_kernels",
    "bundle_gemms",
    "absorb_neighbours",
)


class Passes:
    """Runs passes under one set of options. With `keep_records`, `records` has what each did."""

    def __init__(self, options: Options, keep_records: bool = False) -> None:
        self.options, self.keep_records = options, keep_records
        self.records: list[PassRecord] = []

    def run(
        self, passes: Sequence[str | Pass], program: Program, settings: Mapping[str, object]
    ) -> tuple[Program, Remarks]:
        debug, level = self.options.debug, self.options.level
        manager = PassManager(
            passes, level=level, print_after=debug, file=sys.stderr, settings=settings
        )
        program = manager.run(program)
        self.records += manager.records * self.keep_records
        return program, {key: text for x in manager.records for key, text in x.remarks.items()}


class Grouping(NamedTuple):
    """The results of `setup`, the work on constants, are the last inputs of `program`."""

    program: Program
    setup: Program | None
    offers: Sequence[Offer]
    remarks: Remarks


def group(
    program: Program, settings: FusionSettings, passes: Passes, has_setup: bool = False
) -> Grouping:
    """With `has_setup`, work on constants is split off once their layouts are known."""
    if not program.nodes:
        return Grouping(program, None, (), {})
    added = [each for each in find_passes(passes.options.passes) if each.on_groups]
    later: list[str | Pass] = [*GROUP, *added, *["specify_kernels"] * bool(added)]
    setup = None
    early = ["fold_batch_norms", *LAY_OUT, "pack_weights"] if has_setup else LAY_OUT
    program, remarks = passes.run(early, program, settings.by_name() | {"has_setup": has_setup})
    if has_setup:
        once, program = split_constant_work(program)
        if once.outputs:
            own = dataclasses.replace(settings, offers=Offers())
            setup, _ = passes.run(later, once, own.by_name())
            cached = zip(program.inputs[-len(once.outputs) :], map(strides_of, once.outputs))
            settings = dataclasses.replace(settings, strides={**settings.strides, **dict(cached)})
    program, more = passes.run(later, program, settings.by_name())
    return Grouping(program, setup, settings.offers.made, remarks | more)
