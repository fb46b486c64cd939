"""The forward sweep of grouping: each matmul, fold and put takes in the ops that follow it.

Stages are ranked, and a stage only ever depends on lower ranks, so no grouping makes a cycle and
none needs a search. A stage that nothing depends on yet may still be moved to a higher rank.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import combinations

from triweld.fusion.loops.axes import (
    factor_keys,
    fold_axes,
    fold_extents,
    is_over_last_axes,
    share_a_factor,
    summand_key,
)
from triweld.fusion.loops.nest import Nest
from triweld.fusion.memory.layout import computes, is_elementwise, is_fusible
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.reductions import Fold, Reduce, Scan
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program, producers

MOST_OPS_IN_A_KERNEL = 512
MOST_TRACKED = 8  # bounds the sets below, and with them the time for each node


@dataclass(eq=False)
class Stage:
    """One launch: a kernel if it has a nest, and otherwise one op that the host runs.

    `rank` orders dependencies, and `position` is where in the program it would best run.
    """

    nest: Nest | None
    rank: tuple[int, ...]
    position: int
    is_needed: bool = False
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    reads: set[Value] = field(default_factory=set)


class Stages:
    """`home` has the stage of each value that has a place; the rest are still loose."""

    def __init__(self, program: Program, fuse: bool) -> None:
        self.fuse = fuse
        self.home: dict[Value, Stage] = {}
        self.of_anchor: dict[Node, Stage] = {}
        self.after: dict[Value, frozenset[Stage]] = {}
        self._roots: dict[Value, frozenset[Value]] = {}
        self._folds_reading: dict[Hashable, Stage] = {}
        self._positions = {node: position for position, node in enumerate(program)}
        self._products = {
            key: node
            for node in reversed(program.nodes)
            if node.op is matmul
            for key in factor_keys(node)
        }
        self._partners: dict[Node, Node] = {}
        for node in filter(is_elementwise, program):
            if len(roots := self.roots_of(node)) <= MOST_TRACKED:
                self._roots[node.result] = roots
                self._pair_products(roots)
        for node in program:
            self._add(node)

    def latest_before(self, value: Value) -> tuple[int, ...]:
        return max((stage.rank for stage in self.after.get(value, ())), default=(-1,))

    def roots_of(self, node: Node) -> frozenset[Value]:
        """The inputs and loop results that a node is made from, element by element."""
        operands = (value for value in node.operands if not value.weak)
        return frozenset().union(*(self._roots.get(value, (value,)) for value in operands))

    def _pair_products(self, meeting: frozenset[Value]) -> None:
        """Products that share a factor, and meet in one epilogue, are worth one kernel."""
        products = [node for node in producers(meeting) if node.op is matmul]
        for first, second in combinations(sorted(products, key=self._positions.__getitem__), 2):
            if second not in self._partners and share_a_factor(first, second):
                self._partners[second] = first

    def _add(self, node: Node) -> None:
        stage = self.of_anchor.get(node) or self._join(node)
        if stage is None and not is_elementwise(node):
            stage = self._open(node, node.operands)
        if stage is None:
            needs = self._needs(node.operands)
            if len(needs) > MOST_TRACKED:
                _fix_ranks(needs)
                needs = frozenset([max(needs, key=lambda stage: stage.rank)])
            self.after[node.result] = needs
            return
        for value in node.results:
            self.home[value], self.after[value] = stage, frozenset([stage])
        if not is_elementwise(node):
            self.of_anchor[node] = stage
        if isinstance(node.op, Fold):
            self._folds_reading.update(dict.fromkeys(self._fold_keys(node), stage))

    def _open(self, node: Node, operands: Iterable[Value], position: int | None = None) -> Stage:
        position = self._positions[node] if position is None else position
        _fix_ranks(self._needs(operands))
        return Stage(Nest.around(node) if is_fusible(node) else None, (position,), position)

    def _join(self, node: Node) -> Stage | None:
        if not is_fusible(node) or node.op is put or (computes(node) and not self.fuse):
            return None
        candidates = {self.home[value] for value in node.operands if value in self.home}
        if node.op is matmul:
            earlier = [*producers(node.operands[2:]), self._partners.get(node)]
            candidates = {self.of_anchor[other] for other in earlier if other in self.of_anchor}
        if isinstance(node.op, Fold):
            if (stage := self._join_product(node)) is not None:
                return stage
            candidates.update(filter(None, map(self._folds_reading.get, self._fold_keys(node))))
        latest_first = sorted(candidates, key=lambda stage: stage.rank, reverse=True)
        return next((stage for stage in latest_first if self._is_admitted(node, stage)), None)

    def _is_admitted(self, node: Node, stage: Stage) -> bool:
        nest = stage.nest
        if nest is None or len(nest.places) >= MOST_OPS_IN_A_KERNEL:
            return False
        if nest.kind == "scatter" or (nest.products and isinstance(node.op, Reduce | Scan)):
            return False
        if any(nest.places[x].is_too_complex for x in node.operands if x in nest.places):
            return False
        factors = node.operands[:2] if node.op is matmul else ()
        needs = self._needs(
            x for x in node.operands if x in factors or self.home.get(x) is not stage
        )
        has_to_move = any(other.rank >= stage.rank for other in needs)
        if stage in needs or (has_to_move and stage.is_needed) or not nest.admit(node):
            return False
        _fix_ranks(needs)
        if has_to_move:
            stage.rank = (self._positions[node],)
        return True

    def _join_product(self, node: Node) -> Stage | None:
        """A sum of a matmul's factor rides in that matmul, which is moved up if it has to be."""
        product = self._products.get(summand_key(node))
        if product is None or (product.operands[2:] and product not in self.of_anchor):
            return None
        if product not in self.of_anchor:
            position, bases = self._positions[node], list(map(view_base, product.operands))
            if any(self._positions[maker] >= position for maker in producers(bases)):
                return None
            self.of_anchor[product] = self._open(product, bases, position)
        stage = self.of_anchor[product]
        return stage if stage.nest is not None and stage.nest.admit(node) else None

    def _needs(self, values: Iterable[Value]) -> frozenset[Stage]:
        return frozenset().union(*(self.after.get(value, ()) for value in values))

    def _fold_keys(self, node: Node) -> list[Hashable]:
        """Folds over the same axes of the same data, or of one kernel's results, can share one."""
        shape = node.operands[0].shape
        pattern = fold_extents(node) if is_over_last_axes(node) else (shape, fold_axes(node))
        return [(self.home.get(root, root), pattern) for root in self.roots_of(node)]


def _fix_ranks(stages: Iterable[Stage]) -> None:
    for stage in stages:
        stage.is_needed = True
