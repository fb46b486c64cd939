"""The backward sweep of grouping: each value is either stored by one kernel or recomputed.

By the time the sweep reaches a value it knows every kernel and index that wants it. A value that
is not stored is computed by each of them, and they come to want its operands.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable

from triweld.fusion.grouping.anchors import MOST_OPS_IN_A_KERNEL, MOST_TRACKED, Stage, Stages
from triweld.fusion.loops.nest import Nest, Place
from triweld.fusion.memory.layout import computes, is_elementwise, is_fusible, strides_of
from triweld.fusion.targets.time_model import CostModel, Recipe, work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import fill_constant
from triweld.graph.ops.lookup import put
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.views import is_plain_view, view_base
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import variables_of

Use = tuple[Stage, Place]
MOST_COPIES = 16  # of one op over all kernels; without a bound, stencils multiply without end
MOST_WORK = 128


def assign_homes(program: Program, costs: CostModel, fuse: bool) -> list[Stage]:
    """Stages with their nodes and outputs, in no particular order."""
    return [stage for stage in _Homes(program, costs, fuse).stages if stage.nodes]


class _Homes:
    def __init__(self, program: Program, costs: CostModel, fuse: bool) -> None:
        self.costs, self.fuse = costs, fuse
        self.placed = Stages(program, fuse)
        self.stages = list(dict.fromkeys(self.placed.of_anchor.values()))
        self.uses: dict[Value, dict[Use, None]] = defaultdict(dict)
        self.stored = _values_in_memory(program)
        self.shared = _values_read_twice(program)
        self.recipes = self._find_recipes(program)
        self.kernels_reading: dict[Hashable, Use] = {}
        for position, node in reversed(list(enumerate(program))):
            if is_fusible(node):
                self._settle(node, position)
            else:
                self._settle_host_op(node)
        for stage in self.stages:
            stage.nodes.reverse()
            stage.outputs.reverse()

    def _find_recipes(self, program: Program) -> dict[Value, Recipe]:
        """How another kernel would best recompute each value, from values worth loading."""
        recipes: dict[Value, Recipe] = {}
        for_users: dict[Value, Recipe] = {}
        for node in filter(is_elementwise, program):
            parts = [
                for_users.get(x) or Recipe(frozenset([x])) for x in node.operands if not x.weak
            ]
            sources = frozenset().union(*(part.sources for part in parts))
            recipe = Recipe(sources, work(node) + sum(part.work for part in dict.fromkeys(parts)))
            value = node.result
            recipes[value] = recipe
            is_unwieldy = len(sources) > MOST_TRACKED or recipe.work > MOST_WORK
            once = [self.costs.guess(value.type.numel)]
            is_cheaper = self.costs.prefers_storing(
                value, recipe, once, self.stored, self.shared, False
            )
            is_worth_loading = (is_unwieldy or is_cheaper) and not is_plain_view(value)
            if not is_worth_loading and value not in self.stored:
                for_users[value] = recipe
        return recipes

    def _want(self, value: Value, stage: Stage, place: Place) -> None:
        self.uses[value][stage, place] = None
        stage.reads.add(value)

    def _settle_host_op(self, node: Node) -> None:
        stage = self.placed.of_anchor[node]
        stage.nodes.append(node)
        for value in node.operands:
            self._want(value, stage, Place(()))

    def _settle(self, node: Node, position: int) -> None:
        value = node.result
        uses = list(self.uses.pop(value, ()))
        home = self._natural_home(node, uses)
        others = [use for use in uses if home is None or use[0] is not home[0]]
        if value in self.stored or (others and self._is_better_stored(node, others, home)):
            uses = [home or self._sibling_or_new_kernel(node, position, uses)]
            uses[0][0].outputs.append(value)
        for stage in dict.fromkeys(stage for stage, _ in uses):
            stage.nodes.append(node)
        for stage, place in uses:
            assert stage.nest is not None
            for operand, read in stage.nest.reads(node, place):
                self._want(operand, stage, read)
        if node.op is put:
            self._want(node.operands[0], uses[0][0], Place(()))

    def _natural_home(self, node: Node, uses: list[Use]) -> Use | None:
        """Where the value has a place, or else its first reader, if that sees each element once."""
        if (stage := self.placed.home.get(node.result)) is not None and stage.nest is not None:
            return stage, stage.nest.place_of(node)
        if not uses:
            return None
        first = min((stage for stage, _ in uses), key=lambda stage: stage.rank)
        (place, *more) = (place for stage, place in uses if stage is first)
        is_full = len(first.nodes) >= MOST_OPS_IN_A_KERNEL or place.is_too_complex
        if place.loops is None or more or is_full:
            return None
        return (first, place) if self.fuse or not any(map(computes, first.nodes)) else None

    def _is_better_stored(self, node: Node, readers: list[Use], home: Use | None) -> bool:
        value = node.result
        if not is_elementwise(node):
            return True
        if is_plain_view(value) or node.op is fill_constant:
            return False
        recipe = self.recipes[value]
        is_crowded = any(
            len(stage.nodes) >= MOST_OPS_IN_A_KERNEL or place.is_too_complex
            for stage, place in readers
        )
        most_copies = MOST_COPIES if recipe.sources else MOST_COPIES**2
        if is_crowded or len(readers) > most_copies or not self.fuse:
            return True
        evaluations = [self._evaluations(*use) for use in readers]
        return self.costs.prefers_storing(
            value, recipe, evaluations, self.stored, self.shared, home is None
        )

    def _evaluations(self, stage: Stage, place: Place) -> int:
        assert stage.nest is not None
        extents, names = stage.nest.extents, variables_of(place.at)
        count = 1
        for name in names if names <= extents.keys() else extents:
            count *= self.costs.guess(extents[name])
        return count

    def _sibling_or_new_kernel(self, node: Node, position: int, readers: list[Use]) -> Use:
        """Values of one shape and layout that read the same data share a pointwise kernel."""
        value = node.result
        order = self.costs.memory_order(strides_of(value))
        rank = (*self.placed.latest_before(value)[:1], position)
        first_read = min((reader.rank for reader, _ in readers), default=(math.inf,))
        keys = [(source, value.shape, order) for source in self.placed.roots_of(node)]
        siblings = filter(None, map(self.kernels_reading.get, keys if self.fuse else ()))
        for stage, place in sorted(siblings, key=lambda use: use[0].rank):
            is_in_time = rank <= stage.rank < first_read
            if is_in_time and len(stage.nodes) < MOST_OPS_IN_A_KERNEL:
                return stage, place
        nest = Nest("pointwise", x=value.type.numel)
        walk = nest.walk(value.shape, order)
        assert walk is not None
        self.stages.append(Stage(nest, rank, position))
        self.kernels_reading.update(dict.fromkeys(keys, (self.stages[-1], walk)))
        return self.stages[-1], walk


def _values_read_twice(program: Program) -> set[Value]:
    """Storing one of these serves all its readers, which beats storing what each makes of it."""
    readers = (node for node in program if not (node.results and is_plain_view(node.result)))
    counts = Counter(base for node in readers for base in set(map(view_base, node.operands)))
    return {value for value, count in counts.items() if count > 1}


def _values_in_memory(program: Program) -> set[Value]:
    stored: set[Value] = {*program.inputs, *program.outputs}
    for node in program:
        if not is_fusible(node):
            stored.update(node.operands, node.results)
        elif node.op in (materialize, put):
            stored.add(node.result)
        elif node.op is matmul:
            # Arithmetic between a load and the tensor cores would stall the pipeline.
            bases = map(view_base, node.operands[:2])
            stored.update(base for base in bases if not base.made_by(fill_constant))
    return stored
