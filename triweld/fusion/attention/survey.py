"""One sweep over a program, which finds the softmaxes of products and what reads each value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from triweld.fusion.memory.layout import is_elementwise
from triweld.fusion.targets.time_model import CostModel, work
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import Copy
from triweld.graph.ops.pointwise import exp, maximum, subtract
from triweld.graph.ops.reductions import Reduce
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program, producers


class Survey:
    """What one sweep over the program tells about every value."""

    def __init__(self, program: Program, costs: CostModel) -> None:
        self.program, self.costs, self.returned = program, costs, set(program.outputs)
        self.position = {node: position for position, node in enumerate(program)}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self.positional: dict[Value, int] = {}  # needs no memory, and takes so much work
        self.sinks: set[Node] = set()
        self._product: dict[Value, Node] = {}  # that a value is an elementwise function of
        self.peak_in: dict[Value, Node] = {}  # likewise
        self.weights_in: dict[Value, frozenset[Node]] = defaultdict(frozenset)  # likewise
        self.softmaxes: list[tuple[Node, Node, Node | None]] = []  # product, weights, peak
        for node in program:
            for value in dict.fromkeys(node.operands):
                self.users[value].append(node)
            self._note(node)

    def _note(self, node: Node) -> None:
        if node.op is matmul:
            self._product[node.result] = (
                self._product.get(node.operands[-1], node) if node.operands[2:] else node
            )
        elif isinstance(node.op, Reduce) and node.op.combine is maximum:
            self.peak_in[node.result] = node
        elif is_elementwise(node) and not isinstance(node.op, Copy):
            value, operands = node.result, [x for x in node.operands if not x.weak]
            if all(x in self.positional for x in operands):
                self.positional[value] = work(node) + sum(self.positional[x] for x in set(operands))
            for x in reversed(operands):
                if x in self._product and x.type.numel == value.type.numel:
                    self._product[value] = self._product[x]
                if x in self.peak_in and x not in self._product:
                    self.peak_in[value] = self.peak_in[x]
                if x.type.numel == value.type.numel:
                    self.weights_in[value] |= self.weights_in[x]
            if node.op is exp and (difference := node.operands[0].made_by(subtract)):
                self._note_weights(node, *difference.operands)

    def _note_weights(self, node: Node, scores: Value, shift: Value) -> None:
        """A backward is given its shift as an input."""
        peak, is_given = self.peak_in.get(shift), view_base(shift).node is None and not shift.weak
        if scores in self._product and (peak or is_given) and 0 not in scores.shape:
            self.softmaxes.append((self._product[scores], node, peak))
            self.weights_in[node.result] = frozenset([node])

    def is_used_by_sinks_since(self, values: Iterable[Value], first: Node) -> bool:
        """Whether any of `values` needs a sink from `first` on, so that merging risks a cycle."""
        seen, pending = set[Node](), producers(values)
        while pending:
            if (node := pending.pop()) not in seen and self.position[node] >= self.position[first]:
                if node in self.sinks:
                    return True
                seen.add(node)
                pending += producers(node.operands)
        return False
