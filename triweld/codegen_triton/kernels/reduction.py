"""The loop nests of pointwise, scatter and reduction kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.reducer import Folds
from triweld.codegen_triton.emit.terms import Term, convert
from triweld.codegen_triton.emit.writer import VARIABLES
from triweld.fusion.memory.layout import overwritten
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import write
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.reductions import Reduce, shifted_exponential
from triweld.graph.symbolic.indexing import offset_of

TILE = frozenset("xr")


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
            term = convert(emitter.value(value, at), value.dtype)
        stray = term.loops & VARIABLES.keys() - loops
        assert not stray, f"{value.type} varies over {set(stray)}, but its address does not"
        offset = offset_of(at, writer.schedule.strides[value])
        is_fresh = not guards and overwritten(value) is None
        if is_fresh and (line := writer.store_box(value, emitter.pointers[value], offset, term)):
            pending.append((value, line, loops))
            continue
        mask = writer.active(loops, guards)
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
    emitter.writer.start_variable("x", f"{emitter.writer.program_id} * X_BLOCK")
    store_all(emitter, emitter.writer.schedule.body.outputs)


def emit_reduction(emitter: Emitter) -> None:
    """A row that fits one tile is loaded once. A longer one is walked once for each wave."""
    writer, folds = emitter.writer, Folds(emitter, "x", "r")
    emitter.scan = folds.scan
    if writer.schedule.analysis.nest.part_size:
        _emit_rows_and_columns(emitter, folds)
        return
    writer.start_variable("x", f"{writer.program_id} * X_BLOCK")
    if writer.schedule.is_looped:
        _emit_long_rows(emitter, folds)
        return
    writer.start_variable("r", "")
    _reduce_whole_rows(emitter, folds)
    store_all(emitter, writer.schedule.body.outputs)


def _reduce_whole_rows(emitter: Emitter, folds: Folds) -> None:
    for node in emitter.writer.schedule.body:
        if isinstance(node.op, Reduce):
            folds.finish(node, folds.operand(node))


def _emit_rows_and_columns(emitter: Emitter, folds: Folds) -> None:
    writer, schedule = emitter.writer, emitter.writer.schedule
    partials = [node for node in schedule.body if isinstance(node.op, Partial)]
    writer.write(f"part = {writer.program_id}")
    writer.start_variable("r", "")
    with writer.loop("x", schedule.analysis.nest.part_size):
        _reduce_whole_rows(emitter, folds)
        totals = [folds.accumulate(node) for node in partials]
        store_all(emitter, [value for value in schedule.body.outputs if value.node not in partials])
    for node, total in zip(partials, totals):
        folds.finish(node, total)
    store_all(emitter, [node.result for node in partials])


def _emit_long_rows(emitter: Emitter, folds: Folds) -> None:
    writer, schedule = emitter.writer, emitter.writer.schedule
    for wave in _waves(schedule.body.nodes):
        finishes: list[Callable[[], None]] = []
        with writer.loop("r"):
            for node, online in wave:
                if online is None:
                    finishes.append(partial(folds.finish, node, folds.accumulate(node)))
                else:
                    running = folds.accumulate_exponentials(node, online[0])
                    finishes.append(partial(folds.finish_exponentials, node, online[1], *running))
        for finish in finishes:
            finish()
    places = schedule.analysis.stores
    if along_row := [value for value in schedule.body.outputs if places[value].loops == TILE]:
        with writer.loop("r"):
            store_all(emitter, along_row)
    store_all(emitter, [value for value in schedule.body.outputs if value not in along_row])


def _waves(nodes: Iterable[Node]) -> list[list[tuple[Node, tuple[Value, Value] | None]]]:
    """Reductions, grouped so that each needs only those of earlier groups.

    A sum of shifted exponentials needs its shift only at the end, so it can join the shift's wave.
    """
    depth: defaultdict[Value, int] = defaultdict(int)
    waves = defaultdict(list)
    for node in nodes:
        level = max((depth[value] for value in node.operands), default=0)
        online = shifted_exponential(node)
        if online is not None and depth[online[0]] < level:
            level -= 1
        else:
            online = None
        depth[node.result] = level + isinstance(node.op, Reduce)
        if isinstance(node.op, Reduce):
            waves[level].append((node, online))
    return [waves[level] for level in sorted(waves)]
