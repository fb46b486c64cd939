"""An attention kernel's loop over its keys, which skips the blocks that a mask rules out.

A program first classifies all its blocks at once, one in each lane. Neighbouring blocks of the same
class make a *run*, and each run is one plain loop, which Triton can pipeline.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term
from triweld.codegen_triton.emit.writer import indented
from triweld.fusion.attention.block_mask import LOW_ROW_MAX, ruled_out
from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.nodes import Value
from triweld.graph.symbolic.indexing import next_power_of_two


@contextlib.contextmanager
def loop_over_keys(emitter: Emitter, nest: AttentionNest, row_max: Term | None) -> Iterator[None]:
    """If a row has seen only masked scores, its program visits the skipped blocks after all.

    Eager's softmax of such a row is uniform or NaN, so every key counts.
    """
    writer, is_out = emitter.writer, ruled_out(nest)
    if is_out is None:
        with writer.loop("j"):
            yield
        return
    lanes = _number_the_runs(emitter, is_out, row_max is not None)
    with writer.loop_body(["j", "j_down"]) as lines:
        for name in ("j", "j_down"):
            writer.start_variable(name, "start")
        yield
    # No position is carried from run to run. Before 3.8, Triton drops a carried value that only an
    # inner loop's bounds read.
    run = [
        f"begin = tl.min(tl.where(run_of == run + 1, block, {lanes}))",
        "end = tl.max(tl.where(run_of == run + 1, block, 0)) + 1",
    ]
    if row_max is not None:
        masks = [f"({row_max.code} < {LOW_ROW_MAX})", *(x.code for x in writer.loop_masks("m"))]
        run.append(f"has_low_rows = tl.max(tl.where({' & '.join(masks)}, 1, 0)) != 0")
        run.append("end = tl.where((run < live_runs) | has_low_rows, end, begin)")
    run += ["for start in range(begin * J_BLOCK, end * J_BLOCK, J_BLOCK):", *indented(lines)]
    # A `while` would do, but Triton cannot always carry tiles through one.
    count = "tl.max(run_of)" if row_max else "live_runs"
    writer.lines += [f"for run in range(0, {count}):", *indented(run)]


def _number_the_runs(emitter: Emitter, is_out: Value, numbers_skipped_runs: bool) -> int:
    """Define `run_of`, which counts from 1, with the live runs first. Gives its length."""
    writer, schedule = emitter.writer, emitter.writer.schedule
    rows, keys = (writer.index(writer.extents[name]).code for name in "mj")
    narrowest = min(config.blocks["j"] for config in (schedule.candidates[0], schedule.config))
    blocks = math.ceil(schedule.specialisation.largest(writer.extents["j"]) / narrowest)
    lanes = max(next_power_of_two(blocks), GpuTarget.warp_size)
    writer.lines += [
        f"block = tl.arange(0, {lanes})" + writer.to_index_type,
        "m_first, j_first = tile_m * M_BLOCK, block * J_BLOCK",
        f"m_last = tl.minimum(m_first + M_BLOCK, {rows}) - 1",
        f"j_last = tl.minimum(j_first + J_BLOCK, {keys}) - 1",
    ]
    is_ruled_out = emitter.value(is_out, ()).code
    writer.lines += [
        "# A block is live (0), ruled out by the mask (1), or past the last key (2).",
        f"kind = tl.where(j_first < {keys}, tl.where({is_ruled_out}, 1, 0), 2)",
        "starts_run = (block == 0) | (kind != tl.gather(kind, tl.maximum(block - 1, 0), 0))",
        "starts_live = tl.where(starts_run & (kind == 0), 1, 0)",
        "live_runs = tl.sum(starts_live)",
        "run_of = tl.where(kind == 0, tl.cumsum(starts_live), 0)",
    ]
    if numbers_skipped_runs:
        writer.lines += [
            "starts_out = tl.where(starts_run & (kind == 1), 1, 0)",
            "run_of = tl.where(kind == 1, live_runs + tl.cumsum(starts_out), run_of)",
        ]
    return lanes
