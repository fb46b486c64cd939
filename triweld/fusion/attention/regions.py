"""From one softmax of a GEMM to the kernels that need its weights.

The weights are followed through elementwise ops, into the backward too if the program has one. A
*sink* is a GEMM or a reduction that reads them in the end. Each sink goes into a kernel that
recomputes the weights from Q and K.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable

import torch

from triweld.fusion.attention.drafts import WEIGHTS_NEEDED, Draft, check_head_dimension
from triweld.fusion.attention.legality import OTHER_KEYS
from triweld.fusion.attention.nest import TILE, ScoreNest
from triweld.fusion.attention.survey import Candidate, Survey
from triweld.fusion.limits import MOST_OPS_IN_A_KERNEL
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.loops.nest import NotOneKernel
from triweld.graph.nodes import Node
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.memory import Copy
from triweld.graph.symbolic.indexing import next_power_of_two


class Region:
    """All values with an element for each score, in two nests: query-major and key-major."""

    def __init__(self, survey: Survey, candidate: Candidate) -> None:
        self.survey, (self.scores, self.weights, self.row_max) = survey, candidate
        self.nests = [self._with_tiles(ScoreNest(self.scores, flip)) for flip in (False, True)]
        tiles, weighted, sinks = self.nests[0].index_maps, {self.weights.result}, set[Node]()
        for value in tiles:
            if value.node is not None and not weighted.isdisjoint(value.node.operands):
                weighted.add(value)
            if value in weighted:
                sinks.update(
                    user for user in survey.users[value] if not _is_in(user, self.nests[0])
                )
        self.weighted = weighted & tiles.keys()  # the tiles that depend on the weights
        self.sinks = sorted(sinks, key=survey.position.__getitem__)
        self.ends_in_a_gemm = any(sink.op is matmul for sink in self.sinks)
        survey.sinks.update(self.sinks, filter(None, [self.row_max]))

    def _with_tiles(self, nest: ScoreNest) -> ScoreNest:
        """Admit the elementwise ops that follow the scores, in the program's order."""
        survey = self.survey
        pending = [survey.position[user] for user in survey.users[self.scores.result]]
        heapq.heapify(pending)
        while pending and len(nest.index_maps) < MOST_OPS_IN_A_KERNEL:
            node = survey.program.nodes[heapq.heappop(pending)]
            # An op that depends on two softmaxes, like a shared bias's gradient, is left out.
            if _is_in(node, nest) or any(len(survey.weights_in[x]) > 1 for x in node.results):
                continue
            if node.op is matmul and node.operands[2:] and nest.is_tile(node.operands[2]):
                nest.index_maps[node.result] = nest.index_maps[node.operands[2]]
            elif not is_elementwise(node) or isinstance(node.op, Copy) or not nest.admit(node):
                continue
            for user in survey.users[node.result]:
                heapq.heappush(pending, survey.position[user])
        return nest

    def drafts(self, weigh: Callable[[list[Draft]], None]) -> list[Draft]:
        """Raises `NotOneKernel` if the ordinary kernels have to run instead, as `weigh` may too."""
        check_head_dimension(contracted_size(self.scores), self.survey)
        self._check_that_the_scores_stay_inside()
        forward = [self._forward(self.row_max)] if self.row_max else []
        backward: list[Draft] = []
        stored = self.weighted & self.survey.returned
        for sink in (x for x in self.sinks if not (forward and x in forward[0].sinks)):
            try:
                self._add_to_the_backward(sink, backward)
            except NotOneKernel:
                stored |= self.weighted.intersection(sink.operands)
        if not (forward or backward):
            raise NotOneKernel("nothing sums over its weights")
        for value in (x for x in self.nests[0].index_maps if x in stored):
            draft = Draft(self.survey, self.nests[0], [], value)
            if forward and draft.score_gemms <= forward[0].score_gemms:
                weigh(forward)  # that may be why the forward of training saves them
                raise NotOneKernel(WEIGHTS_NEEDED)
            if len(draft.score_gemms) > 1:  # with just one, it is an ordinary GEMM's epilogue
                backward.append(draft.checked())
        # A kernel does not round 16-bit scores, so a forward and its backward both have to fuse.
        if self.scores.result.dtype.itemsize > 2:
            weigh(forward + backward)
        return forward + backward

    def _check_that_the_scores_stay_inside(self) -> None:
        """A kernel's scores differ from stored ones in their last bits, so the two must not meet.

        They would in the gradient of a maximum, which looks for the score that equals it.
        """
        survey, nest = self.survey, self.nests[0]
        for value in nest.index_maps.keys() - self.weighted:
            outside = {user for user in survey.users[value] if not _is_in(user, nest)}
            if value in survey.returned or outside - {self.row_max}:
                raise NotOneKernel("its scores are themselves needed, so they have to be stored")
            compared = value.node.operands if value.node and value.dtype == torch.bool else ()
            if self.row_max and self.row_max in map(survey.max_in.get, compared):
                raise NotOneKernel("its scores are compared with their maximum")

    def _forward(self, row_max: Node) -> Draft:
        """The online softmax, with each sink that needs no further score GEMM."""
        survey, nest = self.survey, next((x for x in self.nests if _contracts_j(row_max, x)), None)
        if nest is None or not self.weighted:
            raise NotOneKernel("its softmax does not run along one side of the matmul before it")
        score_gemms = Draft(survey, nest, [row_max]).score_gemms
        sinks = [sink for sink in self.sinks if _contracts_j(sink, nest)]
        sinks = [sink for sink in sinks if Draft(survey, nest, [sink]).score_gemms <= score_gemms]
        if not any(sink.op is matmul for sink in sinks):
            raise NotOneKernel(OTHER_KEYS)
        draft = Draft(survey, nest, [row_max, *sinks]).checked()
        if survey.may_form_a_cycle(draft.leaves, row_max):
            raise NotOneKernel("its values are made from attention that comes after its scores")
        return draft

    def _add_to_the_backward(self, sink: Node, drafts: list[Draft]) -> None:
        """Sinks that contract the same axis share a kernel, as those of dK and dV do."""
        survey = self.survey
        # One that contracts neither axis is a sum over the batch.
        nest = next((nest for nest in self.nests if _contracts_j(sink, nest)), self.nests[0])
        alone = Draft(survey, nest, [sink])
        for position, draft in enumerate(drafts):
            sinks = [*draft.sinks, sink]
            if not all(_contracts_j(each, nest) for each in sinks):
                continue
            both = Draft(survey, nest, sinks)
            if self._fits(both) and not survey.may_form_a_cycle(alone.leaves, sinks[0]):
                drafts[position] = both.checked()
                return
        drafts.append(alone.checked())

    def _fits(self, draft: Draft) -> bool:
        nest, model = draft.nest, self.survey.model
        heads = (x for sink in draft.sinks for x in (nest.index_map_of(sink).loops or TILE) - TILE)
        columns = sum(next_power_of_two(model.guess(nest.extents[name])) for name in heads)
        return columns <= model.target.attention_accumulator_columns


def _contracts_j(sink: Node, nest: ScoreNest) -> bool:
    trial = nest.copy()
    return not is_elementwise(sink) and trial.admit(sink) and not trial.stores_tiles


def _is_in(node: Node, nest: ScoreNest) -> bool:
    return bool(node.results) and node.result in nest.index_maps
