"""Reductions and scans over the tiles of a kernel whose variables are `row` and `column`."""

from __future__ import annotations

import math

import torch

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.terms import Term, arithmetic_dtype, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import loops_of
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.pointwise import Pointwise, add, maximum
from triweld.graph.ops.reductions import Fold


class Folds:
    def __init__(self, emitter: Emitter, row: str, column: str) -> None:
        self.emitter, self.writer = emitter, emitter.writer
        self.variables, self.tile = (row, column), frozenset([row, column])
        self.reads = self.writer.schedule.analysis.nest.fold_reads

    def operand(self, node: Node, term: Term | None = None) -> Term:
        """A full tile of the operand, with the fold's identity beyond the folded axis's end."""
        term = term or self.emitter.value(node.operands[0], self.reads[node])
        return self.padded(term, _identity(node), _tile_axis(node))

    def accumulate(self, node: Node) -> Term:
        """Each lane keeps its own total, so threads exchange nothing until the loop ends."""
        total = self.declare(_identity(node), self.tile)
        self.update(total, self.combined(_combine(node), total, self.operand(node)))
        return total

    def finish(self, node: Node, tile: Term) -> None:
        axis = _tile_axis(node)
        kept = frozenset([self.variables[1 - axis]])
        total = self.writer.assign(self.reduced(_combine(node), tile, axis), tile.dtype, kept)
        self.emitter.settled[node.result] = convert(total, node.result.dtype)

    def accumulate_exponentials(self, node: Node, x: Value) -> tuple[Term, Term]:
        """The sum of `exp(x - peak)`, below a running peak, so that no pass has to find one."""
        lowest, assign = constant(-math.inf, x.dtype), self.writer.assign
        tile = self.padded(self.emitter.value(x, self.reads[node]), lowest, 1)
        peak, total = self.declare(lowest, self.tile), self.declare(_identity(node), self.tile)
        higher = assign(self.combined(maximum, peak, tile), x.dtype, self.tile)
        shift = self.shift_below(higher).code
        rescaled = f"{total.code} * libdevice.exp({peak.code} - {shift})"
        self.update(total, f"{rescaled} + libdevice.exp({tile.code} - {shift})")
        self.update(peak, higher.code)
        return peak, total

    def shift_below(self, peak: Term) -> Term:
        """What is subtracted before `exp`. An infinite peak would make NaNs of its equals."""
        code = f'tl.where(tl.abs({peak.code}) < float("inf"), {peak.code}, 0)'
        return self.writer.assign(code, peak.dtype, self.tile, "shift")

    def finish_exponentials(self, node: Node, shift: Value, peak: Term, total: Term) -> None:
        at = tuple(0 if size == 1 else i for i, size in zip(self.reads[node], shift.shape))
        code = f"{total.code} * libdevice.exp({peak.code} - {self.emitter.value(shift, at).code})"
        self.finish(node, self.writer.assign(code, total.dtype, self.tile))

    def scan(self, node: Node, operand: Term) -> Term:
        tile, combine = self.operand(node, operand), _combine(node)
        code = f"tl.associative_scan({tile.code}, 1, {self._combiner(combine, tile.dtype)})"
        running = self.writer.assign(code, tile.dtype, self.tile)
        if self.writer.schedule.is_looped:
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
        return self.writer.spread(term, self.tile)

    def declare(self, start: Term, loops: frozenset[str]) -> Term:
        total = Term(self.writer.namer.numbered("total"), start.dtype, loops)
        shape, type = self.writer.block_shape(loops), triton_type(total.dtype)
        self.writer.write(f"{total.code} = tl.full({shape}, {start.code}, {type})")
        return total

    def update(self, total: Term, code: str) -> None:
        self.writer.write(f"{total.code} = {code}", self.tile)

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
    assert isinstance(node.op, Fold)
    return node.op.combine


def _identity(node: Node) -> Term:
    assert isinstance(node.op, Fold)
    dtype = arithmetic_dtype(node.result.dtype)
    return constant(
        node.op.identity(node.result.dtype), torch.int32 if dtype.itemsize < 4 else dtype
    )
