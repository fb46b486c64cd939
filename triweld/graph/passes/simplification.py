"""Rewrites that keep every bit: identities, and chains of transposes, reshapes and casts."""

from __future__ import annotations

import torch

from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops import reductions as r
from triweld.graph.ops import views as v
from triweld.graph.ops.arithmetic import identity, scale
from triweld.graph.ops.lookup import put, take, walks_in_order
from triweld.graph.passes.rewriting import Capture, Pattern, RuleSet, is_number
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Axes, Shape, picked
from triweld.graph.types import QUARTER_FLOATS

X, Y, INNER, OUTER = map(Capture, ("x", "y", "inner", "outer"))
INDICES = [[Capture(f"index{k}") for k in range(rank)] for rank in range(1, 5)]
REDUCTIONS = (r.reduce_sum, r.reduce_prod, r.reduce_max, r.reduce_min, r.reduce_peak)

remove_identity = RuleSet("remove_identity", built_in=True)
simplify = RuleSet("simplify", built_in=True)


def keeps_type(root: Value, x: Value) -> bool:
    return root.type == x.type and not x.weak


@remove_identity.rule(
    *(Pattern(op, X) for op in (identity, p.cast, v.reshape, v.restate, v.broadcast_to, v.concat)),
    Pattern(v.narrow, X, start=0, step=1),
    Pattern(v.flip, X, axes=()),
    Pattern(v.overlay, Y, X, start=0, step=1),
    Pattern(scale, X, scale=1.0, bias=0.0),
    where=keeps_type,
)
def drop_op_that_changes_nothing(x: Value) -> Value:
    return x


@remove_identity.rule(Pattern(v.transpose, X, order=OUTER))
def drop_transpose_in_place(x: Value, outer: Axes) -> Value | None:
    return x if outer == tuple(range(x.rank)) else None


@remove_identity.rule(
    Pattern(p.multiply, X, Y),
    Pattern(p.divide, X, Y),
    where=lambda root, x, y: is_number(y, 1) and keeps_type(root, x),
)
def drop_times_one(x: Value) -> Value:
    return x


@remove_identity.rule(Pattern(p.add, X, Y), where=keeps_type)
def drop_plus_zero(x: Value, y: Value) -> Value | None:
    """Drop `+ 0` of integers and `+ -0.0` of floats. `+ 0.0` would change -0.0."""
    return x if is_number(y, -0.0 if x.dtype.is_floating_point else 0) else None


@remove_identity.rule(Pattern(p.subtract, X, Y), where=keeps_type)
def drop_minus_zero(x: Value, y: Value) -> Value | None:
    return x if is_number(y, 0) else None


@remove_identity.rule(*(Pattern(take, X, *indices) for indices in INDICES))
def drop_gather_in_order(root: Value, x: Value) -> Value | None:
    assert root.node is not None
    return v.reshaped(x, root.shape) if walks_in_order(x, root.node.operands[1:]) else None


@remove_identity.rule(*(Pattern(put, X, Y, *indices, add=True) for indices in INDICES))
def drop_scatter_in_order(root: Value, x: Value, y: Value) -> Value | None:
    assert root.node is not None
    is_once_each = y.type.numel == x.type.numel and walks_in_order(x, root.node.operands[2:])
    return x + v.reshaped(y, x.shape) if is_once_each else None


@simplify.rule(Pattern(v.transpose, Pattern(v.transpose, X, order=INNER), order=OUTER))
def merge_transposes(x: Value, inner: Axes, outer: Axes) -> Value:
    order = tuple(inner[axis] for axis in outer)
    return x if order == tuple(range(x.rank)) else v.transpose(x, order=order)


@simplify.rule(Pattern(v.reshape, Pattern(v.reshape, X), shape=OUTER))
def merge_reshapes(x: Value, outer: Shape) -> Value:
    return v.reshaped(x, outer)


@simplify.rule(Pattern(v.broadcast_to, Pattern(v.broadcast_to, X), shape=OUTER))
def merge_broadcasts(x: Value, outer: Shape) -> Value:
    return v.expanded(x, outer)


@simplify.rule(
    Pattern(v.narrow, Pattern(v.narrow, X, axis=Y, start=INNER, step=1), axis=Y, start=OUTER)
)
def merge_narrows(root: Value, x: Value, inner: Size, outer: Size) -> Value:
    assert root.node is not None
    return v.narrow(x, **root.node.attrs | {"start": inner + outer})


@simplify.rule(Pattern(p.cast, Pattern(p.cast, X, dtype=INNER), dtype=OUTER))
def skip_exact_cast(x: Value, inner: torch.dtype, outer: torch.dtype) -> Value | None:
    # Going from an integer through a float would saturate where a direct cast wraps.
    changes_route = inner.is_floating_point and not (
        x.dtype.is_floating_point or outer.is_floating_point
    )
    if not _holds_exactly(inner, x.dtype) or (changes_route and outer != x.dtype):
        return None
    return p.converted(x, outer)


@simplify.rule(Pattern(p.negative, Pattern(p.negative, X)), where=keeps_type)
def cancel_negations(x: Value) -> Value:
    return x


@simplify.rule(*(Pattern(op, X, axes=INNER) for op in REDUCTIONS))
def reduce_one_element(root: Value, x: Value, inner: Axes) -> Value | None:
    if any(size != 1 for size in picked(x.shape, inner)):
        return None
    alone = v.reshaped(p.converted(x, root.dtype), root.shape)
    return alone + 0 if root.made_by(r.reduce_sum) else alone  # a sum starts from +0.0


def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if wide in QUARTER_FLOATS or narrow in QUARTER_FLOATS:  # torch promotes neither
        return wide == narrow or (wide.is_floating_point and wide not in QUARTER_FLOATS)
    if narrow.is_floating_point or narrow == torch.bool or not wide.is_floating_point:
        return torch.promote_types(wide, narrow) == wide
    return torch.iinfo(narrow).max * torch.finfo(wide).eps <= 2
