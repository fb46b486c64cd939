"""Computing only the rows that are read, as a classifier's first token or a decoder's last.

A slice moves back through the ops that treat each row by itself, and so through the GEMMs of a
model's last layer. It stops at a value that something else reads whole.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.reductions import Reduce
from triweld.graph.ops.views import narrow, reshape, reshaped
from triweld.graph.passes.base import graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, exact_quotient, product
from triweld.graph.symbolic.indexing import Shape, other_axes, replaced


class _Rows(NamedTuple):
    """A slice of the middle part of an axis that is taken as `[outer, extent, inner]`."""

    axis: int
    outer: Size
    extent: Size
    inner: Size
    start: Size
    length: int

    def shape_in(self, shape: Shape) -> Shape:
        return replaced(shape, self.axis, self.outer * self.length * self.inner)

    def of(self, x: Value) -> Value:
        outer, inner = ([n] * (n != 1) for n in (self.outer, self.inner))
        before, after = (*x.shape[: self.axis], *outer), (*inner, *x.shape[self.axis + 1 :])
        split = reshaped(x, (*before, self.extent, *after))
        rows = narrow(split, axis=len(before), start=self.start, length=self.length)
        return reshaped(rows, self.shape_in(x.shape))

    def before_a_reshape(self, shape: Shape, source: Shape) -> _Rows | None:
        """The same elements in the shape `source`, if they lie along one of its axes."""
        before = product(shape[: self.axis]) * self.outer
        after = product(shape[self.axis + 1 :]) * self.inner
        for axis in range(len(source)):
            outer = exact_quotient(before, product(source[:axis]))
            inner = exact_quotient(after, product(source[axis + 1 :]))
            if outer is not None and inner is not None:
                return self._replace(axis=axis, outer=outer, inner=inner)
        return None


_Needs = list[_Rows | None]  # of each operand; None is the whole of it


@graph_pass(level=2, built_in=True)
def prune_rows(program: Program) -> Program:
    """Have a GEMM that is read through just one slice, and the ops between, compute only that."""
    prunable = _read_in_part(program) if any(map(_rows_taken_by, program)) else {}
    pruned: dict[Value, Value] = {}

    def visit(node: Node, original: Node) -> Value | None:
        follows_a_gemm = not pruned.keys().isdisjoint(original.operands)
        if original not in prunable:  # then only the slice itself reads a pruned value
            return pruned[original.operands[0]] if follows_a_gemm else None
        if follows_a_gemm or node.op is matmul:
            rows, needs = prunable[original]
            operands = [
                pruned[old] if old in pruned else x if need is None else need.of(x)
                for x, old, need in zip(node.operands, original.operands, needs)
            ]
            shape = {"shape": rows.shape_in(node.result.shape)} if node.op is reshape else {}
            smaller = node.op.apply(*operands, **node.attrs | shape)
            smaller.origin, pruned[original.result] = node.origin, smaller.result
        return None

    has_a_gemm = any(node.op is matmul for node in prunable)
    return program.rebuild_with_originals(visit) if has_a_gemm else program


def _read_in_part(program: Program) -> dict[Node, tuple[_Rows, _Needs]]:
    """The nodes whose readers all want the same rows, and that can compute those alone."""
    wanted = defaultdict[Value, set[_Rows | None]](set, {x: {None} for x in program.outputs})
    found = {}
    for node in reversed(program.nodes):
        rows, *others = {each for x in node.results for each in wanted[x]} or {None}
        if rows is not None and not others and (needs := _needs_of(node, rows)):
            found[node] = rows, needs
        else:
            needs = [_rows_taken_by(node)] * len(node.operands)
        for x, need in zip(node.operands, needs):
            wanted[x].add(need)
    return found


def _rows_taken_by(node: Node) -> _Rows | None:
    """Those of a slice that leaves out at least half of an axis."""
    if node.op is not narrow or node.attrs["step"] != 1 or 0 in node.result.shape:
        return None
    axis, start, length = (node.attrs[name] for name in ("axis", "start", "length"))
    extent = node.operands[0].shape[axis]
    is_few = length == 1 if not isinstance(extent, int) else length in range(extent // 2 + 1)
    return _Rows(axis, 1, extent, 1, start, length) if is_few else None


def _needs_of(node: Node, rows: _Rows) -> _Needs:
    """What those rows of its result take of each operand. It is empty if the op mixes rows."""
    result = node.results[0]

    def aligned(x: Value, axis: int = rows.axis) -> _Rows | None:
        axis += x.rank - result.rank
        return rows._replace(axis=axis) if axis >= 0 and x.shape[axis] != 1 else None

    if isinstance(node.op, Pointwise):
        return list(map(aligned, node.operands))
    if type(node.op) is Reduce:
        kept = other_axes(node.operands[0].rank, node.attrs["axes"])
        return [rows if node.attrs["keepdim"] else rows._replace(axis=kept[rows.axis])]
    if node.op is matmul and rows.axis == result.rank - 2:
        left, _, *total = node.operands
        return [aligned(left, rows.axis + node.attrs["transpose_x"]), None, *map(aligned, total)]
    if node.op is reshape:
        earlier = rows.before_a_reshape(result.shape, node.operands[0].shape)
        return [] if earlier is None else [earlier]
    return []
