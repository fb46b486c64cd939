"""The loop nests of pointwise, scatter and reduction kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from triweld.codegen_triton.body import Emitter
from triweld.codegen_triton.terms import Term, arithmetic_dtype, constant, convert, triton_type
from triweld.codegen_triton.writer import Writer, loops_of
from triweld.graph.indexing import offset_of
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import write
from triweld.graph.ops.pointwise import add
from triweld.graph.ops.reductions import Fold, Reduce

ROWS, TILE = frozenset("x"), frozenset("xr")


def program_id(writer: Writer) -> str:
    return "tl.program_id(0)" + ".to(tl.int64)" * writer.schedule.is_wide


def store_all(
    emitter: Emitter, outputs: Iterable[Value], guard: Callable[[Value], list[Term]] = lambda _: []
) -> None:
    """Compute every output before storing any, since a store may overwrite an input."""
    writer, pending = emitter.writer, []
    for value in outputs:
        at, loops, _ = writer.schedule.analysis.stores[value]
        assert loops is not None
        function, guards = "tl.store", tuple(guard(value))
        if (node := value.made_by(put)) is not None:
            term = emitter.value(node.operands[1], at)
            at, guards = emitter.run(emitter.indices(node, node.operands[2:], at, ()))
            function = "tl.atomic_add" if node.attrs["add"] else function
        else:
            term = emitter.value(value, at)
        mask = writer.active(loops, guards)
        offset = offset_of(at, writer.schedule.strides[value])
        address = writer.address(emitter.pointers[value], offset, loops | term.loops)
        arguments = [address.code, term.code, *([mask.code] if mask else [])]
        arguments += ['sem="relaxed"'] if function != "tl.store" else []
        pending.append((value, f"{function}({', '.join(arguments)})", loops))
    if any(value.made_by(write) for value, _, _ in pending):
        # Several threads may hold one element; all must have loaded it by now.
        writer.write("tl.debug_barrier()", frozenset().union(*(loops for *_, loops in pending)))
    for _, line, loops in pending:
        writer.write(line, loops)


def emit_pointwise(emitter: Emitter) -> None:
    emitter.writer.start_variable("x", f"{program_id(emitter.writer)} * X_BLOCK")
    store_all(emitter, emitter.writer.schedule.body.outputs)


def emit_reduction(emitter: Emitter) -> None:
    """A row that fits one tile is loaded once. A longer one is walked once for each wave."""
    writer, schedule = emitter.writer, emitter.writer.schedule
    folds = _Folds(emitter)
    emitter.scan = folds.scan
    writer.start_variable("x", f"{program_id(writer)} * X_BLOCK")
    if not schedule.is_looped:
        writer.start_variable("r", "")
        for node in schedule.body:
            if isinstance(node.op, Reduce):
                folds.finish(node, folds.operand(node))
        store_all(emitter, schedule.body.outputs)
        return
    for wave in _waves(schedule.body.nodes):
        with writer.loop("r"):
            totals = [folds.accumulate(node) for node in wave]
        for node, total in zip(wave, totals):
            folds.finish(node, total)
    places = schedule.analysis.stores
    if along_row := [value for value in schedule.body.outputs if places[value].loops == TILE]:
        with writer.loop("r"):
            store_all(emitter, along_row)
    store_all(emitter, [value for value in schedule.body.outputs if value not in along_row])


def _waves(nodes: Iterable[Node]) -> list[list[Node]]:
    """Reductions, grouped so that each needs only those of earlier groups."""
    depth: dict[Value, int] = {}
    waves: dict[int, list[Node]] = {}
    for node in nodes:
        level = max((depth.get(value, 0) for value in node.operands), default=0)
        depth[node.result] = level + isinstance(node.op, Reduce)
        if isinstance(node.op, Reduce):
            waves.setdefault(level, []).append(node)
    return [waves[level] for level in sorted(waves)]


class _Folds:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.writer = emitter, emitter.writer

    def operand(self, node: Node, term: Term | None = None) -> Term:
        """A full tile of the operand, with the fold's identity beyond the end of the row."""
        at = self.writer.schedule.analysis.nest.fold_reads[node]
        term = term or self.emitter.value(node.operands[0], at)
        identity = self._identity(node)
        term = convert(term, identity.dtype)
        for mask in self.writer.loop_masks("r"):
            code = f"tl.where({mask.code}, {term.code}, {identity.code})"
            term = self.writer.assign(code, term.dtype, loops_of([mask, term]))
        return self.writer.spread(term, TILE)

    def accumulate(self, node: Node) -> Term:
        """Each lane keeps its own total, so threads exchange nothing until the loop ends."""
        total = self._declare(node, TILE)
        self.writer.write(f"{total.code} = {self._combined(node, total, self.operand(node))}", TILE)
        return total

    def finish(self, node: Node, tile: Term) -> None:
        total = self.writer.assign(self._reduced(node, tile), tile.dtype, ROWS)
        self.emitter.settled[node.result] = convert(total, node.result.dtype)

    def scan(self, node: Node, operand: Term) -> Term:
        tile = self.operand(node, operand)
        code = f"tl.associative_scan({tile.code}, 1, {self._combiner(node)})"
        running = self.writer.assign(code, tile.dtype, TILE)
        if self.writer.schedule.is_looped:
            carry = self._declare(node, ROWS)
            running = self.writer.assign(self._combined(node, carry, running), tile.dtype, TILE)
            step = Term(self._reduced(node, tile), tile.dtype)
            self.writer.write(f"{carry.code} = {self._combined(node, carry, step)}", TILE)
        return convert(running, node.result.dtype)

    def _identity(self, node: Node) -> Term:
        assert isinstance(node.op, Fold)
        dtype = arithmetic_dtype(node.result.dtype)
        return constant(
            node.op.identity(node.result.dtype), torch.int32 if dtype.itemsize < 4 else dtype
        )

    def _declare(self, node: Node, loops: frozenset[str]) -> Term:
        identity = self._identity(node)
        total = Term(self.writer.namer.numbered("total"), identity.dtype, loops)
        shape, type = self.writer.block_shape(loops), triton_type(total.dtype)
        self.writer.write(f"{total.code} = tl.full({shape}, {identity.code}, {type})")
        return total

    def _combined(self, node: Node, a: Term, b: Term) -> str:
        assert isinstance(node.op, Fold)
        return self.emitter.apply(node.op.combine.spelling(a.dtype), [a, b])

    def _combiner(self, node: Node) -> str:
        assert isinstance(node.op, Fold)
        dtype = self._identity(node).dtype
        name = f"{node.op.combine.name}_{'floats' if dtype.is_floating_point else 'integers'}"
        combined = self._combined(node, Term("a", dtype), Term("b", dtype))
        self.writer.helpers[name] = f"@triton.jit\ndef {name}(a, b):\n    return {combined}\n"
        return name

    def _reduced(self, node: Node, tile: Term) -> str:
        if isinstance(node.op, Fold) and node.op.combine is add:
            return f"tl.sum({tile.code}, 1, keep_dims=True)"
        return f"tl.reduce({tile.code}, 1, {self._combiner(node)}, keep_dims=True)"
