"""The order in which a loop meets memory.

A flat loop over several axes is a mixed-radix number. Each *digit* has a stride of its own.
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
from triweld.graph.symbolic.indexing import Index, Shape, counter, offset_of


class Digit(NamedTuple):
    loop: str
    size: Size
    stride: int  # in elements, at the hinted sizes


def step_of(offset: Size, loop: str, model: TimeModel, iterations: Size = 1) -> int:
    """How far an offset moves in the loop's first `iterations`."""
    start = dict.fromkeys(variables_of([offset]), 0)
    return model.guess(substitute(offset, start | {loop: iterations}) - substitute(offset, start))


def likely_steps(x: Value, strides: Mapping[Value, Shape], model: TimeModel) -> list[int]:
    """Before grouping: the stride of each axis of a view, which is 0 for an axis of size 1."""
    names = [f"axis{k}" for k in range(x.rank)]
    base, at = look_through_views(x, tuple(map(counter, names, x.shape)))
    offset = offset_of(at, strides_of(base, strides))
    return [step_of(offset, name, model) for name in names]


def digits_of(offset: Size, loop: str, extent: Size, model: TimeModel) -> list[Digit]:
    """The most significant first. Their sizes multiply to `extent`."""
    units = sorted({1, extent, *_units(offset, loop)}, key=model.guess)
    sizes = [exact_quotient(high, low) for low, high in pairwise(units)]
    if None in sizes or (units[0], units[-1]) != (1, extent):
        return [Digit(loop, extent, abs(step_of(offset, loop, model)))]
    digits: list[Digit] = []
    for unit, size in ((unit, size) for unit, size in zip(units, sizes) if size is not None):
        stride = abs(step_of(offset, loop, model, unit))
        if digits and stride == digits[-1].stride * model.guess(digits[-1].size):
            digits[-1] = digits[-1]._replace(size=digits[-1].size * size)
        else:
            digits.append(Digit(loop, size, stride))
    return digits[::-1]


def _units(offset: Size, loop: str) -> Iterator[Size]:
    """The values of the loop at which a quotient or a remainder in `offset` turns over."""
    for atom in atoms_of(offset):
        if atom.kind in ("//", "%") and loop in atom.variables:
            yield from _units(atom.args[0], loop)
            if (unit := _unit_of(atom.args[0], loop)) is not None:
                yield unit * atom.args[1]


def _unit_of(index: Size, loop: str) -> Size | None:
    """How many iterations make `index` one larger, if it is a run of the loop's digits."""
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
