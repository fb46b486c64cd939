"""Direct convolutions that loop over their window, with an accumulator for each row of a strip."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.codegen_triton.emit.writer import COUNTER, Writer
from triweld.codegen_triton.kernels.tiled import TILE, emit_epilogue
from triweld.fusion.loops.tiled import StripNest, WindowSumNest
from triweld.fusion.schedule.window_sum import StripScheduler, WindowSumScheduler
from triweld.graph.nodes import Read
from triweld.graph.ops.parts import is_padded, look_through_padding
from triweld.graph.symbolic.expressions import Size, product, variable
from triweld.graph.symbolic.indexing import Index, flatten, replaced, unflatten

_STRIPS, _CHANNELS = frozenset("m"), frozenset("n")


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
    sums = _sum_over_the_window(writer, nest, [(image, nest.counter("n"), top, *place)], height)

    first = writer.index(flatten((image, top, *place), (batch, rows, *others))).code
    writer.write(f"first = {first} + m * 0")
    if is_masked := writer.is_masked("m"):
        writer.write(f"is_a_strip, repeated = m_mask, {writer.index(strip * height - top).code}")
    for row, total in enumerate(sums):
        mask = "is_a_strip" + f" & (repeated <= {row})" * overlaps if is_masked else ""
        writer.set_variable("m", f"first + {writer.index(row * product(others)).code}", mask)
        emit_epilogue(writer, {result: total})


def emit_strips(writer: Writer, nest: StripNest) -> None:
    """A CPU's form. If the rows may be shorter than a strip, a second loop takes single pixels."""
    scheduler = writer.schedule.scheduler
    assert isinstance(scheduler, StripScheduler)
    height, length = scheduler.strip_height, writer.end(nest.rows)
    if height == 1 or writer.schedule.specialisation.smallest(nest.rows) >= height:
        _visit_strips(writer, scheduler, height)
        return
    _visit_strips(writer, scheduler, height, f" * ({length} >= {height})")
    writer.memo.clear()  # its terms are out of scope
    _visit_strips(writer, scheduler, 1, f" * ({length} < {height})")


def _visit_strips(writer: Writer, scheduler: StripScheduler, height: int, guard: str = "") -> None:
    """A loop over this program's share of the strips, for a few vectors of channels at a time."""
    nest, width, lanes = scheduler.nest, scheduler.group_width, scheduler.lanes
    result, visits, vectors = nest.anchor.result, scheduler.visits(height), scheduler.tile[1]

    def computed(code: str, extent: Size, loops: frozenset[str] = frozenset()) -> Size:
        return writer.as_index(Term(code, writer.index_dtype, loops), extent)

    count = writer.end(product(visits)) + guard
    ends = (f"({writer.program_id} + {k}) * {count} // {writer.schedule.programs}" for k in (0, 1))
    with writer.scope(f"for visit in range({', '.join(ends)})"):
        visit = computed("tl.cast(visit, tl.int64)", product(visits))
        if scheduler.keeps_weights:
            image, group, part, *row, strip = unflatten(visit, visits)
        else:
            image, *row, strip, group, part = unflatten(
                visit, visits[:1] + visits[3:] + visits[1:3]
            )
        left = start = strip * height
        if writer.is_masked("m"):  # the last strip moves back, so that its pixels exist
            last = nest.rows - height
            left = computed(f"tl.minimum({writer.end(start)}, {writer.end(last)})", last + 1)
        firsts = [(part * vectors + k) * lanes for k in range(vectors)]
        writer.write("lane = tl.arange(0, N_BLOCK).to(tl.int64)[None, :]")
        if writer.is_masked("n"):  # the column's own bound shows that it stays in its group
            writer.write(f"column = {writer.end(firsts[0])} + lane")
            writer.write(f"n_mask = column < {writer.end(width)}")
            columns = [computed("column", width, _CHANNELS)]
        else:
            columns = [first + computed("lane", lanes, _CHANNELS) for first in firsts]
        corners = [(image, group * width + column, *row, left) for column in columns]
        sums = iter(_sum_over_the_window(writer, nest, corners, height))
        first = writer.end(flatten((image, *row, left), (result.shape[0], *result.shape[2:])))
        writer.write(f"first = {first} + tl.full([1, 1], 0, tl.int64)")
        writer.write(f"repeated = {writer.end(start - left)}")
        for corner in corners:
            writer.set_variable("n", writer.index(corner[1]).code, "")
            for k in range(height):
                writer.set_variable("m", f"first + {k}", f"repeated <= {k}" * writer.is_masked("m"))
                emit_epilogue(writer, {result: next(sums)})


class _Product(NamedTuple):
    total: Term
    at: Index  # in both operands
    read: Read  # of the image


def _sum_over_the_window(
    writer: Writer, nest: WindowSumNest, corners: list[Index], height: int
) -> list[Term]:
    """A tile for each pixel of the strips from those corners on. They share equal loads.

    A CPU leaves the padding out, as its library does: infinity times zero would be NaN.
    """
    reducer, dtype = Reducer(writer, "mn"), nest.anchor.result.dtype
    axis, skips_padding = nest.axis % len(corners[0]), writer.schedule.specialisation.runs_on_a_cpu
    pixels = [replaced(x, axis, x[axis] + row) for x in corners for row in range(height)]
    sums = [reducer.carried(k, constant(0, dtype), TILE) for k in range(len(pixels))]
    products, shared = [], []
    for tap, (pixel, total) in itertools.product(range(nest.taps), zip(pixels, sums)):
        read = look_through_padding(nest.anchor.operands[0], at := (*pixel, nest.counter("g"), tap))
        if not (skips_padding and is_padded(read.value)):
            products.append(_Product(total, at, read))
    if not products:
        return sums
    if isinstance(nest, StripNest):
        products.sort(key=_place_in_the_row)  # an element's uses follow its load
        masks = [x.read.conditions for x in products]
        shared = [x for x in masks[0] if all(x in mask for mask in masks)]
    with writer.steps(writer.index(nest.extents["g"]).code), writer.branch(shared):
        for total, at, read in products:
            x, weight = (
                writer.named(convert(reducer.value(operand, at), dtype)).code
                for operand in nest.anchor.operands
            )
            code = f"tl.fma({x}, {weight}, {total.code})"
            if own := [
                writer.condition(c) for c in read.conditions * skips_padding if c not in shared
            ]:
                code = f"tl.where({writer.all_of(own).code}, {code}, {total.code})"
            writer.write(f"{total.code} = {code}", COUNTER)
    return sums


def _place_in_the_row(product: _Product) -> int:
    place = product.read.at[-1]
    return place if isinstance(place, int) else place.terms.get((), 0)
