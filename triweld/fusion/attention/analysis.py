"""One sweep over a program, which finds each softmax of a GEMM, and every value's readers."""

from __future__ import annotations

import functools
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from triweld.fusion.limits import MOST_MASK_INSTRUCTIONS
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.loops.operands import fused_operands
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import take
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import Copy
from triweld.graph.ops.pointwise import exp, maximum, subtract
from triweld.graph.ops.reductions import Reduce
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program, dependents, producers


class SoftmaxMatch(NamedTuple):
    """A softmax of a GEMM: `weights` is `exp(f(scores) - shift)`. A given shift has no max."""

    scores: Node
    weights: Node
    row_max: Node | None


class Analysis:
    """What the sweep finds. `upstream` are the inputs of a backward that will be cut off."""

    def __init__(self, program: Program, model: TimeModel, upstream: Iterable[Value] = ()) -> None:
        self.program, self.model, self.returned = program, model, set(program.outputs)
        self.backward = dependents(program, upstream)
        self.position = {node: position for position, node in enumerate(program)}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self.softmaxes: list[SoftmaxMatch] = []
        self.consumers: set[Node] = set()  # each region adds its own
        # The values that depend on positions alone, as a causal mask does, with their instructions.
        self.positional: dict[Value, int] = {}
        # And those that also depend on integers from memory, such as the position in a cache.
        self.masks: dict[Value, int] = {}
        # The GEMM, the maximum and the softmax weights that a value is an elementwise function of.
        self._gemm_in: dict[Value, Node] = {}
        self.max_in: dict[Value, Node] = {}
        self.weights_in: dict[Value, frozenset[Node]] = defaultdict(frozenset)
        for node in program:
            for value in dict.fromkeys(node.operands):
                self.users[value].append(node)
            if node.op is matmul:  # of a chain that accumulates, the first stands for all
                earlier = self._gemm_in.get(node.operands[2]) if node.operands[2:] else None
                self._gemm_in[node.result] = earlier or node
            elif isinstance(node.op, Reduce) and node.op.combine is maximum:
                self.max_in[node.result] = node
            elif is_elementwise(node) and not isinstance(node.op, Copy):
                self._note_elementwise(node)

    @functools.cached_property
    def prologues(self) -> set[Node]:
        """The ops that make a Q, K or V, and are quicker done as that loads."""
        fused = fused_operands(self.program, FusionSettings(self.model))
        return {node for prologue in fused.values() for node in prologue.nodes}

    def _note_elementwise(self, node: Node) -> None:
        value, operands = node.result, [x for x in node.operands if not x.weak]
        if all(x in self.positional for x in operands):
            earlier = sum(self.positional[x] for x in set(operands))
            self.positional[value] = self.model.instructions(node) + earlier
        else:
            known = ChainMap(self.positional, self.masks)
            total = self.model.instructions(node) + sum(known.get(x, 0) for x in set(operands))
            is_of_integers = all(x in known or not x.dtype.is_floating_point for x in operands)
            if is_of_integers and total <= MOST_MASK_INSTRUCTIONS and node.op is not take:
                self.masks[value] = total
        for x in reversed(operands):
            if x in self.max_in and x not in self._gemm_in:
                self.max_in[value] = self.max_in[x]
            if x.type.numel == value.type.numel:
                self.weights_in[value] |= self.weights_in[x]
                if x in self._gemm_in:
                    self._gemm_in[value] = self._gemm_in[x]
        if node.op is exp and (difference := node.operands[0].made_by(subtract)):
            scores, shift = difference.operands
            row_max, is_given = (
                self.max_in.get(shift),
                view_base(shift).node is None and not shift.weak,
            )
            if scores in self._gemm_in and (row_max or is_given) and 0 not in scores.shape:
                self.softmaxes.append(SoftmaxMatch(self._gemm_in[scores], node, row_max))
                self.weights_in[value] = frozenset([node])

    def may_form_a_cycle(self, values: Iterable[Value], first: Node) -> bool:
        """Whether a kernel that starts at `first` could, by loading `values`, need its own result.

        It could if they depend on any consumer that is no earlier in the program than `first`.
        """
        seen, pending = set[Node](), producers(values)
        while pending:
            if (node := pending.pop()) not in seen and self.position[node] >= self.position[first]:
                if node in self.consumers:
                    return True
                seen.add(node)
                pending += producers(node.operands)
        return False
