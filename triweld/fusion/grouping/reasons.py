"""Why two launches of a grouped program are not one, in words for the user."""

from __future__ import annotations

from collections.abc import Iterable

from triweld.fusion.grouping.anchors import MOST_OPS_IN_A_KERNEL
from triweld.fusion.loops.spec import attention_form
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

# By op and operand.
_READS_MEMORY = {
    (matmul, 0): "a matmul reads its factors from memory",
    (matmul, 1): "a matmul reads its factors from memory",
    (put, 0): "a scatter starts from a finished copy",
    (take, 0): "a gather may read any element",
    (write, 1): "an input is overwritten only after its last read",
}


def reason_apart(value: Value, reader: Node) -> str:
    """Why `value` goes through memory, from the launch that makes it to `reader`."""
    assert value.node is not None
    for end in (reader, value.node):
        if body_of(end) is None:
            return f"torch runs {display_name(end)}"
    (maker, made), readers = _innermost(value), _inner_readers(value, reader)
    for body, name in readers:
        for node in body:
            for position, operand in enumerate(node.operands):
                if view_base(operand) is name and (node.op, position) in _READS_MEMORY:
                    return _READS_MEMORY[node.op, position]
    if any(attention_form(body) for body in (maker, *(body for body, _ in readers))):
        return "attention takes its heads from memory, and leaves its result there"
    if made.op is put:
        return "a scatter has to end before its result is read"
    if isinstance(made.op, Partial):
        return "the partial results of all programs are needed"
    if any(len(body) >= MOST_OPS_IN_A_KERNEL for body in (maker, *(body for body, _ in readers))):
        return "the kernel is full"
    return _why_loops_differ(
        _looping(collect([made], {})), _looping(n for body, _ in readers for n in body)
    )


def _why_loops_differ(making: list[Node], reading: list[Node]) -> str:
    if not making:
        return "recomputing costs more than storing"
    if not reading:
        return "it is read at other places than where it is made"
    if making[0].op is matmul and isinstance(reading[0].op, Fold):
        return "needs the whole row, and a matmul makes one tile"
    return "each has loops of its own"


def _looping(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op is matmul or isinstance(node.op, Fold)]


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
