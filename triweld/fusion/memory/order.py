"""The order in which a loop meets memory.

A flat loop over several axes is a nest of *subloops*, each with a stride of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from triweld.fusion.limits import MOST_TRACED_OPS
from triweld.fusion.memory.layout import strides_of
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Value
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.patches import covering_windows
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.views import View, is_plain_view, look_through_views
from triweld.graph.symbolic.expressions import (
    Size,
    as_atom,
    atoms_of,
    exact_quotient,
    substitute,
    variables_of,
)
from triweld.graph.symbolic.indexing import Index, Shape, counters, offset_of


class Subloop(NamedTuple):
    loop: str
    size: Size
    stride: int  # in elements, at the hinted sizes


def step_of(offset: Size, loop: str, model: TimeModel, iterations: Size = 1) -> int:
    """How far an offset moves in the loop's first `iterations`."""
    start = dict.fromkeys(variables_of([offset]), 0)
    return model.guess(substitute(offset, start | {loop: iterations}) - substitute(offset, start))


def likely_steps(x: Value, strides: Mapping[Value, Shape], model: TimeModel) -> list[int]:
    """Before grouping: the stride of each axis of a view, which is 0 for an axis of size 1."""
    base, at = look_through_views(x, counters(x.shape))
    return axis_steps(offset_of(at, strides_of(base, strides)), x.rank, model)


def axis_steps(offset: Size, rank: int, model: TimeModel) -> list[int]:
    """How far an offset moves with each of the `counters` of a shape."""
    return [step_of(offset, f"axis{k}", model) for k in range(rank)]


def subloops_of(offset: Size, loop: str, extent: Size, model: TimeModel) -> list[Subloop]:
    """A loop as those along which `offset` moves evenly, outermost first."""
    units = sorted({1, extent, *_units(offset, loop)}, key=model.guess)
    sizes = [exact_quotient(high, low) for low, high in pairwise(units)]
    if None in sizes or (units[0], units[-1]) != (1, extent):
        return [Subloop(loop, extent, abs(step_of(offset, loop, model)))]
    subloops: list[Subloop] = []
    for unit, size in ((unit, size) for unit, size in zip(units, sizes) if size is not None):
        stride = abs(step_of(offset, loop, model, unit))
        if subloops and stride == subloops[-1].stride * model.guess(subloops[-1].size):
            subloops[-1] = subloops[-1]._replace(size=subloops[-1].size * size)
        else:
            subloops.append(Subloop(loop, size, stride))
    return subloops[::-1]


def _units(offset: Size, loop: str) -> Iterator[Size]:
    """The values of the loop at which a quotient or a remainder in `offset` turns over."""
    for atom in atoms_of(offset):
        if atom.kind in ("//", "%") and loop in atom.variables:
            yield from _units(atom.args[0], loop)
            if (unit := _unit_of(atom.args[0], loop)) is not None:
                yield unit * atom.args[1]


def _unit_of(index: Size, loop: str) -> Size | None:
    """How many iterations make `index` one larger, if it counts some adjacent subloops."""
    if (atom := as_atom(index)) is None or atom.kind not in ("variable", "//", "%"):
        return None
    if atom.kind == "variable":
        return 1 if atom.name == loop else None
    unit = _unit_of(atom.args[0], loop)
    return unit if unit is None or atom.kind == "%" else unit * atom.args[1]


def likely_loads(
    value: Value, at: Index, strides: Mapping[Value, Shape]
) -> list[tuple[Value, Size]]:
    """Before grouping: the tensors that an elementwise value comes from, each with its offset."""
    found, pending, seen = [], [(value, at)], set[tuple[Value, Index]]()
    while pending and len(seen) < MOST_TRACED_OPS:
        value, at = read = pending.pop(0)
        if read in seen or value.weak or value.made_by(fill_constant, iota):
            continue
        seen.add(read)
        node, op = value.node, value.node and value.node.op
        # Other windows have their channels last. These lie in whichever order their image does.
        is_fused = isinstance(op, Pointwise) or is_plain_view(value) or op is covering_windows
        if node is not None and is_fused and isinstance(op, Pointwise | View):
            pending += [each[:2] for each in op.reads(node, at)]
        else:
            found.append((value, offset_of(at, strides_of(value, strides))))
    return found
