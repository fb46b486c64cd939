"""Reductions, scans and their accumulators, over the 2-D tiles of any kind of kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, arithmetic_dtype, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import block_name, indented, loops_of
from triweld.fusion.loops.one_hot import OneHot
from triweld.graph.nodes import Node
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.pointwise import Pointwise, add, maximum
from triweld.graph.ops.reductions import ReduceOrScan

STEPS_IN_A_STRETCH = 64


class Reducer:
    """`row` and `column` name the variables of the tile's two axes."""

    def __init__(self, emitter: Emitter, row: str, column: str) -> None:
        self.emitter, self.writer = emitter, emitter.writer
        self.variables, self.tile = (row, column), frozenset([row, column])
        self.reads = {node: x.at for node, x in self.writer.schedule.nest.reduction_reads.items()}
        self._declared: list[Term] = []
        self._carried: list[Term] = []
        self._accumulators: dict[Node, Term] = {}
        self._totals: dict[Node, Term] = {}  # of long sums on a CPU, in fp64
        self._has_wide_totals = not self.writer.schedule.specialisation.may_use_ptx

    def operand(self, node: Node, term: Term | None = None) -> Term:
        """A full tile of the operand, padded with the reduction's identity."""
        term = term or self.emitter.value(node.operands[0], self.reads[node])
        return self.padded(term, _identity(node), _tile_axis(node))

    def accumulate(self, node: Node) -> Term:
        """Each lane has its own accumulator, so threads exchange nothing until the loop ends."""
        if node in self._totals and self._is_one_long_run(node):
            self.writer.write(self._added_to_the_total(node, tile := self.operand(node)), self.tile)
            return tile
        accumulator = self._accumulators[node] = self.declare(_identity(node), self.tile)
        self.update(accumulator, self._next(node, accumulator))
        return accumulator

    def _next(self, node: Node, accumulator: Term) -> str:
        """The accumulator with one more tile. On a GPU, a masked lane keeps what it had.

        Padding the tile instead can crash LLVM's vectoriser in Triton 3.9, where the mask is known
        to hold for only some of a thread's lanes.
        """
        masks = self.writer.loop_masks([self.variables[_tile_axis(node)]])
        if not masks or self.writer.schedule.specialisation.runs_on_a_cpu:
            return self.combined(_combine(node), accumulator, self.operand(node))
        term = convert(self.emitter.value(node.operands[0], self.reads[node]), accumulator.dtype)
        total = self.combined(_combine(node), accumulator, self.writer.broadcast(term, self.tile))
        return f"tl.where({masks[0].code}, {total}, {accumulator.code})"

    def finish(self, node: Node, tile: Term) -> None:
        if (accumulator := self._totals.get(node)) is None:
            code = self.reduced(_combine(node), tile, _tile_axis(node))
            accumulator = self.writer.assign(code, tile.dtype, self._kept(node))
        self.emitter.computed[node.result] = convert(accumulator, node.result.dtype)

    def sum_one_hot(self, node: Node, one_hot: OneHot) -> None:
        """The element where the mask holds, if it holds anywhere, and so many of the others."""
        emitter, writer, dtype = self.emitter, self.writer, _identity(node).dtype
        position = convert(emitter.value(*one_hot.position[:2]), torch.int64)
        elements = []
        for holds in (True, False):
            with emitter.assuming({one_hot.mask: holds}):
                elements.append(convert(emitter.value(node.operands[0], self.reads[node]), dtype))
        (hot, cold), length = elements, writer.index(writer.extents[self.variables[1]]).code
        loops = loops_of([position, *elements])
        is_inside = f"({position.code} >= 0) & ({position.code} < {length})"
        others = writer.assign(f"{length} - ({is_inside}).to(tl.int64)", torch.int64, loops)
        code = f"tl.where({others.code} > 0, {convert(others, dtype).code} * {cold.code}, 0.0)"
        total = writer.assign(
            f"0.0 + tl.where({is_inside}, {hot.code}, 0.0) + {code}", dtype, loops
        )
        emitter.computed[node.result] = convert(total, node.result.dtype)

    def raised(self, row_max: Term, tile: Term) -> Term:
        """The running maximum of each row, with one more tile."""
        code = self.combined(maximum, row_max, Term(self.reduced(maximum, tile, 1), tile.dtype))
        return self.writer.assign(code, tile.dtype, self.tile, "row_max")

    def scan(self, node: Node, operand: Term) -> Term:
        """On a CPU, floats are carried from block to block in fp64, as eager carries them."""
        tile, combine = self.operand(node, operand), _combine(node)
        if (
            self._has_wide_totals
            and self.writer.schedule.has_long_rows
            and tile.dtype == torch.float32
        ):
            tile = convert(tile, torch.float64)
        code = f"tl.associative_scan({tile.code}, 1, {self._combiner(combine, tile.dtype)})"
        running = self.writer.assign(code, tile.dtype, self.tile)
        if self.writer.schedule.has_long_rows:
            carry = self.declare(
                convert(_identity(node), tile.dtype), frozenset(self.variables[:1])
            )
            running = self.writer.assign(
                self.combined(combine, carry, running), tile.dtype, self.tile
            )
            step = Term(self.reduced(combine, tile, 1), tile.dtype)
            self.update(carry, self.combined(combine, carry, step))
        return convert(running, node.result.dtype)

    def padded(self, term: Term, identity: Term, axis: int) -> Term:
        term = convert(term, identity.dtype)
        for mask in self.writer.loop_masks([self.variables[axis]]):
            code = f"tl.where({mask.code}, {term.code}, {identity.code})"
            term = self.writer.assign(code, term.dtype, loops_of([mask, term]))
        return self.writer.broadcast(term, self.tile)

    @contextlib.contextmanager
    def loop(
        self, loop: str, accumulated: Sequence[Node], part_size: int | None = None
    ) -> Iterator[None]:
        """As `Writer.loop`, for a body that accumulates those reductions.

        A CPU's few threads would each add many terms in a row, and the rounding error grows with
        their number. So there, a sum is added to a total in fp64 every few steps, and starts again.
        """
        writer, known = self.writer, self.writer.schedule.specialisation
        extent, block = part_size or writer.extents[loop], block_name(loop)
        is_long = known.largest(extent) > STEPS_IN_A_STRETCH * writer.schedule.config.blocks[loop]
        sums = [x for x in accumulated if self._has_wide_totals and _is_a_sum_of_floats(x)]
        by_steps = list(filter(self._is_one_long_run, sums))
        by_stretches = [x for x in sums if is_long and x not in by_steps]
        for node in (*by_steps, *by_stretches):
            self._totals[node] = self.declare(constant(0, torch.float64), self._kept(node))
        if not by_stretches:
            with writer.loop(loop, part_size):
                yield
            return
        with writer.blocks(loop, f"part * {part_size} + start" if part_size else "start") as lines:
            yield
        end, length = writer.end(extent), f"{STEPS_IN_A_STRETCH} * {block}"
        steps = f"range(stretch, tl.minimum(stretch + {length}, {end}), {block})"
        stretch = [f"for start in {steps}:", *indented(lines)]
        for node in by_stretches:
            tile = self._accumulators[node]
            stretch.append(self._added_to_the_total(node, tile))
            stretch.append(f"{tile.code} = tl.zeros_like({tile.code})")
        writer.lines += [f"for stretch in range(0, {end}, {length}):", *indented(stretch)]

    def _is_one_long_run(self, node: Node) -> bool:
        """Whether a tile is part of one row, which a CPU sums in registers."""
        return _tile_axis(node) == 1 and self.writer.schedule.config.blocks[self.variables[0]] == 1

    def _added_to_the_total(self, node: Node, tile: Term) -> str:
        total = self._totals[node].code
        return f"{total} += {self.reduced(add, tile, _tile_axis(node))}.to(tl.float64)"

    def _kept(self, node: Node) -> frozenset[str]:
        return frozenset([self.variables[1 - _tile_axis(node)]])

    def along_the_row(self, accumulated: Sequence[Node] = ()) -> Iterator[None]:
        """Opens each loop over a long row in turn. A peeled tail takes over the accumulators."""
        writer, earlier = self.writer, len(self._declared)
        if not writer.schedule.config.peeled:
            with self.loop("r", accumulated):
                yield
            return
        for _ in writer.peeled_loop("r"):
            self._carried = self._declared[earlier:]
            yield

    def declare(self, start: Term, loops: frozenset[str]) -> Term:
        if self._carried:
            return self._carried.pop(0)
        accumulator = Term(self.writer.namer.numbered("acc"), start.dtype, loops)
        self._declared.append(accumulator)
        shape, type = self.writer.block_shape(loops), triton_type(accumulator.dtype)
        self.writer.write(f"{accumulator.code} = tl.full({shape}, {start.code}, {type})")
        return accumulator

    def update(self, accumulator: Term, code: str) -> None:
        self.writer.write(f"{accumulator.code} = {code}", self.tile)

    def combined(self, combine: Pointwise, a: Term, b: Term) -> str:
        return self.emitter.apply(combine.spelling(a.dtype), [a, b])

    def _combiner(self, combine: Pointwise, dtype: torch.dtype) -> str:
        name = f"{combine.name}_{'floats' if dtype.is_floating_point else 'integers'}"
        combined = self.combined(combine, Term("a", dtype), Term("b", dtype))
        self.writer.helpers[name] = f"@triton.jit\ndef {name}(a, b):\n    return {combined}\n"
        return name

    def reduced(self, combine: Pointwise, tile: Term, axis: int) -> str:
        if combine is add:
            return f"tl.sum({tile.code}, {axis}, keep_dims=True)"
        combiner = self._combiner(combine, tile.dtype)
        return f"tl.reduce({tile.code}, {axis}, {combiner}, keep_dims=True)"


def _tile_axis(node: Node) -> int:
    return node.attrs["axis"] if isinstance(node.op, Partial) else 1


def _combine(node: Node) -> Pointwise:
    assert isinstance(node.op, ReduceOrScan) and node.op.combine is not None
    return node.op.combine


def _is_a_sum_of_floats(node: Node) -> bool:
    return _combine(node) is add and node.result.dtype.is_floating_point


def _identity(node: Node) -> Term:
    assert isinstance(node.op, ReduceOrScan)
    dtype = arithmetic_dtype(node.result.dtype)
    return constant(
        node.op.identity(node.result.dtype), torch.int32 if dtype.itemsize < 4 else dtype
    )
