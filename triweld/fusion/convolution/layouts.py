"""Storing the images that convolutions read with channels last."""

from __future__ import annotations

from triweld.fusion.loops.kinds import is_fusible
from triweld.fusion.memory.order import likely_steps
from triweld.fusion.settings import FusionSettings
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.convolution import convolution_weight_grad
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.views import view_base
from triweld.graph.symbolic.indexing import channels_last_strides, same_layout


class ChannelsLast:
    """The channels-last buffers of a program's images, at most one for each."""

    def __init__(self, settings: FusionSettings) -> None:
        self.settings = settings
        self._copies: dict[Value, Value] = {}
        self._unclaimed: set[Value] = set()  # the buffers that may still serve as a result

    def steps(self, x: Value) -> list[int]:
        return likely_steps(x, self.settings.strides, self.settings.model)

    def is_layout_of(self, x: Value) -> bool:
        return self.steps(x)[1] in (0, 1)

    def copied(self, x: Value) -> Value:
        """`x`, or a copy if it lies in another order."""
        return x if self.is_layout_of(x) else self._buffer(x)

    def stored(self, x: Value) -> Value:
        """`x` with channels last, if the kernel that computes it can store it so at no cost."""
        if not is_computed(x) or (x is not view_base(x) and self.is_layout_of(x)):
            return x
        self._unclaimed.add(self._buffer(x))
        return self._buffer(x)

    def claim(self, node: Node) -> bool:
        """Whether `node` only asks for a buffer that its operand already is."""
        if node.op is not materialize or (x := node.operands[0]) not in self._unclaimed:
            return False
        if is_alike := same_layout(x.shape, channels_last_strides(x.shape), node.attrs["strides"]):
            self._unclaimed.remove(x)
        return is_alike

    def _buffer(self, x: Value) -> Value:
        if x not in self._copies:
            self._copies[x] = materialize(x, strides=channels_last_strides(x.shape))
        return self._copies[x]


def images_of(node: Node) -> tuple[Value, ...]:
    return node.operands[: 2 if node.op is convolution_weight_grad else 1]


def is_computed(x: Value) -> bool:
    """Whether a kernel computes `x`, and so can store it in any layout."""
    node = view_base(x).node
    return node is not None and is_fusible(node) and node.op not in (fill_constant, materialize)
