"""Before grouping, mark with `materialize` each value that needs a buffer, and give it just one.

A view never has a buffer of its own, so one that has to be in memory is copied. A `put` updates its
first operand in place, so that operand has to be a buffer which nothing reads later.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from triweld.fusion.limits import LONGEST_VIEW_CHAIN
from triweld.fusion.loops.kinds import is_fusible, nest_around, streamed_operands
from triweld.fusion.loops.operands import fused_operands
from triweld.fusion.memory.hazards import order_reads_before_puts, read_by
from triweld.fusion.memory.in_place import puts_in_place
from triweld.fusion.memory.layout import after_reading, strides_of
from triweld.fusion.settings import FusionSettings
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import constant, fill_constant, iota
from triweld.graph.ops.group import body_of, inside_its_group
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import alias, get_parameter, materialize, write
from triweld.graph.ops.patches import is_windowed
from triweld.graph.ops.views import broadcast_to, is_plain_view, look_through_views, view_base
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import atoms_of
from triweld.graph.symbolic.indexing import offset_of, same_layout

# Readers of these gain nothing from a buffer, and the last three do not own their results.
_NEVER_SHARED = (fill_constant, iota, broadcast_to, materialize, constant, alias, get_parameter)


def plan_buffers(program: Program, settings: FusionSettings) -> Program:
    chains = puts_in_place(program)

    def buffer_written_value(node: Node) -> Value | None:
        if node.op is not write or node.operands[0] in chains:
            return None
        return write(node.operands[0], materialize(node.operands[1]), **node.attrs)

    in_place = {node for chain in chains.values() for node in chain}
    program = _share_buffers(program.rebuild(buffer_written_value), in_place)
    program = order_reads_before_puts(_cut_chains_of_views(program), settings.model)
    return _buffer_operands(program, chains, fused_operands(program, settings))


def _cut_chains_of_views(program: Program) -> Program:
    """Put copies into a long chain of views, since a kernel cannot end at a view."""
    lengths: Counter[Value] = Counter()

    def visit(node: Node) -> Value | None:
        if not (node.results and is_plain_view(node.result)):
            return None
        lengths[node.result] = lengths[node.operands[0]] + 1
        return materialize(node.result) if lengths[node.result] > LONGEST_VIEW_CHAIN else None

    return program.rebuild(visit)


def _share_buffers(program: Program, in_place: set[Node]) -> Program:
    """Let the readers of a value read its first buffer, so that it is not stored twice."""
    first: dict[Value, Node] = {}
    for node in program:
        if node.op is materialize:
            first.setdefault(node.operands[0], node)
    absorbed: set[Node] = set()

    def redirect(node: Node, original: Node) -> list[Value] | None:
        if original in absorbed:
            return list(node.operands)
        results = list(node.results)
        for position, value in enumerate(original.results):
            if (buffer := first.get(value)) is None or node.op in _NEVER_SHARED:
                continue
            strides = buffer.attrs["strides"]
            if original in in_place:
                is_given_away = buffer.result in program.outputs
                if is_given_away or not same_layout(value.shape, strides_of(value), strides):
                    continue
            elif node.op is put and 0 not in strides:
                base = materialize(node.operands[0], strides=strides)
                results[position] = put(base, *node.operands[1:], **node.attrs)
            elif is_fusible(node):
                results[position] = materialize(results[position], strides=strides)
            elif not same_layout(value.shape, strides_of(value), strides):
                continue
            absorbed.add(buffer)
        return None if all(a is b for a, b in zip(results, node.results)) else results

    return program.rebuild_with_originals(redirect)


def _buffer_operands(
    program: Program, owned: Collection[Value], fused: Collection[Value]
) -> Program:
    buffers: dict[Value, Value] = {}
    reads = Counter([*program.outputs, *(value for node in program for value in read_by(node))])

    def in_memory(value: Value) -> Value:
        if is_plain_view(value) and value not in buffers:
            buffers[value] = materialize(value)
        return buffers.get(value, value)

    def visit(node: Node, original: Node) -> tuple[Value, ...] | None:
        operands = list(node.operands)
        if streamed_operands(node):
            for position in _streamed_with_divisions(node):
                if view_base(original.operands[position]) not in fused:
                    operands[position] = in_memory(operands[position])
        elif node.op is alias:
            operands = [_laid_out(in_memory(operands[0]), node)]
        elif not is_fusible(node):
            operands = list(map(in_memory, operands))
        for position in _scattered_into(node):
            base = original.operands[position]
            if reads[base] > 1 or not (base in owned or _is_own_buffer(base)):
                operands[position] = materialize(node.operands[position])
        changed = node.with_operands(operands)
        return None if changed is node else changed.results

    program = program.rebuild_with_originals(visit)
    return program.replace(outputs=list(map(in_memory, program.outputs)))


def _scattered_into(node: Node) -> list[int]:
    """The positions of the operands that a put, or a group with one, changes."""
    if (body := body_of(node)) is None:
        return [0] if node.op is put else []
    bases = [inner.operands[0] for inner in body if inner.op is put]
    return [position for position, value in enumerate(body.inputs) if value in bases]


def _is_own_buffer(value: Value) -> bool:
    inner = inside_its_group(value)
    return (value if inner is None else inner).made_by(materialize, put, after_reading) is not None


def _laid_out(base: Value, view: Node) -> Value:
    is_ready = base.node is None or same_layout(base.shape, strides_of(base), view.attrs["of"])
    return base if is_ready else materialize(base, strides=view.attrs["of"])


def _streamed_with_divisions(node: Node) -> list[int]:
    """The positions of operands whose address takes a division at each step of the inner loop.

    If a kernel computes such an operand, it can just as well store it in a plain layout.
    """
    nest, positions = nest_around(node), []
    assert nest is not None
    reads = nest.reads(node, nest.index_map_of(node))[: nest.streamed_operands]
    for position, (value, index_map) in enumerate(reads):
        base, at = look_through_views(value, index_map.at)
        divisions = (x for x in atoms_of(offset_of(at, strides_of(base))) if x.kind != "variable")
        is_in_the_loop = any(atom.variables - nest.domain for atom in divisions)
        if (
            is_in_the_loop
            and not is_windowed(value)
            and base.node is not None
            and is_fusible(base.node)
            and base.node.op is not put
        ):
            positions.append(position)
    return positions
