"""Grouped GEMM kernels. Each program finds its own group, so the host never waits for the ends.

A GPU goes on for a while after a failed assert, so bad ends are also clamped.
"""

from __future__ import annotations

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, triton_type
from triweld.codegen_triton.emit.writer import Step, Writer
from triweld.codegen_triton.kernels.gemm import emit_products
from triweld.codegen_triton.kernels.tiled import locate_tile, place_tile
from triweld.fusion.loops.gemm import GroupedGemmNest
from triweld.fusion.schedule.grouped_gemm import GroupedGemmScheduler
from triweld.graph.ops.grouped_matmul import bad_ends
from triweld.graph.symbolic.indexing import next_power_of_two


def emit_grouped_gemm(writer: Writer, nest: GroupedGemmNest) -> None:
    def unless_idle(step: Step) -> None:
        writer.blocks("k", f"0, tl.where(is_idle, 0, {writer.end(writer.extents['k'])})", step)

    scheduler = writer.schedule.scheduler
    assert isinstance(scheduler, GroupedGemmScheduler)
    spare = writer.index(scheduler.spare_row_tiles).code
    writer.write(f"tiles_m = {writer.count_blocks('m')} + {spare}")
    writer.write(f"tiles_n = {writer.count_blocks('n')}")
    if nest.grouped_loop == "m":
        _locate_in_a_group_of_rows(writer, nest)
        emit_products(writer, nest, unless_idle)
        return
    locate_tile(writer, writer.program_id)
    writer.write(f"group = tl.cast({writer.index(nest.counter('b')).code}, tl.int32)")
    _define_spans(writer, nest, "group")
    emit_products(writer, nest, lambda step: writer.blocks("k", "begin, end", step, end="end"))


def _locate_in_a_group_of_rows(writer: Writer, nest: GroupedGemmNest) -> None:
    """Find this tile's group, with a lane for each and one for the rows beyond the last."""
    (groups,) = nest.ends.shape
    lanes = next_power_of_two(writer.schedule.specialisation.largest(groups) + 1)
    place_tile(writer, writer.program_id)
    writer.write(f"groups = tl.arange(0, {lanes})")
    _define_spans(writer, nest, "groups")
    rows, count = (writer.index(size).code for size in (nest.extents["m"], groups))
    writer.write_all(
        "tiles = (end - begin + M_BLOCK - 1) // M_BLOCK",
        "earlier = tile_m - (tl.cumsum(tiles) - tiles)  # how many tiles of each come before this",
        "is_here = (earlier >= 0) & (earlier < tiles)",
        "m_first = tl.max(tl.where(is_here, begin + earlier * M_BLOCK, 0))",
        f"m_first = tl.minimum(tl.maximum(m_first, 0), {rows})",
        "m_end = tl.max(tl.where(is_here, end, 0))",
        f"group = tl.max(tl.where(is_here & (groups < {count}), groups, -1))",
        f"is_idle, group = group < 0, tl.maximum(group, 0){writer.to_index_type}",
    )
    writer.start_variable("m", "m_first", end="m_end")
    writer.start_variable("n", "tile_n * N_BLOCK")


def _define_spans(writer: Writer, nest: GroupedGemmNest, numbers: str) -> None:
    """Define `begin` and `end` for the groups of these numbers."""
    (groups,), extent, line = nest.ends.shape, nest.extents[nest.grouped_loop], nest.gemms[0].line
    length, count = (writer.index(size).code for size in (extent, groups))
    for name, number in (("begin", f"{numbers} - 1"), ("end", numbers)):
        nearest = f"tl.minimum(tl.maximum({number}, 0), {count} - 1){writer.to_index_type}"
        position = writer.as_index(Term(nearest, writer.index_dtype), groups, "i")
        loaded = Emitter(writer).value(nest.ends, (position,)).code
        inside = f"tl.where({number} < {count}, {loaded}.to(tl.int64), {length})"
        writer.write(f"{name} = tl.where({number} < 0, 0, {inside})")
    is_sound = Term(f"(begin >= 0) & (begin <= end) & (end <= {length})", torch.bool)
    writer.require(is_sound, bad_ends(extent) + (f" ({line})" if line else ""))
    narrowed = f".to({triton_type(writer.index_dtype)})"
    for name, least in (("begin", "0"), ("end", "begin")):
        writer.write(f"{name} = tl.minimum(tl.maximum({name}, {least}), {length}){narrowed}")
