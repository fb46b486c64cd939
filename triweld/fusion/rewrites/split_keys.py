"""Flash-Decoding: attention with few queries splits its keys over programs.

Each part gives its own row max, and its accumulators relative to that. A small kernel rescales and
adds them. The parts take spans of keys in turn, so a cache that is only partly filled still keeps
all the programs busy.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

import torch

from triweld.fusion.attention.legality import AttentionNest, match_attention
from triweld.fusion.attention.nest import ROW, TILE
from triweld.fusion.loops.nest import NotOneKernel
from triweld.fusion.loops.parts import unflattened
from triweld.fusion.loops.spec import make_kernel, nest_of
from triweld.fusion.rewrites.merging import finite, rescaling
from triweld.fusion.rewrites.shared_keys import batched_operand, with_shared_keys
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.group import spec_of
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.reductions import reduce_sum
from triweld.graph.ops.views import (
    expanded,
    is_plain_view,
    look_through_views,
    narrow,
    reshaped,
    transpose,
    view_base,
)
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program, collect, extract, inline, producers
from triweld.graph.symbolic.expressions import Size, ceil_divide, product, variables_of
from triweld.graph.symbolic.indexing import Index, flatten
from triweld.graph.types import widened

SPLITS = (2, 4, 8, 16, 32, 64, 128, 256)


@graph_pass(level=2, built_in=True)
def split_keys(program: Program, context: PassContext) -> Program:
    """Split the keys of attention with few queries. Heads that share keys are first made one."""
    model = FusionSettings.of(context).model

    def visit(kernel: Node) -> list[Value] | None:
        if (spec := spec_of(kernel)) is None or spec.kind != "attention":
            return None
        nest, operands, reasons = nest_of(kernel), list(kernel.operands), kernel.attrs["reasons"]
        body = kernel.attrs["body"]
        if not (isinstance(nest, AttentionNest) and _is_decoding(body, nest, model)):
            return None
        body = with_shared_keys(body, nest, model)
        if body is not kernel.attrs["body"]:
            kernel = make_kernel(body, operands, "attention", reasons)
            nest = match_attention(body)
        if _is_decoding(body, nest, model) and (parts := _best_split(nest, model)) > 1:
            with contextlib.suppress(NotOneKernel):
                return inline(_Split(body, nest, parts, model).program(), operands)
        return list(kernel.results)

    return program.rebuild(visit)


def _is_decoding(body: Program, nest: AttentionNest, model: TimeModel) -> bool:
    """Whether it is inference with few queries, which are the rows of both of its two GEMMs."""
    if nest.softmax is None or len(nest.gemms) != 2 or any(x.operands[2:] for x in nest.gemms):
        return False
    is_saved = any(nest.index_maps[x].loops == ROW for x in body.outputs)  # for a backward
    if is_saved or not 0 < model.guess(nest.extents["m"]) <= model.target.most_decoding_rows:
        return False
    for node in nest.gemms:
        index_map = nest.index_maps.get(node.result)
        if index_map is None or index_map.loops is None:
            return False
        (last,) = index_map.loops - ROW
        is_upright = node.result.shape[-2:] == (nest.extents["m"], nest.extents[last])
        if not (is_upright and _runs_over(nest, node.result, index_map.at, "bm" + last)):
            return False
    scores, weighted = nest.gemms
    return nest.is_tile(scores.result) and nest.is_tile(weighted.operands[0])


def _runs_over(nest: AttentionNest, value: Value, at: Index, loops: str) -> bool:
    """Whether these loops, the outermost first, meet the elements of `value` in order."""
    extents = tuple(nest.extents[name] for name in loops)
    in_order = flatten(tuple(map(nest.counter, loops)), extents)
    return value.type.numel == product(extents) and flatten(at, value.shape) == in_order


def _best_split(nest: AttentionNest, model: TimeModel) -> int:
    batch, rows, keys = (model.guess(nest.extents[name]) for name in "bmj")
    heads = [
        model.guess(x) for x in (contracted_size(nest.gemms[0]), nest.gemms[1].result.shape[-1])
    ]
    dtype, target = nest.gemms[0].operands[0].dtype, model.target
    streamed = batch * keys * sum(heads) * dtype.itemsize
    whole = Work(streamed, flops=2 * batch * rows * keys * sum(heads), dtype=dtype, programs=batch)
    whole = whole._replace(cached_bytes=streamed)
    options = {
        n: [whole._replace(programs=batch * n), Work(2 * n * batch * rows * heads[1] * 4)]
        for n in SPLITS
        if keys >= n * target.span_of_keys
    }
    best = min(options, key=lambda n: sum(map(model.seconds, options[n])), default=1)
    return best if best > 1 and batch and model.prefers_split(whole, options[best]) else 1


class _Split:
    """The body again, with tiles as `[b, part, m, key]` and rows as `[b, part, m, column]`."""

    def __init__(self, body: Program, nest: AttentionNest, parts: int, model: TimeModel) -> None:
        if nest.softmax is None or any(nest.conditions.values()):
            raise NotOneKernel("a select after its softmax needs the whole row")
        self.body, self.nest, self.softmax, self.parts = body, nest, nest.softmax, parts
        self.span = model.target.span_of_keys
        self.batch, self.rows, self.keys = (nest.extents[name] for name in "bmj")
        self.columns = nest.gemms[1].result.shape[-1]
        self.late = {x.value for factors in nest.row_factors.values() for x in factors}
        self.partials: dict[Node, Value] = {}  # of each accumulator
        self.tiles: dict[Value, Value] = {}
        self.merged: dict[Value, Value] = {}
        self.now: dict[Value, Value] = {}  # what follows the loop, in its own shape

    def program(self) -> Program:
        seen: dict[Node, None] = {}
        for node in self.body:
            if node in self.nest.accumulators:
                self.partials[node] = self._partial(node)
            elif self.nest.is_tile(node.result):
                self.tiles[node.result] = self._tile(node)
            made = self.partials.get(node, self.tiles.get(node.result, node.result))
            collect(producers([made]), seen, node.origin)  # the new ops keep the user's line
        nodes = collect(producers(self.partials.values()), {})
        if not set(self.nest.gemms).isdisjoint(nodes):
            raise NotOneKernel("its scores are read in another order")
        body, operands = extract("attention", nodes, list(self.partials.values()))
        kernel = make_kernel(dce(body), operands, "attention")
        self.partials = dict(zip(self.partials, kernel.results))
        for node in self.body:
            if not self.nest.is_tile(node.result):
                self._follow(node)
                collect(producers([self._now(node.result)]), seen, node.origin)
        return Program(self.body.name, self.body.inputs, map(self._now, self.body.outputs))

    def _in_parts(self, x: Value, axis: int) -> Value:
        """`[b, ., .]` as `[b, part, ., .]`, with its `axis` of keys dealt out in spans."""
        turns = ceil_divide(self.keys, self.parts * self.span)
        x = unflattened(x, axis, (turns, self.parts * self.span), 0)
        x = reshaped(x, (*x.shape[: axis + 1], self.parts, self.span, *x.shape[axis + 2 :]))
        x = transpose(x, order=(0, axis + 1, *(k for k in range(1, 5) if k != axis + 1)))
        return reshaped(x, (*x.shape[: axis + 1], turns * self.span, *x.shape[axis + 3 :]))

    def _tile(self, node: Node) -> Value:
        value, nest = node.result, self.nest
        if not _runs_over(nest, value, nest.index_maps[value].at, "bmj"):
            raise NotOneKernel("its scores are read in another order")
        if node.op is matmul:
            queries, keys = batched_operand(node, 0), self._in_parts(batched_operand(node, 1), 2)
            queries = reshaped(queries, (self.batch, 1, *queries.shape[1:]))
            return matmul(queries, keys, alpha=node.attrs["alpha"], dtype=value.dtype)
        if value is self.softmax.weights:
            shift = finite(self.partials[self.softmax.row_max])
            return p.converted(p.exp(self._scores - shift), value.dtype)
        return _copied(node, self.tiles, self._as_a_tile)

    def _as_a_tile(self, x: Value, shape: tuple[Size, ...]) -> Value:
        if view_base(x) in self.late:  # it multiplies the merged accumulators instead
            return fill_constant(shape=(1,), value=1, dtype=x.dtype)
        whole = reshaped(expanded(x, shape), (self.batch, self.rows, self.keys))
        at = look_through_views(whole, tuple(map(self.nest.counter, "bmj")))[1]
        if "j" not in variables_of(at):
            first = narrow(whole, axis=2, start=0, length=1)
            return reshaped(first, (self.batch, 1, self.rows, 1))
        if self.softmax.weights in self.tiles and self.keys % (self.parts * self.span) != 0:
            raise NotOneKernel("its padding could make NaN of a weight of zero")
        return self._in_parts(whole, 2)

    @functools.cached_property
    def _scores(self) -> Value:
        """The tile of scores, with `-inf` for the keys that only pad the last spans."""
        scores = self.tiles[self.softmax.scores.value]
        each = scores.shape[-1]
        if self.parts * each == self.keys:
            return scores
        spans = reshaped(iota(size=self.parts * each), (each // self.span, self.parts, self.span))
        positions = reshaped(transpose(spans, order=(1, 0, 2)), (self.parts, 1, each))
        return p.select(positions < self.keys, scores, -math.inf)

    def _partial(self, node: Node) -> Value:
        if node is self.softmax.row_max:
            return node.op(self._scores, axes=3, keepdim=True)
        tile = self.tiles[self.nest.accumulators[node].value]
        if node.op is not matmul:
            return reduce_sum(p.widen(tile), axes=3, keepdim=True)
        values = self._in_parts(batched_operand(node, 1), 1)
        return matmul(tile, values, alpha=node.attrs["alpha"], dtype=widened(tile.dtype))

    def _follow(self, node: Node) -> None:
        """Rebuild an op that follows the loop. Each column merges its row's statistics itself."""
        value, index_map = node.result, self.nest.index_maps.get(node.result)
        loops = "bm" + "".join(sorted((index_map.loops or ROW) - TILE)) if index_map else ""
        is_in_order = index_map is not None and _runs_over(self.nest, value, index_map.at, loops)
        if node in self.partials:
            if not is_in_order:
                raise NotOneKernel("its rows are in another order")
            self.merged[value] = p.converted(self._merge(node), value.dtype)
        elif is_in_order and any(x in self.merged for x in node.operands):
            self.merged[value] = _copied(node, self.merged, self._as_rows)
        else:
            self.now[value] = node.with_operands(list(map(self._now, node.operands))).result

    def _merge(self, node: Node) -> Value:
        shape = self.batch, self.parts, self.rows, self.columns
        row_max = expanded(self.partials[self.softmax.row_max], shape)
        if node is self.softmax.row_max:
            return node.op(row_max, axes=1, keepdim=True)
        scale = rescaling(row_max, self._of_a_row(*self.softmax.shift[:2]))
        total = reduce_sum(self.partials[node] * scale, axes=1, keepdim=True)
        for role, value, at in self.nest.row_factors[node]:
            factor = p.converted(self._of_a_row(value, at), total.dtype)
            total = total * factor if role == "times" else total / factor
        if isinstance(self.keys, int):
            return total
        return p.select(fill_constant(shape=(), value=self.keys, dtype=torch.int64) > 0, total, 0.0)

    def _of_a_row(self, value: Value, at: Index) -> Value:
        value, at = look_through_views(value, at)
        if not _runs_over(self.nest, value, at, "bm"):
            raise NotOneKernel("a row is scaled by the statistics of another")
        return self.merged[value] if value in self.merged else self._as_rows(value, value.shape)

    def _as_rows(self, x: Value, shape: tuple[Size, ...]) -> Value:
        columns = 1 if product(shape) == self.batch * self.rows else self.columns
        return reshaped(expanded(self._now(x), shape), (self.batch, 1, self.rows, columns))

    def _now(self, value: Value) -> Value:
        if value in self.merged and value not in self.now:
            columns = 1 if value.type.numel == self.batch * self.rows else self.columns
            merged = self.merged[value]
            if merged.shape[3] != columns:
                merged = narrow(merged, axis=3, start=0, length=1)
            self.now[value] = reshaped(merged, value.shape)
        return self.now.get(value, value)


def _copied(
    node: Node, known: dict[Value, Value], reshape: Callable[[Value, tuple[Size, ...]], Value]
) -> Value:
    """An elementwise op on the new forms of its operands. A view changes nothing there."""
    if is_plain_view(node.result):
        return known[node.operands[0]]
    if not isinstance(node.op, p.Pointwise):
        raise NotOneKernel(f"{node.op.name} does not fit the parts")
    operands = []
    for x, dtype in zip(node.operands, node.op.input_dtypes(node)):
        new = x if x.weak else known[x] if x in known else reshape(x, node.result.shape)
        operands.append(new if x.weak else p.converted(new, dtype))
    return p.converted(node.op(*operands, **node.attrs), node.result.dtype)
