"""Asking `fusion` about parts of a joint ATen graph, so that no rule of attention is stated twice.

The nodes in question are imported as a small program of their own.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from triweld.compiler import Options, Pipeline
from triweld.frontend.aten.table import LOWERINGS
from triweld.frontend.fx.importer import Importer
from triweld.frontend.fx.queries import example, is_cpu_scalar, is_plain, tensors_in
from triweld.frontend.fx.symbolic import Symbols
from triweld.fusion.attention.fusing import find_attention
from triweld.fusion.rewrites.narrow_operands import narrowed
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph import nodes as ir
from triweld.graph.passes.cleanup import decompose
from triweld.graph.program import Program
from triweld.support.compat.of_torch import tree_leaves
from triweld.support.flags import Flags


class Probe:
    def __init__(self, joint: Graph, options: Options) -> None:
        self._options = options
        self._symbols, self._primitives = Symbols(), dict[Node, Collection[ir.Node] | None]()
        self._positional: set[Node] = set()  # they read no data, as a causal mask does not
        for node in joint.nodes:
            for leaf in tree_leaves(example(node)):
                self._symbols.define(leaf)
            if self._positional.issuperset(_tensor_operands(node)) and _can_import(node):
                self._positional.add(node)

    def primitives(self, node: Node) -> Collection[ir.Node] | None:
        """The ops that a node becomes, or None if it cannot be imported."""
        if node not in self._primitives:
            found = decompose(self._program({node}, [])).nodes if _can_import(node) else None
            self._primitives[node] = found
        return self._primitives[node]

    def fuses(self, nodes: Collection[Node], results: Collection[Node]) -> bool:
        """Whether these nodes are attention that becomes a kernel, and is worth one in training."""
        found, pending = set(nodes), list(nodes)
        while pending:
            masks = self._positional.intersection(pending.pop().all_input_nodes) - found
            found |= masks
            pending += masks
        if not all(map(_can_import, found)):
            return False
        program = Pipeline(Options()).simplify(self._program(found, results))
        target = Pipeline(self._options).target_for(example(max(results)).device)
        model = TimeModel(target, self._symbols.hints, Flags.now().tf32)
        is_forced = self._options.attention == "kernel"
        return bool(find_attention(narrowed(program, model), model, {}, is_forced, trains=True))

    def _program(self, nodes: Collection[Node], results: Collection[Node]) -> Program:
        importer = Importer(self._symbols, example(max(nodes)).device, lambda x: x not in nodes)
        for node in sorted(nodes):
            importer.add(node)
        return importer.program("probe", sorted(results))


def _tensor_operands(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if tensors_in(example(x))]


def _can_import(node: Node) -> bool:
    result, operands = example(node), list(map(example, _tensor_operands(node)))
    if node.target not in LOWERINGS or not all(map(torch.is_tensor, (result, *operands))):
        return False
    is_here = all(x.device == result.device or is_cpu_scalar(x) for x in operands)
    return is_here and all(map(is_plain, (result, *operands)))
