"""From one softmax of a product to the kernels that need its weights.

The weights are followed through pointwise code, into the backward too if the program has one. What
reads them in the end is a *sink*. Each sink's kernel makes them again, from the heads.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import torch

from triweld.fusion.attention.legality import OTHER_KEYS, form_of
from triweld.fusion.attention.nest import TILE, WIDEST_HEAD, Mismatch, ScoreNest
from triweld.fusion.attention.survey import Survey
from triweld.fusion.grouping.anchors import MOST_OPS_IN_A_KERNEL
from triweld.fusion.loops.nest import Place
from triweld.fusion.memory.layout import is_elementwise, strides_of
from triweld.fusion.schedule.config import power_of_two_above
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import take
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.memory import Copy, materialize
from triweld.graph.ops.pointwise import Pointwise, cast, divide, multiply
from triweld.graph.ops.views import View, is_plain_view, view_base
from triweld.graph.program import Program, extract
from triweld.graph.symbolic.expressions import Size, variables_of
from triweld.graph.symbolic.indexing import dense_strides, same_layout

MOST_WORK_FOR_AN_INDEX = 40
MOST_TOTALS_WIDTH = 256  # columns of all the products that one kernel accumulates
WEIGHTS_NEEDED = "its weights are themselves needed, so they have to be stored"


@dataclass(eq=False)
class Kernel:
    """It takes the place of `results`. Its other `nodes` are copies, and it loads `leaves`."""

    nest: ScoreNest
    sinks: list[Node]
    results: list[Value]
    nodes: set[Node] = field(default_factory=set)
    leaves: set[Value] = field(default_factory=set)
    inner: set[Node] = field(default_factory=set)


class Region:
    def __init__(self, survey: Survey, scores: Node, weights: Node, peak: Node | None) -> None:
        self.survey, self.scores, self.weights, self.peak = survey, scores, weights, peak
        self.nests = [self._tiles(ScoreNest(scores, by_columns)) for by_columns in (False, True)]
        nest, following, sinks = self.nests[0], {weights.result}, set[Node]()
        for value in nest.places:
            if value.node is not None and not following.isdisjoint(value.node.operands):
                following.add(value)
            if value in following:
                sinks.update(user for user in survey.users[value] if not _is_in(user, nest))
        self.following = following & nest.places.keys()
        self.sinks = sorted(sinks, key=survey.position.__getitem__)
        self.ends_in_a_product = any(sink.op is matmul for sink in self.sinks)
        survey.sinks.update(self.sinks, filter(None, [peak]))

    def _tiles(self, nest: ScoreNest) -> ScoreNest:
        """Place, in the program's order, all that has one element for each score."""
        survey = self.survey
        pending = [survey.position[user] for user in survey.users[self.scores.result]]
        heapq.heapify(pending)
        while pending and len(nest.places) < MOST_OPS_IN_A_KERNEL:
            node = survey.program.nodes[heapq.heappop(pending)]
            # Where two layers' tiles meet, as in a shared bias's gradient, each stores its own.
            if _is_in(node, nest) or any(len(survey.weights_in[x]) > 1 for x in node.results):
                continue
            if node.op is matmul and node.operands[2:] and nest.is_tile(node.operands[2]):
                nest.places[node.result] = nest.places[node.operands[2]]
            elif not is_elementwise(node) or isinstance(node.op, Copy) or not nest.admit(node):
                continue
            for user in survey.users[node.result]:
                heapq.heappush(pending, survey.position[user])
        return nest

    def kernels(self) -> list[Kernel]:
        """Raises `Mismatch` if the ordinary kernels have to run."""
        self._check_width(contracted_size(self.scores))
        self._check_that_the_scores_stay_inside()
        found, left = self._forward() if self.peak else ([], self.sinks)
        forward, stored = found.copy(), self.following & self.survey.returned
        for sink in left:
            try:
                self._add(sink, found, forward)
            except Mismatch:
                stored |= self.following.intersection(sink.operands)
        if not found:
            raise Mismatch("nothing sums over its weights")
        for value in (x for x in self.nests[0].places if x in stored):
            kernel = self._traced(Kernel(self.nests[0].copy(), [], [value]))
            if forward and kernel.inner <= forward[0].inner:
                raise Mismatch(WEIGHTS_NEEDED)
            found += [self._checked(kernel)] if len(kernel.inner) > 1 else []
        return found

    def _check_that_the_scores_stay_inside(self) -> None:
        """A kernel's scores differ from stored ones in their last bits, so the two must not meet.

        They would in the gradient of a maximum, which looks for the score that equals it.
        """
        survey, nest = self.survey, self.nests[0]
        for value in nest.places.keys() - self.following:
            outside = {user for user in survey.users[value] if not _is_in(user, nest)}
            if value in survey.returned or outside - {self.peak}:
                raise Mismatch("its scores are themselves needed, so they have to be stored")
            operands = value.node.operands if value.node and value.dtype == torch.bool else ()
            if self.peak and self.peak in map(survey.peak_in.get, operands):
                raise Mismatch("its scores are compared with their maximum")

    def _forward(self) -> tuple[list[Kernel], list[Node]]:
        """The softmax's own kernel, and the sinks that are left for others."""
        assert self.peak is not None
        nest = next((x for x in self.nests if self._takes(x, self.peak)), None)
        if nest is None or not self.following:
            raise Mismatch("its softmax does not run along one side of the product before it")
        inner = self._traced(self._around(nest, [self.peak])).inner
        own = [sink for sink in self.sinks if self._takes(nest, sink)]
        own = [x for x in own if self._traced(self._around(nest, [x])).inner <= inner]
        if not any(sink.op is matmul for sink in own):
            raise Mismatch(OTHER_KEYS)
        kernel = self._checked(self._traced(self._around(nest, [self.peak, *own])))
        if self.survey.is_used_by_sinks_since(kernel.leaves, self.peak):
            raise Mismatch("its values are made from attention that comes after its scores")
        return [kernel], [sink for sink in self.sinks if sink not in own]

    def _add(self, sink: Node, found: list[Kernel], forward: list[Kernel]) -> None:
        """Give a sink of the backward a kernel: if it can, one that makes the same tiles."""
        nest = next((nest for nest in self.nests if self._takes(nest, sink)), None)
        nest = nest or self.nests[0]  # a sum over the batch
        alone = self._checked(self._traced(self._around(nest, [sink])))
        for position, kernel in enumerate(found):
            sinks = [*kernel.sinks, sink]
            if kernel in forward or not all(self._takes(nest, each) for each in sinks):
                continue
            both = self._traced(self._around(nest, sinks))
            is_narrow = sum(self._width(both.nest, each) for each in sinks) <= MOST_TOTALS_WIDTH
            if is_narrow and not self.survey.is_used_by_sinks_since(alone.leaves, sinks[0]):
                found[position] = self._checked(both)
                return
        found.append(alone)

    def _takes(self, nest: ScoreNest, sink: Node) -> bool:
        """Whether the sink sums over the nest's `j`."""
        trial = nest.copy()
        return not is_elementwise(sink) and trial.admit(sink) and not trial.has_one_tile

    def _width(self, nest: ScoreNest, sink: Node) -> int:
        heads = (nest.places[sink.result].loops or TILE) - TILE
        return sum(power_of_two_above(self.survey.costs.guess(nest.extents[x])) for x in heads)

    def _check_width(self, size: Size) -> None:
        if not 0 < self.survey.costs.guess(size) <= WIDEST_HEAD:
            raise Mismatch(f"its heads have {size} elements, and a kernel holds {WIDEST_HEAD}")

    def _around(self, tiles: ScoreNest, sinks: list[Node]) -> Kernel:
        """The sinks, and the ops after them that are best done before the store."""
        nest = tiles.copy()
        if not all(not is_elementwise(sink) and nest.admit(sink) for sink in sinks):
            raise Mismatch(WEIGHTS_NEEDED)
        results = [sink.result for sink in sinks]
        for value in results:  # it grows
            for user in self.survey.users[value]:
                if self._is_epilogue(user, value, nest, results) and nest.admit(user):
                    results.append(user.result)
        return Kernel(nest, sinks, results)

    def _is_epilogue(self, node: Node, of: Value, nest: ScoreNest, results: list[Value]) -> bool:
        survey = self.survey
        if not isinstance(node.op, Pointwise | View) or node.op.effect or _is_in(node, nest):
            return False
        if not all(x in results or x.weak or x in survey.positional for x in node.operands):
            return False
        if node.op is materialize:  # a dense buffer is the group's own result anyway
            return not same_layout(of.shape, strides_of(node.result), dense_strides(of.shape))
        is_of_row = nest.places[of].loops == TILE - {"j"}
        is_widening = node.op is cast and node.result.dtype.itemsize > of.dtype.itemsize
        if is_of_row or (len(survey.users[of]) == 1 and of not in survey.returned):
            return is_of_row or not is_widening
        while is_plain_view(node.result) and survey.users[node.result]:
            node = survey.users[node.result][-1]
        return node.op is materialize

    def _traced(self, kernel: Kernel) -> Kernel:
        """Go back from the results, taking in what the kernel can make for itself."""
        nest = kernel.nest
        own = set(kernel.results)
        pending = [(value, nest.places[value], False) for value in kernel.results]
        seen = set(pending)
        while pending:
            value, place, is_head = pending.pop()
            node = value.node
            is_own = value in own and not is_head
            if node is None or not (is_own or self._is_made_inside(node, nest, place, is_head)):
                kernel.leaves.add(value)
                continue
            kernel.nodes.add(node)
            kernel.inner.update([node] if node.op is matmul and not is_own else [])
            reads = nest.reads(node, nest.places[value] if node in nest.totals else place)
            heads = range(node in nest.totals, 2) if node.op is matmul else ()
            following = {(*read, is_head or k in heads) for k, read in enumerate(reads)} - seen
            seen |= following
            pending += following
            if len(seen) > 2 * MOST_OPS_IN_A_KERNEL:
                raise Mismatch("the code between its matmuls is too long for one kernel")
        return kernel

    def _is_made_inside(self, node: Node, nest: ScoreNest, place: Place, is_head: bool) -> bool:
        if isinstance(node.op, Copy) or not (is_elementwise(node) or node.op is matmul):
            return False
        if is_plain_view(node.result):
            return True
        if is_head:
            return not node.operands or _is_a_scaled_input(node)
        spanned = {name for name in "mj" if nest.extents[name] != 1}
        is_tile = spanned <= variables_of(place.at)
        if node.op is matmul:
            return is_tile and self._is_inner(node, nest, place)
        cheap = [x for x in node.operands[1:] if x in self.survey.positional]
        if node.op is take:
            work_for_indices = sum(self.survey.positional[x] for x in cheap)
            is_cheap = (
                cheap == list(node.operands[1:]) and work_for_indices <= MOST_WORK_FOR_AN_INDEX
            )
            return is_tile and is_cheap
        return is_tile or node.result in self.survey.positional

    def _is_inner(self, node: Node, nest: ScoreNest, place: Place) -> bool:
        try:
            self._check_width(contracted_size(node))
            nest.copy().reads(node, place)
        except Mismatch:
            return False
        return True

    def _checked(self, kernel: Kernel) -> Kernel:
        body, _ = self.body_of(kernel, kernel.results)
        nest = form_of(body).nest
        is_double = any(node.operands[0].dtype == torch.float64 for node in nest.products)
        if is_double and any(x.dtype.itemsize < 8 and not x.weak for x in body.inputs):
            raise Mismatch("Triton cannot feed a float64 matmul from narrower tensors")
        for name in nest.extents.keys() & {"d", "e"}:
            self._check_width(nest.extents[name])
        return kernel

    def body_of(self, kernel: Kernel, outputs: list[Value]) -> tuple[Program, list[Value]]:
        return extract(
            "attention", sorted(kernel.nodes, key=self.survey.position.__getitem__), outputs
        )


def _is_in(node: Node, nest: ScoreNest) -> bool:
    return bool(node.results) and node.result in nest.places


def _is_a_scaled_input(node: Node) -> bool:
    """Any other head is scaled or cast for nothing by the kernel that makes it."""
    for _ in range(4):
        tensors = [x for x in node.operands if not x.weak]
        if node.op not in (cast, multiply, divide) or len(tensors) != 1:
            return False
        if (earlier := view_base(tensors[0]).node) is None:
            return True
        node = earlier
    return False
