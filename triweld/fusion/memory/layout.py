"""How each stored value lies in memory."""

from __future__ import annotations

from collections.abc import Mapping

from triweld.graph.nodes import Op, Value
from triweld.graph.ops.calls import CALLS
from triweld.graph.ops.group import body_of, inside_its_group
from triweld.graph.ops.lookup import put
from triweld.graph.ops.memory import alias, materialize, write
from triweld.graph.symbolic.indexing import Shape, dense_strides

# `x`, once the others are in memory. It exists only while `cluster` runs; see `hazards.py`.
after_reading = Op("after_reading", infer=lambda x, *others: x.type, reference=lambda x, *others: x)


def overwritten(value: Value) -> Value | None:
    """The operand whose storage `value` takes over, if there is one."""
    if value.node is not None and (body := body_of(value.node)) is not None:
        inner = overwritten(body.outputs[value.node.results.index(value)])
        return None if inner is None else value.node.operands[body.inputs.index(inner)]
    node = value.made_by(put, write, after_reading)
    return None if node is None else node.operands[0]


def strides_of(value: Value, given: Mapping[Value, Shape] | None = None) -> Shape:
    """The strides that `value` has if it is stored. Inputs are dense unless `given`."""
    while given is None or value not in given:
        if (node := value.node) is None:
            return dense_strides(value.shape)
        if node.op in (materialize, alias):
            return node.attrs["strides"]
        if node.op.library and "layout" in node.attrs:
            return node.attrs["layout"] or dense_strides(value.shape)
        if node.op in CALLS.values():
            return node.attrs["results"][node.results.index(value)][-1]
        if (earlier := overwritten(value)) is None:
            inner = inside_its_group(value)
            return dense_strides(value.shape) if inner is None else strides_of(inner)
        value = earlier
    return given[value]
