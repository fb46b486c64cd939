"""What rematerialising an elementwise value would cost, beside storing and loading it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from triweld.fusion.limits import MOST_PIECES, MOST_RECOMPUTED_INSTRUCTIONS, MOST_TRACKED
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.nodes import Value
from triweld.graph.ops.views import is_plain_view, narrow, view_base
from triweld.graph.program import Program


class Recipe(NamedTuple):
    """A way to compute a value: load `sources`, and issue `instructions` for each element."""

    sources: frozenset[Value]
    instructions: int = 0
    slices: frozenset[Value] = frozenset()  # the last ones taken, each of which is loaded apart


class Reader(NamedTuple):
    """A kernel that wants so many elements of a value, and that loads `sources` in any case."""

    evaluations: int
    sources: Collection[Value] = ()
    repeats: int = 0  # of the evaluations: those of an element that it also wants at another index


class Recomputation:
    """A recipe for each elementwise value. Those `in_memory` are stored in any case."""

    def __init__(self, program: Program, model: TimeModel, in_memory: Collection[Value]) -> None:
        self.model, self._in_memory = model, in_memory
        self._shared = _values_with_several_readers(program)
        self.recipes: dict[Value, Recipe] = {}
        inlined: dict[Value, Recipe] = {}  # a reader's recipe includes these, and loads any other
        for node in filter(is_elementwise, program):
            parts = [inlined.get(x) or self._loaded(x) for x in node.operands if not x.weak]
            recipe = self.recipes[node.result] = Recipe(
                frozenset().union(*(part.sources for part in parts)),
                model.instructions(node) + sum(part.instructions for part in dict.fromkeys(parts)),
                frozenset([node.result] if node.op is narrow else ()).union(
                    *(part.slices for part in parts if node.op is not narrow)
                ),
            )
            if node.result not in in_memory and not self._is_worth_loading(node.result):
                inlined[node.result] = recipe

    def prefers_storing(
        self,
        value: Value,
        readers: Collection[Reader],
        launches: float,
        extra: Collection[Value] = (),
    ) -> bool:
        """Whether storing is quicker. It adds `launches`: 0 if a kernel computes the value.

        That kernel would load the `extra` sources only for this.
        """
        model, (sources, instructions, _) = self.model, self.recipes[value]
        numel, read, again, written = model.guess(value.type.numel), 0.0, 0.0, 0
        is_apart = launches > 0
        for source in sources:
            # A slice or a gather touches no more of its source than it gives.
            size = min(model.bytes(source), numel * source.dtype.itemsize)
            # The other readers of a shared source pay for its store, and for half of its load.
            is_shared = source in self._shared
            share = size / 2 if is_shared else size
            read += share * (is_apart or source in extra)
            again += share * sum(source not in each.sources for each in readers)
            written += 0 if is_shared or source in self._in_memory else model.bytes(source)
        evaluations = sum(each.evaluations for each in readers)
        hidden = min(instructions, model.target.hidden_instructions)
        # A repeat finds its sources in the cache, so no wait hides its arithmetic or its loads.
        repeating = hidden + model.target.access_instructions * max(len(sources) - 1, 0)
        repeats = sum(each.repeats for each in readers)
        recomputing = Work(
            exposed_bytes=again + written,
            instructions=(instructions - hidden) * evaluations + repeating * repeats,
            launches=0,
        )
        storing = Work(
            exposed_bytes=model.bytes(value) * (1 + len(readers)) + read + is_apart * written,
            instructions=is_apart * instructions * numel,
            launches=launches,
        )
        return model.seconds(storing) <= model.seconds(recomputing)

    def taps_of(self, value: Value) -> int:
        """How many slices of its own size it loads, as the taps of a window are."""
        return sum(x.type.numel == value.type.numel for x in self.recipes[value].slices)

    def loads_many_tiles(self, value: Value) -> bool:
        """Whether it loads too many tiles to fit beside a GPU's accumulator, as pooling does."""
        model = self.model
        if (tiles := self.taps_of(value)) <= model.target.loaded_tiles:
            return False
        loading = Work(bytes=tiles * model.bytes(value), launches=0)
        return model.seconds(loading) > model.target.launch_seconds

    def _loaded(self, value: Value) -> Recipe:
        """The recipe of a load. It keeps the slices of a value that its one reader may compute."""
        is_private = value not in self._shared and value not in self._in_memory
        slices = self.recipes[value].slices if is_private and value in self.recipes else ()
        return Recipe(
            frozenset([value]), 0, frozenset(slices if len(slices) <= MOST_PIECES else ())
        )

    def _is_worth_loading(self, value: Value) -> bool:
        sources, instructions, _ = self.recipes[value]
        is_too_long = len(sources) > MOST_TRACKED or instructions > MOST_RECOMPUTED_INSTRUCTIONS
        once = [Reader(self.model.guess(value.type.numel))]
        return not is_plain_view(value) and (is_too_long or self.prefers_storing(value, once, 0))


def _values_with_several_readers(program: Program) -> set[Value]:
    readers = (node for node in program if not (node.results and is_plain_view(node.result)))
    counts = Counter(base for node in readers for base in set(map(view_base, node.operands)))
    return {value for value, count in counts.items() if count > 1}
