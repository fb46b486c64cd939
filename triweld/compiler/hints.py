"""The facts about a call that guide grouping. Its result is right for any call with those flags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import UNKNOWN_SIZE, TimeModel
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Axes, dense_strides
from triweld.support.flags import Flags

SMALLEST_SIZE_CLASS = 16
STALE_RATIO = 4  # a size that changes so much may want other splits


@dataclass(frozen=True)
class Hints:
    """An input that `strides` lacks is taken to be dense."""

    sizes: Mapping[str, int]
    strides: Mapping[Value, tuple[int, ...]]
    flags: Flags
    ranges: Mapping[str, range] = field(default_factory=dict)  # that the user has declared

    def suit(self, call: Hints, grouped: Program) -> bool:
        """Whether the program that was grouped by these is good for `call`."""
        if self.flags != call.flags:
            return False
        return self._are_near(call) or (self._is_small(grouped) and call._is_small(grouped))

    def by_position(self, program: Program) -> object:
        """As plain values, which print the same in every process."""
        return sorted(self.sizes.items()), list(map(self.strides.get, program.inputs)), self.flags

    def _is_small(self, grouped: Program) -> bool:
        """If so, nothing in it is worth a split."""
        model = TimeModel(hints=self.sizes)
        tensors = (x for node in grouped for x in (*node.operands, *node.results))
        return all(model.guess(x.type.numel) <= Target.longest_unsplit_reduction for x in tensors)

    def _are_near(self, call: Hints) -> bool:
        for name, size in call.sizes.items():
            ends = (max(n, SMALLEST_SIZE_CLASS) for n in (size, self.sizes.get(name, UNKNOWN_SIZE)))
            low, high = sorted(ends)
            if high >= STALE_RATIO * low:
                return False
        return all(self._order(x, call.sizes) == call._order(x, call.sizes) for x in call.strides)

    def _order(self, value: Value, sizes: Mapping[str, int]) -> Axes:
        model = TimeModel(hints=sizes)
        order = model.memory_order(self.strides.get(value) or dense_strides(value.shape))
        return tuple(axis for axis in order if model.guess(value.shape[axis]) > 1)
