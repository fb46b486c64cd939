"""A reduction of a few elements that lie apart is written out as pointwise ops.

As a reduction, pooling would be combined through a GPU's shared memory, or a CPU's scratch.
Written out, each thread has whole results, and its neighbours in the graph can fuse with it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools

from triweld.fusion.loops.reduction import operand_index, reduction_extents
from triweld.fusion.memory.image_layouts import image_layouts
from triweld.fusion.memory.order import likely_loads, subloops_of
from triweld.fusion.settings import FusionSettings
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.pointwise import add, converted, widen
from triweld.graph.ops.reductions import Reduce
from triweld.graph.ops.views import narrow, reshaped
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import variables_of
from triweld.graph.symbolic.indexing import counter


@graph_pass(level=2, built_in=True)
def unroll_reductions(program: Program, context: PassContext) -> Program:
    """Write out the short reductions whose elements are not side by side in memory."""
    settings = FusionSettings.of(context)
    lengths = range(2, settings.model.target.longest_unrolled_reduction + 1)
    reductions = (node for node in program if isinstance(node.op, Reduce))
    short = [node for node in reductions if reduction_extents(node)[1] in lengths]
    if not settings.model.target.unrolls_shared_operands:
        short = [node for node in short if program.users(node.operands[0]) == [node]]
    if not (short and settings.fuse):
        return program
    strides = {**settings.strides, **image_layouts(program, settings)}
    settings = dataclasses.replace(settings, strides=strides)
    wanted = {node for node in short if _is_large(node, settings) and _lies_apart(node, settings)}
    return program.rebuild_with_originals(lambda x, old: _unrolled(x) if old in wanted else None)


def _is_large(node: Node, settings: FusionSettings) -> bool:
    """Whether its results alone give each multiprocessor a program."""
    rows, target = settings.model.guess(reduction_extents(node)[0]), settings.model.target
    return rows >= target.multiprocessors * target.fewest_unrolled_results


def _lies_apart(node: Node, settings: FusionSettings) -> bool:
    """Whether a row is anything else than one run of each tensor that it comes from."""
    extents = reduction_extents(node)
    at = operand_index(node, *map(counter, "xr", extents))
    loads = likely_loads(node.operands[0], at, settings.strides)
    of_rows = (offset for _, offset in loads if variables_of([offset]) >= {"x", "r"})
    runs = (subloops_of(offset, "r", extents[1], settings.model) for offset in of_rows)
    return any([each.stride for each in subloops] != [1] for subloops in runs)


def _unrolled(node: Node) -> Value:
    assert isinstance(node.op, Reduce)
    (x,), axes, dtype = node.operands, node.attrs["axes"], node.result.dtype

    def element(place: tuple[int, ...]) -> Value:
        part = x
        for axis, start in zip(axes, place):
            part = narrow(part, axis=axis, start=start, length=1)
        return widen(converted(reshaped(part, node.result.shape), dtype))

    places = itertools.product(*(range(x.shape[axis]) for axis in axes))  # type: ignore[arg-type]
    total = functools.reduce(node.op.combine, map(element, places))
    # A sum starts from +0, so one of negative zeros is positive.
    return converted(total + 0 if node.op.combine is add else total, dtype)
