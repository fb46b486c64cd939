"""Block sparsity: formulas for whether a mask rules out a block of scores, or leaves it whole.

A kernel evaluates them for all the blocks of its rows at once. Each fact here is a boolean IR value
that is true only where the fact is certain, or None if nothing can be proved.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import torch

from triweld.fusion.attention.factors import factors_of
from triweld.fusion.attention.intervals import Intervals, loaded_bounds, memoised, operand_reads
from triweld.fusion.attention.legality import AttentionNest
from triweld.graph.eager.evaluate import concrete, run_program
from triweld.graph.nodes import Node, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import number_in
from triweld.graph.ops.views import look_through_views, view_base
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import variables_of
from triweld.graph.symbolic.indexing import Index
from triweld.graph.types import widened
from triweld.support.compat.of_operators import without_modes

# A score below MASKED_SCORE has weight 0 in a row whose maximum is above LOW_ROW_MAX. If a row's
# maximum is lower, its program skips nothing.
MASKED_SCORE, LOW_ROW_MAX = -9e3, -8e3
# An added mask has to outweigh any score, short of one that is within this factor of overflowing.
# The lowest float does, but -1e9 does not.
OVERFLOW_MARGIN = 4
ROUNDING_MARGIN = 1.01
MOST_CONDITIONS = 8
SAMPLED_BLOCKS = 8  # along each axis


def ruled_out(
    nest: AttentionNest, loaded_keys: bool = False, score: float = MASKED_SCORE
) -> Value | None:
    """Whether a block adds nothing to any accumulator, since it has no higher `score`."""
    facts = _ScoreFacts(loaded_keys)
    if nest.softmax is not None:
        found = facts.is_below(*nest.softmax.scores[:2], score)
    else:
        found = _all(*(facts.is_zero(*tile[:2]) for tile in nest.accumulators.values()))
    return found if facts.depends_on_keys and not nest.stores_tiles else None


def visited_share(nest: AttentionNest, rows: int, keys: int, sizes: Mapping[str, int]) -> float:
    """The part of its blocks that a kernel does not skip, from an even sample of them."""
    if (is_out := ruled_out(nest)) is None or loaded_bounds([is_out]):
        return 1.0

    def sample(loop: str, block: int, phase: float) -> list[dict[str, int]]:
        extent = concrete(nest.extents[loop], sizes)
        count = math.ceil(extent / block)
        taken = min(count, SAMPLED_BLOCKS)
        starts = (int((k + phase) * count / taken) * block for k in range(taken))
        return [{f"{loop}_first": x, f"{loop}_last": min(x + block, extent) - 1} for x in starts]

    test, device = Program("ruled_out", [], [is_out]), torch.device("cpu")
    blocks = itertools.product(sample("m", rows, 0.5), sample("j", keys, 0.25))
    with without_modes():  # under torch.compile, new tensors would have no data
        skipped = [
            bool(run_program(test, [], {**sizes, **m, **j, "b": 0}, device)[0]) for m, j in blocks
        ]
    return 1 - statistics.fmean(skipped or [0])


class WholeBlocks(NamedTuple):
    """Blocks that need no mask: where `test` holds, each of its `conditions` is as given."""

    test: Value | None
    conditions: dict[tuple[Value, Index], bool]


def whole_blocks(nest: AttentionNest) -> WholeBlocks:
    """Of each `where` that masks, take the part of its condition that depends on positions."""
    facts, tests = Intervals(), []
    conditions: dict[tuple[Value, Index], bool] = {}
    pending = [found for select in nest.selects if (found := _unmasking_condition(*select, nest))]
    while pending and len(conditions) < MOST_CONDITIONS:
        value, at, wanted = pending.pop()
        value, at = look_through_views(value, at)
        if (value, at) in conditions or "j" not in variables_of(at) or value.dtype != torch.bool:
            continue
        if node := value.made_by(p.bitwise_not, p.bitwise_and if wanted else p.bitwise_or):
            passed_on = wanted != (node.op is p.bitwise_not)
            pending += [(*read, passed_on) for read in operand_reads(node, at)]
        elif (ends := facts.bounds(value, at)) is not None:
            conditions[value, at] = wanted
            tests.append(ends[0] if wanted else ~ends[1])
    return WholeBlocks(_all(*tests), conditions)


def _unmasking_condition(
    select: Node, at: Index, nest: AttentionNest
) -> tuple[Value, Index, bool] | None:
    """A select's condition, and its value that lets a score through. Any guess would be safe."""
    condition, *sides = operand_reads(select, at)
    bases = [view_base(value) for value, _ in sides]
    masks = [(number_in(base) or 0) <= MASKED_SCORE for base in bases]
    if not any(masks):
        masks = [base.node not in nest.score_ops for base in bases]
    return None if masks[0] == masks[1] else (*condition, masks[1])


def _all(*facts: Value | None) -> Value | None:
    known = [fact for fact in facts if fact is not None]
    return functools.reduce(p.bitwise_and, known) if known and len(known) == len(facts) else None


def _any(*facts: Value | None) -> Value | None:
    known = [fact for fact in facts if fact is not None]
    return functools.reduce(p.bitwise_or, known) if known else None


class _ScoreFacts(Intervals):
    @memoised
    def is_zero(self, value: Value, at: Index) -> Value | None:
        facts = []
        for role, factor, index in factors_of(value, at):
            node, ends = factor.node if role == "times" else None, self.bounds(factor, index)
            if ends is not None and role != "over":
                low, high = ends
                facts.append(low if role == "unless" else p.equal(low, 0) & p.equal(high, 0))
            elif node is not None and node.op is p.exp:
                facts.append(self.is_below(node.operands[0], index, -math.inf))
            elif node is not None and node.op in (p.add, p.subtract, p.negative):
                facts.append(_all(*(self.is_zero(*read) for read in operand_reads(node, index))))
        return _any(*facts)

    @memoised
    def is_below(self, value: Value, at: Index, limit: float) -> Value | None:
        if (ends := self.bounds(value, at)) is not None:
            return p.converted(ends[1], torch.float64) <= limit
        node = value.made_by(p.select, p.add, p.subtract, p.multiply, p.divide, p.cast)
        if node is None or not value.dtype.is_floating_point:
            return None
        reads = operand_reads(node, at)
        if node.op is p.cast:
            return self.is_below(*reads[0], limit * ROUNDING_MARGIN)
        if node.op is p.select:
            holds, may_hold = self.bounds(*reads[0]) or (None, None)
            first, second = (self.is_below(*read, limit * ROUNDING_MARGIN) for read in reads[1:])
            fails = None if may_hold is None else ~may_hold
            return _any(_all(holds, first), _all(fails, second), _all(first, second))
        if node.op in (p.add, p.subtract):
            penalty = limit - torch.finfo(widened(value.dtype)).max / OVERFLOW_MARGIN
            taken = self.bounds(*reads[1]) if node.op is p.subtract else None
            second = taken and p.converted(taken[0], torch.float64) >= -penalty
            second = self.is_below(*reads[1], penalty) if node.op is p.add else second
            return _any(self.is_below(*reads[0], penalty), second)
        for scaled, (by, _) in [reads] if node.op is p.divide else [reads, reads[::-1]]:
            if (number := number_in(by)) is not None and 0 < number < math.inf:
                unscaled = limit * number if node.op is p.divide else limit / number
                return self.is_below(*scaled, unscaled * ROUNDING_MARGIN)
        return None
