"""After grouping: let the kernel that computes an input's new value store it in place.

That is safe if no later step reads the input, and the kernel itself reads each element only where
it writes it. Otherwise the value is stored elsewhere first, and a last kernel copies it.
"""

from __future__ import annotations

from collections import Counter

from triweld.fusion.loops.spec import make_kernel, nest_of
from triweld.fusion.memory.hazards import read_by
from triweld.fusion.memory.layout import overwritten, strides_of
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.group import body_of
from triweld.graph.ops.memory import alias, materialize, write
from triweld.graph.program import Program, extract
from triweld.graph.symbolic.indexing import flatten
from triweld.support.names import Namer


def place_writes(program: Program, model: TimeModel) -> Program:
    writes = [node for node in program if node.op is write]
    if not writes:
        return program
    last_read = _last_reads(program)
    kept = {*program.outputs, *(node.operands[0] for node in program if node.op is alias)}
    times_written = Counter(node.operands[1] for node in writes)
    wanted = {
        value: target
        for target, value in (node.operands for node in writes)
        if value not in kept and times_written[value] == 1
    }
    positions = {node: position for position, node in enumerate(program)}
    done: set[Value] = set()

    def visit(node: Node, original: Node) -> list[Value] | None:
        if node.op is write:
            if original.operands[1] in done:
                return [node.operands[1]]
            if _storage_of(node.operands[1]) is node.operands[0]:
                return None  # puts have done it; the node only keeps them from being dropped
            body, operands = extract("group", [node], node.results)
            reason = "an input is overwritten only after its last read"
            return list(make_kernel(body, operands, None, {body.inputs[-1].name: reason}).results)
        changed = node
        for slot, value in enumerate(original.results):
            target = wanted.get(value)
            if target is not None and last_read.get(target, -1) <= positions[original]:
                fused = _writing_in_place(changed, slot, target, model)
                changed = fused or changed
                done.update([value] if fused else [])
        return None if changed is node else list(changed.results)

    return program.rebuild_with_originals(visit)


def _storage_of(value: Value) -> Value | None:
    """The first in a line of values that overwrite each other, unless `value` is that."""
    first = None
    while (earlier := overwritten(value)) is not None:
        first = value = earlier
    return first


def _last_reads(program: Program) -> dict[Value, float]:
    """For each input, the position of its last reader. One with an alias is read for ever."""
    last: dict[Value, float] = {}
    for position, node in enumerate(program):
        for value in read_by(node):
            last[value] = max(last.get(value, -1), float("inf") if node.op is alias else position)
    return last


def _writing_in_place(node: Node, slot: int, target: Value, model: TimeModel) -> Node | None:
    """The kernel with its result `slot` stored into the input `target`, if that is safe."""
    body = body_of(node)
    buffer = None if body is None else body.outputs[slot].made_by(materialize)
    if body is None or buffer is None:
        return None
    operands = list(node.operands)
    if target not in operands:
        operands.append(target)
        name = Namer(value.name for value in body.inputs).numbered("in")
        body = body.replace(inputs=[*body.inputs, Input(name, target.type)])
    inner = body.inputs[operands.index(target)]
    body = body.rebuild_with_originals(
        lambda new, old: write(inner, *new.operands) if old is buffer else None
    )
    changed = make_kernel(body, operands, node.attrs["spec"].kind, node.attrs["reasons"])
    nest = nest_of(changed)
    stores, loads = nest.accesses(body, lambda value: model.memory_order(strides_of(value)))
    store = stores[body.outputs[slot]]
    # Programs that share an element would still be reading it when the first of them writes it.
    is_shared = "m" in nest.extents and store.loops != nest.domain
    offsets = {flatten(access.at, inner.shape) for access in [store, *loads[inner]]}
    return None if is_shared or len(offsets) > 1 else changed
