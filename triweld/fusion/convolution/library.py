"""A convolution that stays a library call: its layout, and where its bias is added."""

from __future__ import annotations

from triweld.fusion.convolution.layouts import ChannelsLast
from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.targets.target import Target
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.views import along
from triweld.graph.symbolic.indexing import channels_last_strides, dense_strides


def gains_from_channels_last(node: Node, readers: list[Node], target: Target) -> bool:
    """Whether the call is quicker so, with no copy of its result. In 1-D torch cannot do it."""
    wanted = [x.attrs["strides"] if x.op is materialize else None for x in readers]
    if node.result.rank == 3 or wanted == [dense_strides(node.result.shape)]:
        return False
    return not target.has_tensor_cores or target.uses_tensor_cores(node.result.dtype, True)


def as_library_call(
    node: Node, readers: list[Node], channels_last: ChannelsLast, has_known_weights: bool
) -> Value:
    """The call, with the layout that torch gives it. A kernel that follows adds the bias."""
    (a, b, *bias), shape = node.operands, node.result.shape
    steps = map(channels_last.steps, (a, b))
    is_last = len(shape) > 3 and any(x[1] == 1 and any(x[2:]) for x in steps)
    if is_last and has_known_weights:  # or torch would copy them so in each call
        b = channels_last.copied(b)
    attrs = node.attrs | {"layout": channels_last_strides(shape) if is_last else None}
    if bias and any(is_fusible(x) and x.op is not materialize for x in readers):
        return node.op(a, b, **attrs) + along(bias[0], 1, len(shape))
    return node.op(a, b, *bias, **attrs)
