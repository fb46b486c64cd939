"""Reduction kernels: each program takes a block of rows `x`, and reduces or scans along `r`."""

from __future__ import annotations

from collections.abc import Sequence

from triweld.codegen_triton.emit.combiners import scan_tuples
from triweld.codegen_triton.emit.emitter import Emission
from triweld.codegen_triton.emit.online import accumulate_online, finish_online
from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import convert
from triweld.codegen_triton.emit.writer import Writer
from triweld.fusion.loops.one_hot import one_hot_sum
from triweld.fusion.loops.reduction import (
    PassMember,
    ReductionNest,
    needs_a_storing_pass,
    row_passes,
)
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.reductions import Reduce, reduce_max, reduce_peak
from triweld.graph.scans import associative_scan
from triweld.graph.symbolic.indexing import Index


class _Rows(Reducer):
    """It emits a scan where that is first read, once in each pass over a row."""

    def _emit_anchor(self, node: Node, at: Index) -> Emission:
        if node not in self.writer.memo:
            operands = []
            for operand in node.operands:
                operands.append((yield operand, at, ()))
            is_of_tuples = node.op is associative_scan
            tile = scan_tuples(self, node, operands) if is_of_tuples else self.scan(node, *operands)
            self.writer.memo[node] = convert(tile, node.result.dtype)
        return self.writer.memo[node]


def emit_reduction(writer: Writer, nest: ReductionNest) -> None:
    reducer = _Rows(writer, "xr")
    if nest.part_size:
        _emit_rows_and_columns(reducer)
        return
    writer.start_variable("x", f"{writer.program_id} * X_BLOCK")
    if writer.schedule.has_long_rows:
        _emit_long_rows(reducer)
        return
    writer.start_variable("r", "")
    _reduce_whole_rows(reducer)
    store_all(reducer, writer.schedule.body.outputs)


def _reduce_whole_rows(reducer: Reducer) -> None:
    for node in reducer.writer.schedule.body:
        if one_hot := one_hot_sum(node, reducer.writer.schedule.nest):
            reducer.sum_one_hot(node, one_hot)
        elif isinstance(node.op, Reduce):
            reducer.finish(node, reducer.operand(node))


def _emit_rows_and_columns(reducer: Reducer) -> None:
    """A program loops over its part of the rows, and accumulates their columns as it goes."""
    writer, body = reducer.writer, reducer.writer.schedule.body
    column_sums = [node for node in body if isinstance(node.op, Partial)]

    def step() -> None:
        _reduce_whole_rows(reducer)
        for node in column_sums:
            reducer.accumulate(node)
        store_all(reducer, [value for value in body.outputs if value.node not in column_sums])

    writer.write(f"part = {writer.program_id}")
    writer.start_variable("r", "")
    reducer.loop("x", step, column_sums)
    for node in column_sums:
        reducer.finish(node)
    store_all(reducer, [node.result for node in column_sums])


def _emit_long_rows(reducer: Reducer) -> None:
    """A row of several blocks is read once for each pass, and again if its stores must wait."""
    schedule = reducer.writer.schedule
    outputs, passes = schedule.body.outputs, row_passes(schedule.body)
    along_row = [x for x in outputs if schedule.stores[x].loops == schedule.nest.domain]
    stores_wait = needs_a_storing_pass(schedule.body, schedule.nest, schedule.stores)
    for members in passes:
        _emit_pass(reducer, members, along_row if members is passes[-1] and not stores_wait else [])
    if stores_wait:
        reducer.loop("r", lambda: store_all(reducer, along_row))
    store_all(reducer, [value for value in outputs if value not in along_row])


def _emit_pass(reducer: Reducer, members: list[PassMember], stored: Sequence[Value]) -> None:
    looped = []
    for node, online in members:
        if one_hot := one_hot_sum(node, reducer.writer.schedule.nest):
            reducer.sum_one_hot(node, one_hot)
        else:
            looped.append((node, online))
    # An online softmax finds the maximum of its elements anyway.
    softmaxes = {(x.x, reducer.reads[node]): node for node, x in looped if x and x.is_exponential}
    peaks = (node for node, _ in looped if node.op in (reduce_max, reduce_peak))
    maxima = {x: y for x in peaks if (y := softmaxes.get((x.operands[0], reducer.reads[x])))}
    looped = [each for each in looped if each[0] not in maxima]

    def step() -> None:
        for node, online in looped:
            if online:
                accumulate_online(reducer, node, online)
            else:
                reducer.accumulate(node)
        store_all(reducer, stored)

    if looped:
        reducer.loop("r", step, [node for node, online in looped if not online])
    for node, softmax in maxima.items():
        reducer.define(node, reducer.accumulators[softmax, "max"])
    for node, online in looped:
        if online:
            finish_online(reducer, node, online)
        else:
            reducer.finish(node)
