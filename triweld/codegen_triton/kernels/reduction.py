"""Reduction kernels: each program takes a block of rows `x`, and reduces or scans along `r`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from triweld.codegen_triton.emit.combiners import scan_tuples
from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.online import accumulate_online
from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import Term
from triweld.fusion.loops.one_hot import one_hot_sum
from triweld.fusion.loops.reduction import ReductionNest, needs_a_storing_pass, row_passes
from triweld.graph.nodes import Node
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.reductions import Reduce
from triweld.graph.scans import associative_scan


def emit_reduction(emitter: Emitter, nest: ReductionNest) -> None:
    writer, reducer = emitter.writer, Reducer(emitter, "x", "r")
    emitter.scan = partial(_scan, reducer)
    if nest.part_size:
        _emit_rows_and_columns(emitter, reducer)
        return
    writer.start_variable("x", f"{writer.program_id} * X_BLOCK")
    if writer.schedule.has_long_rows:
        _emit_long_rows(emitter, reducer)
        return
    writer.start_variable("r", "")
    _reduce_whole_rows(emitter, reducer)
    store_all(emitter, writer.schedule.body.outputs)


def _scan(reducer: Reducer, node: Node, operands: list[Term]) -> Term:
    if node.op is associative_scan:
        return scan_tuples(reducer, node, operands)
    return reducer.scan(node, *operands)


def _reduce_whole_rows(emitter: Emitter, reducer: Reducer) -> None:
    for node in emitter.writer.schedule.body:
        if one_hot := one_hot_sum(node, emitter.writer.schedule.nest):
            reducer.sum_one_hot(node, one_hot)
        elif isinstance(node.op, Reduce):
            reducer.finish(node, reducer.operand(node))


def _emit_rows_and_columns(emitter: Emitter, reducer: Reducer) -> None:
    """A program loops over its part of the rows, and accumulates their columns as it goes."""
    writer, body = emitter.writer, emitter.writer.schedule.body
    column_sums = [node for node in body if isinstance(node.op, Partial)]
    writer.write(f"part = {writer.program_id}")
    writer.start_variable("r", "")
    with reducer.loop("x", column_sums, writer.schedule.nest.part_size):
        _reduce_whole_rows(emitter, reducer)
        accumulators = list(map(reducer.accumulate, column_sums))
        store_all(emitter, [value for value in body.outputs if value.node not in column_sums])
    for node, accumulator in zip(column_sums, accumulators):
        reducer.finish(node, accumulator)
    store_all(emitter, [node.result for node in column_sums])


def _emit_long_rows(emitter: Emitter, reducer: Reducer) -> None:
    """A row of several blocks is read once for each pass, and again if its stores must wait."""
    schedule = emitter.writer.schedule
    outputs, passes = schedule.body.outputs, row_passes(schedule.body)
    along_row = [x for x in outputs if schedule.stores[x].loops == schedule.nest.domain]
    stores_wait = needs_a_storing_pass(schedule.body, schedule.nest, schedule.stores)
    for members in passes:
        finishes: list[Callable[[], None]] = []
        looped = []
        for node, online in members:
            if one_hot := one_hot_sum(node, schedule.nest):
                reducer.sum_one_hot(node, one_hot)
            else:
                looped.append((node, online))
        if not looped:
            continue
        for _ in reducer.along_the_row([node for node, online in looped if online is None]):
            finishes.clear()
            for node, online in looped:
                if online is None:
                    finishes.append(partial(reducer.finish, node, reducer.accumulate(node)))
                else:
                    finishes.append(accumulate_online(reducer, node, online))
            if members is passes[-1] and not stores_wait:
                store_all(emitter, along_row)
        for finish in finishes:
            finish()
    if stores_wait:
        for _ in reducer.along_the_row():
            store_all(emitter, along_row)
    store_all(emitter, [value for value in outputs if value not in along_row])
