"""Direct convolutions that loop over their window, with an accumulator for each row of a strip."""

from __future__ import annotations

from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.codegen_triton.emit.writer import COUNTER, Writer
from triweld.codegen_triton.kernels.tiled import TILE, emit_epilogue
from triweld.fusion.loops.tiled import WindowSumNest
from triweld.fusion.schedule.window_sum import WindowSumScheduler
from triweld.graph.ops.parts import look_through_padding
from triweld.graph.symbolic.expressions import product, variable
from triweld.graph.symbolic.indexing import Index, flatten, unflatten

_STRIPS = frozenset("m")


def emit_window_sum(writer: Writer, nest: WindowSumNest) -> None:
    """Sum each strip, and then run the epilogue for each row. Until then `m` counts strips."""
    scheduler = writer.schedule.scheduler
    assert isinstance(scheduler, WindowSumScheduler)
    result, height = nest.anchor.result, scheduler.strip_height
    batch, _, rows, *others = result.shape
    strips = batch, scheduler.strips, *others
    writer.resize("m", product(strips))
    writer.write(f"tiles_n = {writer.count_blocks('n')}")
    writer.start_variable("m", f"{writer.program_id} // tiles_n * M_BLOCK")
    writer.start_variable("n", f"{writer.program_id} % tiles_n * N_BLOCK")
    image, strip, *place = unflatten(variable("m", writer.extents["m"]), strips)
    top = strip * height
    if overlaps := scheduler.strips * height != rows:  # the last strip moves up, so its rows exist
        code = f"tl.minimum({writer.index(top).code}, {writer.index(rows - height).code})"
        top = writer.as_index(Term(code, writer.index_dtype, _STRIPS), rows - height + 1, "top")
    sums = _sum_over_the_window(writer, nest, (image, nest.counter("n"), top, *place), height)

    first = writer.index(flatten((image, top, *place), (batch, rows, *others))).code
    writer.write(f"first = {first} + m * 0")
    if is_masked := writer.is_masked("m"):
        writer.write(f"is_a_strip, repeated = m_mask, {writer.index(strip * height - top).code}")
    for row, total in enumerate(sums):
        mask = "is_a_strip" + f" & (repeated <= {row})" * overlaps if is_masked else ""
        writer.set_variable("m", f"first + {writer.index(row * product(others)).code}", mask)
        emit_epilogue(writer, {result: total})


def _sum_over_the_window(
    writer: Writer, nest: WindowSumNest, top: Index, height: int
) -> list[Term]:
    """A tile for each row of the strips. Rows that read the same element share its load."""
    reducer, dtype = Reducer(writer, "mn"), nest.anchor.result.dtype
    sums = [reducer.carried(row, constant(0, dtype), TILE) for row in range(height)]
    windows = nest.anchor.operands[0]
    skips_padding = writer.schedule.specialisation.runs_on_a_cpu  # as for an implicit GEMM
    with writer.steps(writer.index(nest.extents["g"]).code):
        for tap in range(nest.taps):
            for row, total in enumerate(sums):
                at = *top[:2], top[2] + row, *top[3:], nest.counter("g"), tap
                x, weight = (
                    writer.named(convert(reducer.value(operand, at), dtype)).code
                    for operand in nest.anchor.operands
                )
                code = f"tl.fma({x}, {weight}, {total.code})"
                if skips_padding and (inside := look_through_padding(windows, at).conditions):
                    mask = writer.all_of(list(map(writer.condition, inside)))
                    code = f"tl.where({mask.code}, {code}, {total.code})"
                writer.write(f"{total.code} = {code}", COUNTER)
    return sums
