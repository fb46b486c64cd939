"""The layouts of intermediates among images: each keeps the order in which its operands lie.

So what follows a convolution, or an input with channels last, has channels last if it is stored.
"""

from __future__ import annotations

import math

from triweld.fusion.memory.layout import strides_of
from triweld.fusion.memory.order import axis_steps
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import take
from triweld.graph.ops.matmul import is_gemm
from triweld.graph.ops.memory import Copy
from triweld.graph.ops.parts import Padded
from triweld.graph.ops.patches import Window, by_pixels, is_windowed
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.reductions import Reduce, Scan
from triweld.graph.ops.views import Patchwork, View, is_plain_view, look_through_views
from triweld.graph.ops.window_sum import strip_sum, window_sum
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import (
    Shape,
    channels_last_strides,
    counters,
    dense_strides,
    offset_of,
    other_axes,
    same_layout,
)

Steps = tuple[int, ...]  # along each axis, in elements, at the hinted sizes


def image_layouts(program: Program, settings: FusionSettings) -> dict[Value, Shape]:
    """The strides of the values that a kernel computes, where they are not the dense ones."""
    model, outputs = settings.model, set(program.outputs)
    steps: dict[Value, Steps] = {}
    found: dict[Value, Shape] = {}

    def note_if_an_image(x: Value) -> None:
        strides = tuple(map(model.guess, strides_of(x, settings.strides))) if x.rank > 2 else ()
        shape, is_an_image = tuple(map(model.guess, x.shape)), x.rank > 3 or x.node is not None
        is_last = strides and same_layout(shape, strides, channels_last_strides(shape))
        if is_an_image and is_last and not same_layout(shape, strides, dense_strides(shape)):
            steps[x] = strides

    for given in program.inputs:
        note_if_an_image(given)
    for node in program:
        if node.op in (by_pixels, window_sum, strip_sum):
            found[node.result] = channels_last_strides(node.result.shape)
            steps[node.result] = tuple(map(model.guess, found[node.result]))
        elif isinstance(node.op, Window) or (
            is_gemm(node) and any(map(is_windowed, node.operands))
        ):
            steps[node.result] = tuple(map(model.guess, dense_strides(node.result.shape)))
        elif isinstance(node.op, Copy) or node.op.library:
            for value in node.results:
                note_if_an_image(value)
        elif steps and (inherited := _inherited(node, steps, model)) is not None:
            value = node.result
            if is_plain_view(value) or isinstance(node.op, Padded):
                steps[value] = inherited
                continue
            order = sorted(range(value.rank), key=lambda k: -(inherited[k] or math.inf))
            strides = dense_strides(value.shape, order)
            is_dense = same_layout(value.shape, strides, dense_strides(value.shape))
            if value.rank > 3 or not is_dense:
                steps[value] = tuple(map(model.guess, strides))
                found |= {} if is_dense else {value: strides}
    return {value: strides for value, strides in found.items() if value not in outputs}


def _inherited(node: Node, steps: dict[Value, Steps], model: TimeModel) -> Steps | None:
    known = [x for x in node.operands if x in steps]
    if not (known and node.results):
        return None
    x, result = max(known, key=lambda x: model.guess(x.type.numel)), node.result
    if isinstance(node.op, Reduce) and not node.attrs["keepdim"]:
        return tuple(steps[x][axis] for axis in other_axes(x.rank, node.attrs["axes"]))
    if isinstance(node.op, Pointwise | Patchwork | Reduce | Scan) or node.op is take:
        return steps[x] if x.rank == result.rank else None
    if not isinstance(node.op, View):
        return None
    own = counters(result.shape)
    ((_, at, _),) = node.op.reads(node, own)
    # A reshape that merges axes has no true strides, though one that splits them again has.
    base, place = look_through_views(result, own)
    x, at = (base, place) if base in steps else (x, at)
    return tuple(map(abs, axis_steps(offset_of(at, steps[x]), result.rank, model)))
