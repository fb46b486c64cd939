"""From one softmax of a GEMM to the kernels that need its weights.

The weights are followed through elementwise ops, into the backward too if the program has one. A
*consumer* is a GEMM or a reduction that reads them in the end. Each goes into a kernel that
recomputes the weights from Q and K.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable

import torch

from triweld.fusion.attention.analysis import Analysis, SoftmaxMatch
from triweld.fusion.attention.candidates import WEIGHTS_NEEDED, Candidate, check_head_dimension
from triweld.fusion.attention.legality import OTHER_KEYS
from triweld.fusion.attention.nest import TILE, ScoreNest
from triweld.fusion.limits import MOST_OPS_IN_A_KERNEL
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.loops.nest import NotOneKernel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.memory import Copy
from triweld.graph.symbolic.indexing import next_power_of_two


class Region:
    """All values with an element for each score, in two nests: query-major and key-major."""

    def __init__(self, analysis: Analysis, match: SoftmaxMatch) -> None:
        self.analysis, (self.scores, self.weights, self.row_max) = analysis, match
        self.nests = [self._with_tiles(ScoreNest(self.scores, flip)) for flip in (False, True)]
        tiles, weighted, consumers = self.nests[0].index_maps, {self.weights.result}, set[Node]()
        for value in tiles:
            if value.node is not None and not weighted.isdisjoint(value.node.operands):
                weighted.add(value)
            if value in weighted:
                consumers.update(
                    user for user in analysis.users[value] if not _is_in(user, self.nests[0])
                )
        self.weighted = weighted & tiles.keys()  # the tiles that depend on the weights
        self.consumers = sorted(consumers, key=analysis.position.__getitem__)
        self.forward_consumers = [x for x in self.consumers if x not in analysis.backward]
        ends = self.forward_consumers if self.row_max else self.consumers
        self.ends_in_a_gemm = any(x.op is matmul for x in ends)
        analysis.consumers.update(self.consumers, filter(None, [self.row_max]))

    def _with_tiles(self, nest: ScoreNest) -> ScoreNest:
        """Admit the elementwise ops that follow the scores, in the program's order."""
        analysis = self.analysis
        pending = [analysis.position[user] for user in analysis.users[self.scores.result]]
        heapq.heapify(pending)
        while pending and len(nest.index_maps) < MOST_OPS_IN_A_KERNEL:
            node = analysis.program.nodes[heapq.heappop(pending)]
            # An op that depends on two softmaxes, like a shared bias's gradient, is left out.
            if _is_in(node, nest) or any(len(analysis.weights_in[x]) > 1 for x in node.results):
                continue
            if node.op is matmul and node.operands[2:] and nest.is_tile(node.operands[2]):
                nest.index_maps[node.result] = nest.index_maps[node.operands[2]]
            elif not is_elementwise(node) or isinstance(node.op, Copy) or not nest.admit(node):
                continue
            for user in analysis.users[node.result]:
                heapq.heappush(pending, analysis.position[user])
        return nest

    def candidates(self, weigh: Callable[[list[Candidate]], None]) -> list[Candidate]:
        """Its kernels. This or `weigh` raises `NotOneKernel` if ordinary ones have to run."""
        check_head_dimension(contracted_size(self.scores), self.analysis)
        self._check_that_the_scores_stay_inside()
        forward = [self._forward(self.row_max)] if self.row_max else []
        backward: list[Candidate] = []
        stored = self.weighted & self.analysis.returned
        stored_later: set[Value] = set()  # by a backward, which can make the scores again
        for consumer in (x for x in self.consumers if not (forward and x in forward[0].consumers)):
            try:
                self._add_to_the_backward(consumer, backward)
            except NotOneKernel:
                tiles = stored_later if consumer in self.analysis.backward else stored
                tiles.update(self.weighted.intersection(consumer.operands))
        if not (forward or backward):
            raise NotOneKernel("nothing sums over its weights")
        for value in (x for x in self.nests[0].index_maps if x in stored | stored_later):
            candidate = Candidate(self.analysis, self.nests[0], [], value)
            if forward and value in stored and candidate.score_gemms <= forward[0].score_gemms:
                weigh(forward)  # that may be why the forward of training saves them
                raise NotOneKernel(WEIGHTS_NEEDED)
            if len(candidate.score_gemms) > 1:  # with just one, it is an ordinary GEMM's epilogue
                backward.append(candidate.checked())
        # Apart, 16-bit scores would be rounded, and a kernel's are not.
        if self.scores.result.dtype.itemsize > 2:
            weigh(forward + [x for x in backward if not x.only_sums_rows])  # `gradients` drops that
        return forward + backward

    def _check_that_the_scores_stay_inside(self) -> None:
        """Refuse scores that are also stored, since a kernel's differ in their last bits.

        The two would meet in the gradient of a maximum, which looks for the score equal to it.
        """
        analysis, nest = self.analysis, self.nests[0]
        for value in nest.index_maps.keys() - self.weighted:
            outside = {user for user in analysis.users[value] if not _is_in(user, nest)}
            if value in analysis.returned or outside - {self.row_max}:
                raise NotOneKernel("its scores are themselves needed, so they have to be stored")
            compared = value.node.operands if value.node and value.dtype == torch.bool else ()
            if self.row_max and self.row_max in map(analysis.max_in.get, compared):
                raise NotOneKernel("its scores are compared with their maximum")

    def _forward(self, row_max: Node) -> Candidate:
        """The online softmax, with each consumer that needs no further score GEMM."""
        analysis = self.analysis
        nest = next((x for x in self.nests if _contracts_j(row_max, x)), None)
        if nest is None or not self.weighted:
            raise NotOneKernel("its softmax does not run along one side of the matmul before it")
        score_gemms = Candidate(analysis, nest, [row_max]).score_gemms
        along_j = (x for x in self.forward_consumers if _contracts_j(x, nest))
        consumers = [
            x for x in along_j if Candidate(analysis, nest, [x]).score_gemms <= score_gemms
        ]
        if not any(x.op is matmul for x in consumers):
            raise NotOneKernel(OTHER_KEYS)
        candidate = Candidate(analysis, nest, [row_max, *consumers]).checked()
        if analysis.may_form_a_cycle(candidate.leaves, row_max):
            raise NotOneKernel("its values are made from attention that comes after its scores")
        return candidate

    def _add_to_the_backward(self, consumer: Node, candidates: list[Candidate]) -> None:
        """Give a consumer a kernel. Those that contract one axis share it, as dK and dV do."""
        analysis = self.analysis
        # One that contracts neither axis is a sum over the batch.
        nest = next((nest for nest in self.nests if _contracts_j(consumer, nest)), self.nests[0])
        alone = Candidate(analysis, nest, [consumer])
        for position, candidate in enumerate(candidates):
            consumers = [*candidate.consumers, consumer]
            halves = {x in analysis.backward for x in consumers}
            if len(halves) > 1 or not all(_contracts_j(x, nest) for x in consumers):
                continue
            both = Candidate(analysis, nest, consumers)
            if self._fits(both) and not analysis.may_form_a_cycle(alone.leaves, consumers[0]):
                candidates[position] = both.checked()
                return
        candidates.append(alone.checked())

    def _fits(self, candidate: Candidate) -> bool:
        nest, model = candidate.nest, self.analysis.model
        loops = (nest.index_map_of(x).loops or TILE for x in candidate.consumers)
        heads = (name for each in loops for name in each - TILE)
        columns = sum(next_power_of_two(model.guess(nest.extents[name])) for name in heads)
        return columns <= model.target.attention_accumulator_columns


def _contracts_j(consumer: Node, nest: ScoreNest) -> bool:
    trial = nest.copy()
    return not is_elementwise(consumer) and trial.admit(consumer) and not trial.stores_tiles


def _is_in(node: Node, nest: ScoreNest) -> bool:
    return bool(node.results) and node.result in nest.index_maps
