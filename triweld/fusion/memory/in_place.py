"""An update of a few elements of an input, such as a cache, touches only those elements.

A write through views arrives as a copy of the view, its update, and an overlay back into each
enclosing view. Here all that becomes one `put` into the input, and puts run in place.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from triweld.fusion.memory.places import (
    WRITABLE_VIEWS,
    are_the_same_place,
    assigned,
    is_shallow,
    scattered,
    slice_under,
    start_of,
    viewed,
    views_in,
)
from triweld.fusion.memory.sparse_scatters import scatters_as_puts
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import alias, materialize, write
from triweld.graph.ops.views import overlay, view_base
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import dense_strides

BYTES_OF_A_LAUNCH = 1 << 15  # a tensor that is smaller is sooner copied than given one more kernel


class _Step(NamedTuple):
    """A put or an overlay. `place` is its result, as a view of the input."""

    node: Node
    place: Value
    changes: bool  # an overlay does not if it puts a view back where that came from


@graph_pass(built_in=True)
def scatter_writes(program: Program, context: PassContext) -> Program:
    """Make the small updates of an input, through any views, scatters into that input."""
    settings = FusionSettings.of(context)
    # `order_scatters` would hand them to torch. `cluster` makes them later.
    return program if settings.flags.deterministic else writes_as_puts(program, settings.model)


def writes_as_puts(program: Program, model: TimeModel) -> Program:
    program = scatters_as_puts(program, _sole_writes(program), model)
    steps: dict[Node, _Step] = {}
    reads = Counter(value for node in program for value in node.operands)
    versions: dict[Value, Value] = {}
    for target, value in _sole_writes(program).items():
        found = _Tracer(target).steps(value, target, target)
        if found and _are_small(found, reads[target] > 2, model):
            steps |= {step.node: step for step in found}
            versions[target] = target

    def visit(node: Node, original: Node) -> Value | None:
        if node.op is write and (target := node.operands[0]) in versions:
            return write(target, versions[target], **node.attrs)
        if (step := steps.get(original)) is None:
            return None
        target = view_base(step.place)
        if node.op is put:
            versions[target] = scattered(versions[target], step.place, node)
        elif step.changes:
            place = slice_under(node, step.place)
            versions[target] = assigned(versions[target], place, node.operands[1])
        return viewed(versions[target], views_in(step.place))

    return _aliasing_the_inputs(program.rebuild_with_originals(visit)) if steps else program


def puts_in_place(program: Program) -> dict[Value, list[Node]]:
    """The inputs whose new value is made by puts into them alone, with those puts, last first."""
    found = {}
    for target, value in _sole_writes(program).items():
        chain = []
        while (node := value.made_by(put)) is not None:
            chain.append(node)
            value = node.operands[0]
        if chain and value is target:
            found[target] = chain
    return found


def _aliasing_the_inputs(program: Program) -> Program:
    """Cut a library call's operand from the updated input, and not from a copy of its view."""
    in_place = {node for chain in puts_in_place(program).values() for node in chain}
    returned = set(program.outputs)
    buffers: dict[Value, Value] = {}

    def visit(node: Node, original: Node) -> Value | None:
        if original in in_place:
            buffers[node.result] = materialize(node.result)
        copy = node.operands[0].made_by(materialize) if node.op is alias else None
        if copy is None or original.result in returned:
            return None
        view, whole = copy.operands[0], buffers.get(view_base(copy.operands[0]))
        start = None if whole is None else start_of(view, node.attrs["of"])
        if whole is None or start is None:
            return None
        moved = {"offset": node.attrs["offset"] + start, "of": dense_strides(whole.shape)}
        return alias(whole, **node.attrs | moved)

    return program.rebuild_with_originals(visit)


def _sole_writes(program: Program) -> dict[Value, Value]:
    """The new value of each input that is written once, if neither of the two is returned."""
    writes = [node.operands for node in program if node.op is write]
    times, returned = Counter(target for target, _ in writes), set(program.outputs)
    return {x: new for x, new in writes if times[x] == 1 and returned.isdisjoint([x, new])}


def _are_small(steps: list[_Step], is_also_read: bool, model: TimeModel) -> bool:
    """Whether puts beat one kernel of overlays, which loads and stores all of the input."""
    if any(step.node.op is put for step in steps):
        return True
    patches = [step.node.operands[1] for step in steps if step.changes]
    launches = len(patches) * (1 + is_also_read) - 1
    moved = 2 * sum(map(model.bytes, patches)) + launches * BYTES_OF_A_LAUNCH
    return bool(patches) and moved <= model.bytes(view_base(steps[0].place))


class _Tracer:
    """Follows the new value of an input back to its old one."""

    def __init__(self, target: Value) -> None:
        self.places = {target: target}

    def steps(self, value: Value, start: Value, wanted: Value) -> list[_Step] | None:
        """The updates since `start`, if they all lie in the place `wanted` and `value` is that."""
        chain, base = [], view_base(value)
        while base not in self.places and (node := base.made_by(put, overlay)) is not None:
            chain.append(node)
            base = view_base(node.operands[0])
        if base is not start or any(x.result.type.numel != value.type.numel for x in chain):
            return None
        steps = []
        for node in reversed(chain):
            x, new = node.operands[:2]
            if (place := self._place_of(x)) is None:
                return None
            inner = None
            if node.op is overlay:
                inner = self.steps(new, view_base(x), slice_under(node, place))
            steps += [*(inner or ()), _Step(node, place, changes=inner is None)]
            self.places[node.result] = place
        place = self._place_of(value)
        return steps if place is not None and are_the_same_place(place, wanted) else None

    def _place_of(self, value: Value) -> Value | None:
        if any(view.op not in WRITABLE_VIEWS for view in views_in(value)):
            return None
        place = viewed(self.places[view_base(value)], views_in(value))
        return place if is_shallow(place) else None
