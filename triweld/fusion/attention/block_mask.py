"""Which blocks of scores a mask rules out, as a formula in the ends of the block.

A kernel evaluates it for all the blocks of its rows at once. None stands for "not known".
"""

from __future__ import annotations

import functools
import math

import torch

from triweld.fusion.attention.factors import factors_of
from triweld.fusion.attention.intervals import Intervals, operand_reads, remembered
from triweld.fusion.attention.legality import Form
from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import number_in
from triweld.graph.symbolic.indexing import Index

# A score this low has no weight in a row whose peak is above LOW_PEAK. Other rows skip nothing.
MASKED_SCORE, LOW_PEAK = -9e3, -8e3
HUGE_PENALTY = -5e8  # an added mask has to outweigh any real score


def ruled_out(form: Form) -> Value | None:
    """Whether a block adds nothing."""
    ranges = _Scores()
    if form.softmax is not None:
        found = ranges.is_below(*form.softmax.scores[:2], MASKED_SCORE)
    else:
        found = _all(*(ranges.is_zero(*tile[:2]) for tile in form.nest.totals.values()))
    return found if ranges.saw_keys and not form.nest.has_one_tile else None


def _all(*facts: Value | None) -> Value | None:
    known = [fact for fact in facts if fact is not None]
    return functools.reduce(p.bitwise_and, known) if known and len(known) == len(facts) else None


def _any(*facts: Value | None) -> Value | None:
    known = [fact for fact in facts if fact is not None]
    return functools.reduce(p.bitwise_or, known) if known else None


class _Scores(Intervals):
    @remembered
    def is_zero(self, value: Value, at: Index) -> Value | None:
        facts = []
        for kind, factor, index in factors_of(value, at):
            node, ends = factor.node, self.bounds(factor, index)
            if ends is not None and kind != "over":
                low, high = ends
                facts.append(low if kind == "unless" else p.equal(low, 0) & p.equal(high, 0))
            elif kind == "times" and node is not None and node.op is p.exp:
                facts.append(self.is_below(node.operands[0], index, -math.inf))
            elif (
                kind == "times" and node is not None and node.op in (p.add, p.subtract, p.negative)
            ):
                facts.append(_all(*(self.is_zero(*read) for read in operand_reads(node, index))))
        return _any(*facts)

    @remembered
    def is_below(self, value: Value, at: Index, limit: float) -> Value | None:
        if (ends := self.bounds(value, at)) is not None:
            return p.converted(ends[1], torch.float64) <= limit
        node = value.made_by(p.select, p.add, p.subtract, p.multiply, p.divide, p.cast)
        if node is None or not value.dtype.is_floating_point:
            return None
        reads = operand_reads(node, at)
        if node.op is p.cast:
            return self.is_below(*reads[0], limit * 1.01)
        if node.op is p.select:
            holds, may_hold = self.bounds(*reads[0]) or (None, None)
            first, second = (self.is_below(*read, limit * 1.01) for read in reads[1:])
            fails = None if may_hold is None else ~may_hold
            return _any(_all(holds, first), _all(fails, second), _all(first, second))
        if node.op in (p.add, p.subtract):
            penalty = min(2 * limit, HUGE_PENALTY)
            taken = self.bounds(*reads[1]) if node.op is p.subtract else None
            second = taken and p.converted(taken[0], torch.float64) >= -penalty
            second = self.is_below(*reads[1], penalty) if node.op is p.add else second
            return _any(self.is_below(*reads[0], penalty), second)
        for scaled, (by, _) in (reads, reads[::-1])[: 1 + (node.op is p.multiply)]:
            if (number := number_in(by)) is not None and 0 < number < math.inf:
                return self.is_below(
                    *scaled, limit * 1.01 * number ** (1 if node.op is p.divide else -1)
                )
        return None
