"""The anchors that may join a GEMM's kernel without reading its result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import combinations

from triweld.fusion.loops.gemm import share_an_operand, summable_operands, summed_operand_key
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import initial_accumulator, is_gemm
from triweld.graph.program import producers


class GemmIndex:
    def __init__(self, positions: Mapping[Node, int], model: TimeModel) -> None:
        self._positions = positions
        gemms = list(filter(is_gemm, positions))
        self._first_reader = {
            key: node for node in reversed(gemms) for key in summable_operands(node, model)
        }
        self._partners: dict[Node, Node] = {}  # from the later GEMM to the earlier

    def pair(self, meeting: Iterable[Value]) -> None:
        """Pair the GEMMs that share an operand, among values that meet in one elementwise op."""
        gemms = filter(is_gemm, producers(meeting))
        for first, second in combinations(sorted(gemms, key=self._positions.__getitem__), 2):
            if second not in self._partners and share_an_operand(first, second):
                self._partners[second] = first

    def companions(self, gemm: Node) -> list[Node]:
        """The producer of its initial accumulator, and its partner."""
        return [*producers(initial_accumulator(gemm)), *filter(None, [self._partners.get(gemm)])]

    def whose_operand_is_summed_by(self, node: Node) -> Node | None:
        return self._first_reader.get(summed_operand_key(node))
