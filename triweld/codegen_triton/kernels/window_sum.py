"""Direct convolutions that loop over their window, with an accumulator for each row of a strip."""

from __future__ import annotations

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import Term, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import Writer, indented
from triweld.codegen_triton.kernels.tiled import TILE
from triweld.fusion.loops.tiled import WindowSumNest
from triweld.fusion.schedule.window_sum import WindowSumScheduler
from triweld.graph.ops.parts import look_through_padding
from triweld.graph.symbolic.expressions import Size, product, variable
from triweld.graph.symbolic.indexing import Index, flatten, unflatten

_PIXEL, _IN_THE_LOOP = frozenset("m"), frozenset("g")


def emit_window_sum(emitter: Emitter, nest: WindowSumNest) -> None:
    """Until the epilogue, `m` counts strips and not pixels."""
    writer, scheduler = emitter.writer, emitter.writer.schedule.scheduler
    assert isinstance(scheduler, WindowSumScheduler)
    result, height = nest.anchor.result, scheduler.strip_height
    batch, _, rows, *others = result.shape
    strips = batch, scheduler.strips, *others
    writer.extents["m"] = product(strips)
    writer.write(f"tiles_n = {writer.count_blocks('n')}")
    writer.start_variable("m", f"{writer.program_id} // tiles_n * M_BLOCK")
    writer.start_variable("n", f"{writer.program_id} % tiles_n * N_BLOCK")
    image, strip, *place = unflatten(variable("m", writer.extents["m"]), strips)
    overlaps = scheduler.strips * height != rows
    top = _clamped(writer, strip * height, rows - height) if overlaps else strip * height
    sums = _sum_over_the_window(emitter, nest, (image, nest.counter("n"), top, *place), height)

    first = writer.index(flatten((image, top, *place), (batch, rows, *others))).code
    writer.write(f"first = {first} + m * 0")
    is_masked = "m" in writer.masked
    if is_masked:
        writer.write(f"is_a_strip, repeated = m_mask, {writer.index(strip * height - top).code}")
    for row, total in enumerate(sums):
        writer.forget(_PIXEL)
        writer.write(f"m = first + {writer.index(row * product(others)).code}")
        if is_masked:
            writer.write("m_mask = is_a_strip" + f" & (repeated <= {row})" * overlaps)
        emitter.computed = {result: total}
        store_all(emitter, writer.schedule.body.outputs)


def _clamped(writer: Writer, row: Size, last: Size) -> Size:
    """The last strip moves up, so that all its rows exist."""
    code = f"tl.minimum({writer.index(row).code}, {writer.index(last).code})"
    name = writer.assign(code, writer.index_dtype, _PIXEL, "top").code
    writer.loaded_indices[name] = _PIXEL
    return variable(name, last + 1)


def _sum_over_the_window(
    emitter: Emitter, nest: WindowSumNest, top: Index, height: int
) -> list[Term]:
    """Rows that read the same element get the same source for it, which is assigned only once."""
    writer, dtype = emitter.writer, nest.anchor.result.dtype
    sums = [Reducer(emitter, "m", "n").declare(constant(0, dtype), TILE) for _ in range(height)]
    windows = nest.anchor.operands[0]
    skips_padding = writer.schedule.specialisation.runs_on_a_cpu  # as for an implicit GEMM
    with writer.loop_body(_IN_THE_LOOP) as lines:
        writer.write(f"g = tl.cast(step, {triton_type(writer.index_dtype)})", _IN_THE_LOOP)
        for tap in range(nest.taps):
            for row, total in enumerate(sums):
                at = *top[:2], top[2] + row, *top[3:], nest.counter("g"), tap
                x, weight = (
                    writer.named(convert(emitter.value(operand, at), dtype)).code
                    for operand in nest.anchor.operands
                )
                code = f"tl.fma({x}, {weight}, {total.code})"
                if skips_padding and (inside := look_through_padding(windows, at).conditions):
                    mask = writer.all_of(list(map(writer.condition, inside)))
                    code = f"tl.where({mask.code}, {code}, {total.code})"
                writer.write(f"{total.code} = {code}", _IN_THE_LOOP)
    steps = writer.index(nest.extents["g"]).code
    writer.lines += [f"for step in range(0, {steps}):", *indented(lines)]
    return sums
