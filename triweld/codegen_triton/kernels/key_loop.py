"""An attention kernel's walk over its keys, which passes by the blocks that a mask rules out.

Blocks that are next to each other make a run, and each run is one plain loop that Triton pipelines.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term
from triweld.codegen_triton.emit.writer import indented
from triweld.fusion.attention.block_mask import LOW_PEAK, ruled_out
from triweld.fusion.attention.legality import Form
from triweld.fusion.schedule.config import power_of_two_above

FEWEST_LANES = 32


@contextlib.contextmanager
def walk_keys(emitter: Emitter, form: Form, peak: Term | None) -> Iterator[None]:
    """With a running `peak`, a program whose rows saw no real score goes back for the rest."""
    writer, is_out = emitter.writer, ruled_out(form)
    if is_out is None:
        with writer.loop("j"):
            yield
        return
    schedule = writer.schedule
    rows, keys = (writer.index(writer.extents[name]).code for name in "mj")
    narrowest = min(tiles.blocks["j"] for tiles in (schedule.candidates[0], schedule.tiles))
    blocks = -(-schedule.setting.largest(writer.extents["j"]) // narrowest)
    lanes = max(power_of_two_above(blocks), FEWEST_LANES)
    writer.lines += [
        f"block = tl.arange(0, {lanes})" + ".to(tl.int64)" * schedule.is_wide,
        "m_first, j_first = tile_m * M_BLOCK, block * J_BLOCK",
        f"m_last = tl.minimum(m_first + M_BLOCK, {rows}) - 1",
        f"j_last = tl.minimum(j_first + J_BLOCK, {keys}) - 1",
    ]
    is_ruled_out = emitter.value(is_out, ()).code
    writer.lines += [
        "# The blocks that count come first, then those that are ruled out, then none.",
        f"kind = tl.where(j_first < {keys}, tl.where({is_ruled_out}, 1, 0), 2)",
        "starts_run = (block == 0) | (kind != tl.gather(kind, tl.maximum(block - 1, 0), 0))",
        "starts_live = tl.where(starts_run & (kind == 0), 1, 0)",
        "live_runs = tl.sum(starts_live)",
        "run_of = tl.where(kind == 0, tl.cumsum(starts_live), 0)",
    ]
    if peak is not None:
        writer.lines += [
            "starts_out = tl.where(starts_run & (kind == 1), 1, 0)",
            "run_of = tl.where(kind == 1, live_runs + tl.cumsum(starts_out), run_of)",
        ]
    with writer.repeating(["j", "j_down"]) as lines:
        for name in ("j", "j_down"):
            writer.start_variable(name, "start")
        yield
    # No position is carried from run to run. Before 3.8, Triton drops a carried value that only an
    # inner loop's bounds read.
    run = [
        f"begin = tl.min(tl.where(run_of == run + 1, block, {lanes}))",
        "end = tl.max(tl.where(run_of == run + 1, block, 0)) + 1",
    ]
    if peak is not None:
        masks = [f"({peak.code} < {LOW_PEAK})", *(x.code for x in writer.loop_masks("m"))]
        run.append(f"has_low_rows = tl.max(tl.where({' & '.join(masks)}, 1, 0)) != 0")
        run.append("end = tl.where((run < live_runs) | has_low_rows, end, begin)")
    run += ["for start in range(begin * J_BLOCK, end * J_BLOCK, J_BLOCK):", *indented(lines)]
    # A `while` would do, but Triton cannot always carry tiles through one.
    count = "tl.max(run_of)" if peak else "live_runs"
    writer.lines += [f"for run in range(0, {count}):", *indented(run)]
