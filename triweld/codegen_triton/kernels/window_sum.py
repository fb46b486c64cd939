"""Direct convolutions that loop over their window, with an accumulator for each row of a strip."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import Term, constant, convert
from triweld.codegen_triton.emit.writer import COUNTER, Writer
from triweld.codegen_triton.kernels.tiled import TILE, emit_epilogue
from triweld.fusion.loops.tiled import StripNest, WindowSumNest
from triweld.fusion.schedule.window_sum import StripScheduler, WindowSumScheduler
from triweld.graph.nodes import Read, Value
from triweld.graph.ops.parts import is_padded, look_through_padding
from triweld.graph.symbolic.expressions import Size, exact_quotient, product, variable
from triweld.graph.symbolic.indexing import Index, flatten, offset_of, replaced, unflatten

_STRIPS = frozenset("m")
LINE, MOST_PREFETCHES = 64, 16  # bytes, and lines of one tensor in a step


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
    """A loop over this program's share of the strips, for a few vectors of channels at a time.

    In a kernel that sums rows, one visit takes all the strips of a row.
    """
    nest, (*outer, strips) = scheduler.nest, scheduler.visits(height)
    visits = *outer, 1 if nest.reduction_reads else strips
    count, programs = product(visits), writer.schedule.programs
    if (each := exact_quotient(count, programs)) is not None and not guard:
        share = writer.end(each)
    else:
        share = f"{writer.end(count)}{guard} // {programs}"
    ends = (f"({writer.program_id} + {k}) * {share}" for k in (0, 1))
    with writer.scope(f"for visit in range({', '.join(ends)})"):
        visit = _computed(writer, "tl.cast(visit, tl.int64)", product(visits))
        if scheduler.goes_by_channels:
            image, group, part, *row, strip = unflatten(visit, visits)
        else:
            image, *row, strip, group, part = unflatten(
                visit, visits[:1] + visits[3:] + visits[1:3]
            )
        visited = _Row(writer, scheduler, height, (image, *row), group, part)
        if not nest.reduction_reads:
            visited.strip(strip, visit)
            return
        with writer.scope(f"for strip in range(0, {writer.end(strips)})"):
            strip = _computed(writer, "tl.cast(strip, tl.int64)", strips)
            visited.strip(strip, visit * strips + strip)
        writer.memo.clear()  # its terms are out of scope
        visited.store_totals()


def _computed(writer: Writer, code: str, extent: Size, loops: str = "") -> Size:
    return writer.as_index(Term(code, writer.index_dtype, frozenset(loops)), extent)


class _Row:
    """One row of an image, for one set of vectors. Only the last of those can be ragged."""

    def __init__(
        self,
        writer: Writer,
        scheduler: StripScheduler,
        height: int,
        row: Index,
        group: Size,
        part: Size,
    ) -> None:
        self.writer, self.scheduler, self.height, self.row = writer, scheduler, height, row
        self.nest, width, lanes = scheduler.nest, scheduler.group_width, scheduler.lanes
        firsts = [(part * scheduler.tile[1] + k) * lanes for k in range(scheduler.tile[1])]
        writer.write("lane = tl.arange(0, N_BLOCK).to(tl.int64)[None, :]")
        columns = [first + _computed(writer, "lane", lanes) for first in firsts]
        self.masks = ["lane < N_BLOCK" * writer.is_masked("n")] * len(columns)
        if writer.is_masked("n"):
            writer.write(f"column, ragged_lane = {writer.end(firsts[-1])} + lane, lane")
            self.masks[-1] = f"column < {writer.end(width)}"
            if scheduler.has_blocked_weights:  # the last block is padded
                columns[-1] = firsts[-1] + _computed(writer, "ragged_lane", lanes, "n")
            else:  # the column's own bound shows that it stays in its group
                columns[-1] = _computed(writer, "column", width, "n")
        self.channels = [group * width + column for column in columns]
        reducer, zero = Reducer(writer, "mn"), constant(0, self.nest.anchor.result.dtype)
        self.totals = [
            {x.result: reducer.carried((x, k), zero, TILE) for x in self.nest.reduction_reads}
            for k in range(len(columns))
        ]

    def strip(self, strip: Size, number: Size) -> None:
        """Sum a strip and run its epilogue. It has that `number` among all of the kernel's."""
        writer, nest, (image, *row) = self.writer, self.nest, self.row
        left = start = strip * self.height
        if writer.is_masked("m"):  # the last strip moves back, so that its pixels exist
            last = nest.rows - self.height
            code = f"tl.minimum({writer.end(start)}, {writer.end(last)})"
            left = _computed(writer, code, last + 1)
        if writer.is_masked("n"):
            writer.write(f"n_mask = {self.masks[-1]}")
        corners = [(image, channel, *row, left) for channel in self.channels]
        prefetches = functools.partial(self._prefetches, number, corners[0])
        sums = iter(_sum_over_the_window(writer, nest, corners, self.height, prefetches))
        self._locate(left)
        writer.write(f"repeated = {writer.end(start - left)}")
        for channel, mask, totals in zip(self.channels, self.masks, self.totals):
            writer.set_variable("n", writer.index(channel).code, mask)
            terms: dict[Value, list[str]] = {x: [] for x in totals}
            for k in range(self.height):
                writer.set_variable("m", f"first + {k}", f"repeated <= {k}" * writer.is_masked("m"))
                emitter = Emitter(writer, {nest.anchor.result: next(sums)})
                for node, read in nest.reduction_reads.items():
                    term = emitter.value(node.operands[0], read.at)
                    term = writer.where(writer.loop_masks("m"), term, constant(0, term.dtype))
                    terms[node.result].append(term.code)
                store_all(emitter, self._outputs(of_the_row=False))
            for x, total in totals.items():
                writer.write(f"{total.code} += {' + '.join(terms[x])}")

    def store_totals(self) -> None:
        self._locate(0)
        self.writer.set_variable("m", "first", "True" * self.writer.is_masked("m"))
        for channel, mask, totals in zip(self.channels, self.masks, self.totals):
            self.writer.set_variable("n", self.writer.index(channel).code, mask)
            store_all(Emitter(self.writer, totals), self._outputs(of_the_row=True))

    def _outputs(self, of_the_row: bool) -> list[Value]:
        schedule = self.writer.schedule
        loops = {x: schedule.stores[x].loops or () for x in schedule.body.outputs}
        return [x for x in loops if ("part" in loops[x]) == of_the_row]

    def _locate(self, left: Size) -> None:
        """Define `first`, the `m` of that pixel of the row."""
        batch, _, *plane = self.nest.anchor.result.shape
        first = self.writer.end(flatten((*self.row, left), (batch, *plane)))
        self.writer.write(f"first = {first} + tl.full([1, 1], 0, tl.int64)")

    def _prefetches(self, number: Size, corner: Index) -> Iterator[str]:
        """Loads that a CPU takes as prefetches of what lies some pages beyond them."""
        writer, scheduler, guess = self.writer, self.scheduler, self.scheduler.model.guess
        g, (batch, *others) = self.nest.counter("g"), scheduler.visits(self.height)
        count, spans = product(others) * (1 if scheduler.keeps_weights else batch), []
        for tensor, size, ahead in scheduler.streams():  # each step of the sum has its share
            start = f"{writer.end(number % count)} * {writer.end(size)} // {writer.end(count)}"
            step = math.ceil(guess(size) / max(guess(count * self.nest.extents["g"]), 1))
            first = _computed(writer, f"{start} + {writer.end(ahead)}", size)
            spans.append((tensor, first + g * step, step))
        middle = *corner, g, self.nest.taps // 2
        image, at, _ = look_through_padding(self.nest.anchor.operands[0], middle)
        if scheduler.reads_planes and not is_padded(image):
            step = math.ceil(self.height * guess(image.shape[-1]) / max(guess(self.nest.rows), 1))
            spans.append((image, offset_of(at, scheduler.strides[image]), step))
        for tensor, first, length in spans:
            for k in range(0, length, LINE // tensor.dtype.itemsize)[:MOST_PREFETCHES]:
                offset = f"{writer.index(first + k).code} + lane"
                yield f"tl.load({writer.pointers[tensor]} + ({offset}), False, volatile=True)"


class _Product(NamedTuple):
    total: Term
    at: Index  # in both operands
    read: Read  # of the image


def _sum_over_the_window(
    writer: Writer,
    nest: WindowSumNest,
    corners: list[Index],
    height: int,
    prefetches: Callable[[], Iterable[str]] = tuple,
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
        writer.write_all(*prefetches(), loops=COUNTER)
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
