"""Reductions, scans and their accumulators, over the 2-D tiles of any kind of kernel."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, arithmetic_dtype, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import loops_of
from triweld.fusion.loops.one_hot import OneHot
from triweld.graph.nodes import Node
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.pointwise import Pointwise, add, maximum
from triweld.graph.ops.reductions import ReduceOrScan


class Reducer:
    """`row` and `column` name the variables of the tile's two axes."""

    def __init__(self, emitter: Emitter, row: str, column: str) -> None:
        self.emitter, self.writer = emitter, emitter.writer
        self.variables, self.tile = (row, column), frozenset([row, column])
        self.reads = {node: x.at for node, x in self.writer.schedule.nest.reduction_reads.items()}
        self._declared: list[Term] = []
        self._carried: list[Term] = []

    def operand(self, node: Node, term: Term | None = None) -> Term:
        """A full tile of the operand, padded with the reduction's identity."""
        term = term or self.emitter.value(node.operands[0], self.reads[node])
        return self.padded(term, _identity(node), _tile_axis(node))

    def accumulate(self, node: Node) -> Term:
        """Each lane has its own accumulator, so threads exchange nothing until the loop ends."""
        accumulator = self.declare(_identity(node), self.tile)
        self.update(accumulator, self.combined(_combine(node), accumulator, self.operand(node)))
        return accumulator

    def finish(self, node: Node, tile: Term) -> None:
        axis = _tile_axis(node)
        kept = frozenset([self.variables[1 - axis]])
        accumulator = self.writer.assign(self.reduced(_combine(node), tile, axis), tile.dtype, kept)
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
        tile, combine = self.operand(node, operand), _combine(node)
        code = f"tl.associative_scan({tile.code}, 1, {self._combiner(combine, tile.dtype)})"
        running = self.writer.assign(code, tile.dtype, self.tile)
        if self.writer.schedule.has_long_rows:
            carry = self.declare(_identity(node), frozenset(self.variables[:1]))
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

    def along_the_row(self) -> Iterator[None]:
        """Opens each loop over a long row in turn. A peeled tail takes over the accumulators."""
        writer, earlier = self.writer, len(self._declared)
        if not writer.schedule.config.peeled:
            with writer.loop("r"):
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


def _identity(node: Node) -> Term:
    assert isinstance(node.op, ReduceOrScan)
    dtype = arithmetic_dtype(node.result.dtype)
    return constant(
        node.op.identity(node.result.dtype), torch.int32 if dtype.itemsize < 4 else dtype
    )
