"""Buffer donation: which operands a kernel's result may overwrite, if nothing else needs them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.loops.pointwise import InterleavedNest, PointwiseNest
from triweld.fusion.loops.reduction import ReductionNest
from triweld.fusion.loops.tiled import StripNest
from triweld.fusion.schedule.program import Schedule
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import take
from triweld.graph.program import collect, producers
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import offset_of


def overwritable_operands(kernel: Node, schedules: Sequence[Schedule]) -> dict[Value, list[Value]]:
    """For each result, the operands that the kernel loads only where it then stores that result.

    No other result needs such an operand, so the store comes after each load that counts.
    """
    schedule, *others = schedules
    body, nest, model = schedule.body, schedule.nest, schedule.specialisation.model
    kinds = PointwiseNest, InterleavedNest, ReductionNest, StripNest, GemmNest
    if others or type(nest) not in kinds or nest.part_size:
        return {}
    # The check of a gather's index may come after the store.
    indices = [x for node in body if node.op is take for x in node.operands[1:]]
    offsets = schedule.scheduler.addresses.offsets

    def extent(x: Value) -> tuple[torch.dtype, Size, Size]:
        return x.dtype, x.type.numel, offset_of(tuple(n - 1 for n in x.shape), schedule.strides[x])

    def donors_for(result: Value) -> list[Value]:
        needed = [*indices, *(x for x in body.outputs if x is not result)]
        needed += [x for node in collect(producers(needed), {}) for x in node.operands]
        return [
            operand
            for inner, operand in zip(body.inputs, kernel.operands)
            if not inner.weak and extent(inner) == extent(result)
            if len({offset for x, offset in offsets if x in (inner, result)}) == 1
            if kernel.operands.count(operand) == 1 and inner not in needed
        ]

    return {
        outer: donors_for(result)
        for result, outer in zip(body.outputs, kernel.results)
        if model.bytes(result) >= model.target.smallest_donated_bytes
        if schedule.stores[result].loops == nest.domain
    }
