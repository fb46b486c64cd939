"""Reductions, scans and their accumulators, over the 2-D tiles of any kind of kernel."""

from __future__ import annotations

import math

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, arithmetic_dtype, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import loops_of
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.pointwise import Pointwise, add, maximum
from triweld.graph.ops.reductions import ReduceOrScan


class Reducer:
    """`row` and `column` name the variables of the tile's two axes."""

    def __init__(self, emitter: Emitter, row: str, column: str) -> None:
        self.emitter, self.writer = emitter, emitter.writer
        self.variables, self.tile = (row, column), frozenset([row, column])
        self.reads = {node: x.at for node, x in self.writer.schedule.nest.reduction_reads.items()}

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

    def accumulate_online(self, node: Node, x: Value) -> tuple[Term, Term]:
        """The online softmax: a running maximum, and the sum of `exp(x - maximum)`."""
        lowest, assign = constant(-math.inf, x.dtype), self.writer.assign
        tile = self.padded(self.emitter.value(x, self.reads[node]), lowest, 1)
        row_max, accumulator = (
            self.declare(lowest, self.tile),
            self.declare(_identity(node), self.tile),
        )
        higher = assign(self.combined(maximum, row_max, tile), x.dtype, self.tile)
        shift = self.finite_shift(higher).code
        rescaled = f"{accumulator.code} * libdevice.exp({row_max.code} - {shift})"
        self.update(accumulator, f"{rescaled} + libdevice.exp({tile.code} - {shift})")
        self.update(row_max, higher.code)
        return row_max, accumulator

    def finite_shift(self, row_max: Term) -> Term:
        """What is subtracted before `exp`. An infinite maximum would give `inf - inf`."""
        code = f'tl.where(tl.abs({row_max.code}) < float("inf"), {row_max.code}, 0)'
        return self.writer.assign(code, row_max.dtype, self.tile, "shift")

    def finish_online(self, node: Node, shift: Value, row_max: Term, accumulator: Term) -> None:
        at = tuple(0 if size == 1 else i for i, size in zip(self.reads[node], shift.shape))
        final_shift = self.emitter.value(shift, at).code
        code = f"{accumulator.code} * libdevice.exp({row_max.code} - {final_shift})"
        self.finish(node, self.writer.assign(code, accumulator.dtype, self.tile))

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

    def declare(self, start: Term, loops: frozenset[str]) -> Term:
        accumulator = Term(self.writer.namer.numbered("acc"), start.dtype, loops)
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
    assert isinstance(node.op, ReduceOrScan)
    return node.op.combine


def _identity(node: Node) -> Term:
    assert isinstance(node.op, ReduceOrScan)
    dtype = arithmetic_dtype(node.result.dtype)
    return constant(
        node.op.identity(node.result.dtype), torch.int32 if dtype.itemsize < 4 else dtype
    )
