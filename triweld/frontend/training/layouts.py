"""The strides of what a forward saves. Only its backward sees them, so they need not be eager's."""

from __future__ import annotations

from triweld.fusion.memory.layout import strides_of
from triweld.fusion.memory.padded_rows import padded_results
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Origin, Value
from triweld.graph.ops.convolution import Convolution
from triweld.graph.ops.views import is_plain_view, look_through_views, reshape, transpose
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import divisions_in
from triweld.graph.symbolic.indexing import (
    Shape,
    channels_last_strides,
    counters,
    dense_strides,
    offset_of,
    same_layout,
)

# For an input, or for the op that a value comes from: the shape and the strides that eager has.
EagerLayouts = dict[Origin | Value | None, tuple[Shape, Shape]]


class Layouts:
    def __init__(self, joint: Program, eager: EagerLayouts, model: TimeModel) -> None:
        self._eager, self._model = eager, model
        self._padded, self._images = padded_results(joint, model), _images_in(joint)

    def for_saving(self, x: Value) -> Shape:
        """Channels last for images, padded rows for a GPU's logits, and otherwise as in eager."""
        strides = self._as_in_eager(x)
        if not same_layout(x.shape, strides, dense_strides(x.shape)):
            return strides
        return channels_last_strides(x.shape) if x in self._images else self._padded.get(x, strides)

    def needs_a_copy(self, view: Value) -> bool:
        """Whether no strides describe it, as when heads are merged after a transpose."""
        at = counters(view.shape)
        base, index = look_through_views(view, at)
        return base is not view and divisions_in([offset_of(index, self.for_saving(base))]) > 0

    def _as_in_eager(self, x: Value) -> Shape:
        shape, strides = self._eager.get(x.node.origin if x.node else x, (None, ()))
        if shape != x.shape or is_plain_view(x):
            return strides_of(x)
        return dense_strides(shape, self._model.memory_order(strides)) if x.node else strides


def _images_in(program: Program) -> set[Value]:
    """What kernels make of the results of convolutions, as long as the channels keep their axis."""
    found: set[Value] = set()
    rearranged: set[Value] = set()
    for node in program:
        follows = not (found.isdisjoint(node.operands) or node.op.library)
        moves_the_channels = node.op is transpose and node.attrs["order"][1:2] != (1,)
        if isinstance(node.op, Convolution) or (follows and not moves_the_channels):
            found.update(x for x in node.results if x.rank > 3)
        rearranged.update(node.operands if node.op in (reshape, transpose) else ())
    return {x for x in found - rearranged if x.rank < 6}
