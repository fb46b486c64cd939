"""Sums around a row's maximum or mean, in one pass over the row.

Each part of the row sums around its own maximum or mean. That sum is then moved to the row's, as in
the online softmax and in Chan's formula. `codegen_triton/emit/online.py` does so along a loop.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from triweld.graph.nodes import Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import iota
from triweld.graph.ops.parts import PARTIALS, spread_parts
from triweld.graph.ops.reductions import Reduce, reduce_peak, reduce_sum
from triweld.graph.ops.views import along
from triweld.graph.symbolic.expressions import Size


class Parts(ABC):
    """A way to cut rows into parts. A *partial* result has one element for each part."""

    @abstractmethod
    def reduced(self, op: Reduce, x: Value) -> Value: ...

    @abstractmethod
    def counts(self, partial: Value) -> Value:
        """How many elements each part has, in the dtype of `partial`."""

    def means(self, totals: Value, counts: Value) -> Value:
        return totals / counts

    def spread(self, partial: Value) -> Value:
        """A partial result in a shape that broadcasts to the elements."""
        return partial

    def without_padding(self, x: Value) -> Value:
        return x

    def by_rows(self, partial: Value) -> Value:
        """A partial result as the matrix that the second step reduces."""
        return partial

    def exponentials(self, x: Value, shift: Value) -> Value:
        """Each part's share of the sum of `exp(x - shift)`."""
        peak = self.reduced(reduce_peak, x)
        sums = self.reduced(reduce_sum, p.exp(x - self.spread(finite(peak))))
        return self.by_rows(sums) * rescaling(self.by_rows(peak), shift)

    def squares(self, x: Value, mean: Value) -> Value:
        """Each part's share of the squared deviations: its own, and those of its mean."""
        totals = self.reduced(reduce_sum, x)
        counts = self.counts(totals)
        deviations = self.without_padding(x - self.spread(self.means(totals, counts)))
        own = self.by_rows(self.reduced(reduce_sum, deviations * deviations))
        counts = self.by_rows(counts)
        gap = self.means(self.by_rows(totals), counts) - mean
        return own + counts * gap * gap


@dataclass(frozen=True)
class Tiles(Parts):
    """Runs of `size` along one axis of a matrix, which a kernel's tiles reduce."""

    axis: int
    size: int
    length: Size

    def reduced(self, op: Reduce, x: Value) -> Value:
        return PARTIALS[op.combine](x, axis=self.axis, size=self.size)

    def counts(self, partial: Value) -> Value:
        starts = along(iota(size=partial.shape[self.axis]), self.axis, 2) * self.size
        return p.converted(p.minimum(self.length - starts, self.size), partial.dtype)

    def spread(self, partial: Value) -> Value:
        return spread_parts(partial, size=self.size, length=self.length, axis=self.axis)


def finite(x: Value) -> Value:
    """Zero in place of an infinity or a NaN, so that subtracting it never gives `inf - inf`."""
    return p.select(abs(x) < math.inf, x, 0.0)


def rescaling(peak: Value, shift: Value) -> Value:
    """The factor that moves a sum of exponentials from around `peak` to around `shift`."""
    return p.exp(p.widen(peak) - p.widen(shift))
