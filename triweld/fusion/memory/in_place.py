"""An update of a few elements of an input, such as a cache, touches only those elements."""

from __future__ import annotations

from collections import Counter

from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import iota
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import write
from triweld.graph.ops.views import along, narrow, overlay
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size


def updates_in_place(program: Program) -> dict[Value, Node]:
    """The inputs that nothing reads but the put or overlay that makes their new value."""
    reads = Counter(value for node in program for value in node.operands)
    returned = set(program.outputs)
    return {
        target: update
        for target, value in (node.operands for node in program if node.op is write)
        if (update := value.made_by(put, overlay)) is not None and update.operands[0] is target
        if reads[target] == 2 and returned.isdisjoint([target, value])
    }


def small_overlays_as_puts(program: Program, model: TimeModel) -> Program:
    """A slice assignment (`overlay`) would load and store all of the input. A scatter does not."""
    small = {
        node
        for target, node in updates_in_place(program).items()
        if node.op is overlay and 2 * model.bytes(node.operands[1]) <= model.bytes(target)
    }

    def visit(node: Node, original: Node) -> Value | None:
        if original not in small:
            return None
        return as_put(node.operands[0], node.operands[1], **node.attrs)

    return program.rebuild_with_originals(visit) if small else program


def as_put(x: Value, patch: Value, axis: int, start: Size, step: Size) -> Value:
    """What `overlay` gives, by writing only the patch."""
    indices = [iota(size=size) for size in x.shape]
    span = {"start": start, "step": step, "length": patch.shape[axis]}
    indices[axis] = narrow(indices[axis], axis=0, **span)
    return put(x, patch, *(along(index, k, x.rank) for k, index in enumerate(indices)))
