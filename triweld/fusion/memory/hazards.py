"""A put changes a buffer in place, so all that reads the old contents has to run before it.

Grouping knows only the order of dataflow, and computes an elementwise op wherever it is wanted. So
what comes from the old contents is stored, and for the time of grouping the put depends on it.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from triweld.fusion.limits import MOST_TRACED_OPS
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.loops.kinds import is_fusible, streamed_operands
from triweld.fusion.memory.in_place import puts_in_place
from triweld.fusion.memory.layout import after_reading, overwritten
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import alias, materialize, write
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program


class _Readers(NamedTuple):
    """What has to be in memory before a put."""

    lazy: list[Value]  # elementwise ops of the old contents, which later ops want
    final: list[Value]  # values that come from kernels or calls that read the old contents


def order_reads_before_puts(program: Program, model: TimeModel) -> Program:
    """Let puts work in place on a written input, or on another put's result, that others read."""
    chains = puts_in_place(program)
    puts = (node for node in program if node.op is put)
    wanted = [x for x in puts if x.operands[0] in chains or x.operands[0].made_by(put)]
    if not wanted:
        return program
    dataflow = _Dataflow(program)
    found = {x: dataflow.readers_before(x, model) for x in wanted if dataflow.is_shared(x)}
    # If any version of an input has to be kept, none may lie in the input, which is written last.
    copying = {x[-1] for x in chains.values() if any(found.get(node, ()) is None for node in x)}
    waits = {node: x for node, x in found.items() if x is not None and node not in copying}
    stored: dict[Value, Value] = {}
    latest: dict[Value, Value] = {}

    def visit(node: Node, original: Node) -> tuple[Value, ...] | None:
        lazy, final = waits.get(original, _Readers([], []))
        for value in lazy:
            is_a_buffer = value.made_by(materialize) is not None
            stored.setdefault(value, latest[value] if is_a_buffer else materialize(latest[value]))
        operands = [stored.get(old, new) for old, new in zip(original.operands, node.operands)]
        if original in copying:
            operands[0] = materialize(operands[0])
        elif original in waits:
            first = [*map(stored.get, lazy), *map(latest.get, final)]
            operands[0] = after_reading(operands[0], *first)
        changed = node.with_operands(operands)
        latest.update(zip(original.results, changed.results))
        return None if changed is node else changed.results

    ordered = program.rebuild_with_originals(visit) if found else program
    outputs = [stored.get(old, new) for old, new in zip(program.outputs, ordered.outputs)]
    return ordered if tuple(outputs) == ordered.outputs else ordered.replace(outputs=outputs)


def in_that_order(grouped: Program) -> Program:
    """Drop `after_reading` once the launches have their order. Later passes keep to that."""
    if all(node.op is not after_reading for node in grouped):
        return grouped
    grouped = grouped.rebuild(lambda node: node.operands[0] if node.op is after_reading else None)
    gone: set[Value | None] = set()
    for node in grouped:
        assert gone.isdisjoint(read_by(node)), f"{node} reads what a put has overwritten"
        gone.update(map(overwritten, node.results))
    return grouped


def read_by(node: Node) -> Sequence[Value]:
    """The operands whose contents matter to it."""
    if node.op is after_reading:
        return node.operands[:1]
    return node.operands[1:] if node.op is write else node.operands


class _Dataflow:
    def __init__(self, program: Program) -> None:
        # Writes run last, wherever they stand.
        self.positions = {x: math.inf if x.op is write else k for k, x in enumerate(program)}
        self.nodes, self.returned = program.nodes, set(program.outputs)
        self.users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in program:
            for value in read_by(node):
                self.users[value].append(node)

    def is_shared(self, scatter: Node) -> bool:
        return len(self.users[scatter.operands[0]]) > 1 or scatter.operands[0] in self.returned

    def readers_before(self, scatter: Node, model: TimeModel) -> _Readers | None:
        """What must precede a put. None if the old contents are wanted, or cheaper to copy."""
        old, end, found = scatter.operands[0], self.positions[scatter], _Readers([], [])
        early = [user for user in self.users[old] if self.positions[user] < end]
        if len(self.users[old]) > len(early) + 1 or old in self.returned:
            return None
        lazy, seen = {old}, set(early)
        pending = sorted(int(self.positions[user]) for user in seen)
        while pending:
            node = self.nodes[heapq.heappop(pending)]
            if not node.results:
                return None
            if (is_elementwise(node) or node.op is alias) and not lazy.isdisjoint(node.operands):
                lazy.add(node.result)
            for value in node.results:
                users = [x for x in self.users[value] if x is not scatter or value in lazy]
                may_go_on = len(lazy if value in lazy else seen) < MOST_TRACED_OPS
                followed = [x for x in users if self.positions[x] < end and may_go_on]
                if value not in lazy:  # it may fuse with these, and is stored for any other
                    followed = [x for x in followed if _may_share_a_kernel(node, x)]
                if len(followed) < len(users) or value in self.returned:
                    if value in lazy and (node.op is alias or not may_go_on):
                        return None
                    (found.lazy if value in lazy else found.final).append(value)
                for user in set(followed) - seen:
                    seen.add(user)
                    heapq.heappush(pending, int(self.positions[user]))
        found.final[:] = dict.fromkeys(map(view_base, found.final))
        copied = sum(model.bytes(x) for x in found.lazy if x.made_by(materialize) is None)
        return found if copied < model.bytes(old) else None


def _may_share_a_kernel(node: Node, user: Node) -> bool:
    is_final = not is_fusible(node) or node.op is put
    return not is_final and is_fusible(user) and not streamed_operands(user)
