"""Why two launches of a grouped program are not one, in words for the user."""

from __future__ import annotations

from triweld.fusion.stages import MOST_OPS_IN_A_KERNEL
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.group import body_of
from triweld.graph.ops.lookup import put, take
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import write
from triweld.graph.ops.parts import Partial
from triweld.graph.ops.reductions import Fold
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program, collect


def reason_apart(value: Value, reader: Node) -> str:
    """Why `value` goes through memory, from the launch that makes it to `reader`."""
    assert value.node is not None
    for end in (reader, value.node):
        if body_of(end) is None:
            return f"torch runs {display_name(end)}"
    (maker, made), readers = _innermost(value), _inner_readers(value, reader)
    uses = [
        (node, k)
        for body, x in readers
        for node in body
        for k, y in enumerate(node.operands)
        if view_base(y) is x
    ]
    loops = [
        node
        for node in collect([made], {})
        if node.op in (matmul, put) or isinstance(node.op, Fold)
    ]
    read_loops = [
        node
        for body, _ in readers
        for node in body
        if node.op is matmul or isinstance(node.op, Fold)
    ]
    reasons = {
        "a matmul reads its factors from memory": any(n.op is matmul and k < 2 for n, k in uses),
        "a scatter starts from a finished copy": any(n.op is put and k == 0 for n, k in uses),
        "a scatter has to end before its result is read": made.op is put,
        "an input is overwritten only after its last read": any(n.op is write for n, _ in uses),
        "the partial results of all programs are needed": isinstance(made.op, Partial),
        "a gather may read any element": any(n.op is take and k == 0 for n, k in uses),
        "the kernel is full": any(
            len(b) >= MOST_OPS_IN_A_KERNEL for b in (maker, *(b for b, _ in readers))
        ),
        "recomputing costs more than storing": not loops,
        "needs the whole row, and a matmul makes one tile": any(n.op is matmul for n in loops)
        and any(isinstance(n.op, Fold) for n in read_loops),
        "each has loops of its own": bool(read_loops),
    }
    return next(
        (text for text, holds in reasons.items() if holds),
        "it is read at other places than where it is made",
    )


def _innermost(value: Value) -> tuple[Program, Node]:
    """The kernel's body that makes a group's result, and the node in it."""
    while True:
        assert value.node is not None
        body = value.node.attrs["body"]
        value = body.outputs[value.node.results.index(value)]
        if value.node is not None and body_of(value.node) is None:
            return body, value.node


def _inner_readers(value: Value, node: Node) -> list[tuple[Program, Value]]:
    """The bodies of the kernels in a launch that read `value`, each with its own name for it."""
    body = body_of(node)
    if body is None or value not in node.operands:
        return []
    inner = body.inputs[node.operands.index(value)]
    return [found for part in body for found in _inner_readers(inner, part)] or [(body, inner)]
