"""Seeded inputs for a program: floats in [-0.2, 0.2], and anything else over its valid range."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from triweld.fusion.layout import is_elementwise
from triweld.graph.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.graph.ops.group import body_of
from triweld.graph.ops.lookup import put, take
from triweld.graph.ops.pointwise import fmod, quotient
from triweld.graph.passes.cleanup import decompose
from triweld.graph.program import Program, inline

FLOAT_RANGE = 0.2


def draw_inputs(program: Program, sizes: Mapping[str, int], seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    limits, divisors = _integer_roles(program, sizes)
    drawn = {}
    for value in program.inputs:
        x = torch.empty(concrete(value.shape, sizes), dtype=value.dtype)
        if value.dtype.is_floating_point:
            x.uniform_(-FLOAT_RANGE, FLOAT_RANGE, generator=generator)
        elif value.dtype == torch.bool or value in limits:
            most = 2 if value.dtype == torch.bool else torch.iinfo(value.dtype).max
            x.random_(0, max(min(limits.get(value, 2), most), 1), generator=generator)
        else:
            x.random_(torch.iinfo(value.dtype).min, None, generator=generator)
        drawn[value.name] = x.masked_fill(x == 0, 1) if value in divisors else x
    return drawn


def _integer_roles(
    program: Program, sizes: Mapping[str, int]
) -> tuple[dict[Value, int], set[Value]]:
    """The shortest axis that each value goes into an index for, and the values that divide."""
    ungrouped = program.rebuild(
        lambda node: inline(body, node.operands) if (body := body_of(node)) else None
    )
    limits: dict[Value, int] = {}
    divisors: set[Value] = set()
    for node in reversed(decompose(ungrouped).nodes):
        found: list[tuple[Value, int]] = []
        operands = node.operands
        if node.op in (take, put):
            lengths = concrete(operands[0].shape, sizes)
            found, operands = (
                list(zip(operands[len(operands) - len(lengths) :], lengths)),
                operands[:1],
            )
        if is_elementwise(node) and node.result in limits:
            found += [(value, limits[node.result]) for value in operands]
        for value, limit in found:
            limits[value] = min(limit, limits.get(value, limit))
        if node.op in (quotient, fmod) and not node.result.dtype.is_floating_point:
            divisors.add(operands[1])
        if is_elementwise(node) and node.result in divisors and len(operands) == 1:
            divisors.update(operands)
    return limits, divisors
