"""Cutting an ATen graph into steps.

An op that merely lacks a kernel stays inside its subgraph, as a call. A subgraph ends only at an op
that the IR cannot describe. Views and arithmetic on numbers are steps only if such an op or an
output needs them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from triweld.compiler import Pipeline
from triweld.frontend.fx import queries as fx
from triweld.frontend.fx.importer import Importer
from triweld.frontend.fx.queries import example, tensors_in
from triweld.frontend.fx.scope import Scope
from triweld.frontend.fx.steps import Attribute, Step, Subgraph, TorchStep, Written
from triweld.frontend.fx.symbolic import Getter

aten = torch.ops.aten


class Planner(Scope):
    def __init__(self, module: GraphModule, name: str, pipeline: Pipeline) -> None:
        super().__init__(module.graph)
        self.module, self.name, self.pipeline = module, name, pipeline
        self.steps: list[Step] = []
        self.input_symbols: list[tuple[str, Node, Getter]] = []
        self._available: set[Node] = set()  # to the steps that follow
        self._written: set[Node] = set()
        self._has_unseen_aliases = False  # torch's ops may have made some; writes then go last
        self._importer = Importer(self.symbols, self.device, self.is_outside)
        for node in module.graph.nodes:
            self._plan(node)

    def _plan(self, node: Node) -> None:
        if node.op == "placeholder":
            found = self.symbols.define(example(node))
            self.input_symbols += [(name, node, read) for name, read in found.items()]
            self._available.add(node)
        elif node.op == "get_attr":
            self._add_step(Attribute(node, self.module))
        elif node.op == "output":
            self._finish_subgraph(is_last=True)
            self._provide(node.all_input_nodes)
        elif fx.is_checked_by_tracing(node) or self.runs_on_demand(node):
            return
        elif self._can_write(node):
            if self._has_unseen_aliases and not self._importer.writes:
                self._finish_subgraph()
            self._importer.add_write(node)
            self.imported.add(node)
            self._written.add(node.all_input_nodes[0])
        elif self.can_import(node):
            if self._importer.writes:
                self._finish_subgraph()
            self._importer.add(node)
            self.imported.add(node)
        else:
            self._leave_to_torch(node)

    def _can_write(self, node: Node) -> bool:
        if node.target is not aten.copy_.default:
            return False
        target = node.all_input_nodes[0]
        is_fresh_input = target.op == "placeholder" and target not in self._written
        return is_fresh_input and self.fits_the_ir(node)

    def _leave_to_torch(self, node: Node) -> None:
        tensors = tensors_in([example(x) for x in (node, *node.all_input_nodes)])
        is_host_arithmetic = self.device.type != "cpu" and all(map(fx.is_cpu_scalar, tensors))
        is_launch = not (is_host_arithmetic or fx.is_bookkeeping(node) or fx.only_views(node))
        if is_launch and not fx.is_library_call(node):
            self.pipeline.allow_fallback(fx.name_of(node), fx.origin_of(node).line)
        waits = not self.imported.isdisjoint(self._missing(node.all_input_nodes))
        if waits or not fx.is_pure(node):
            self._finish_subgraph()
        self.left_to_torch.add(node)
        self._has_unseen_aliases |= fx.only_views(node) or (
            is_launch and (fx.is_view(node) or not fx.is_pure(node))
        )
        self._provide(node.all_input_nodes)
        self._add_step(TorchStep(node, self.symbols, is_launch))

    def _missing(self, wanted: Sequence[Node]) -> list[Node]:
        """The nodes that have to run for `wanted` to be available, operands first."""
        found: set[Node] = set()
        pending = list(wanted)
        while pending:
            if (node := pending.pop()) not in self._available and node not in found:
                found.add(node)
                if node not in self.imported and not fx.is_metadata(node):
                    pending += node.all_input_nodes
        return sorted(found)

    def _provide(self, wanted: Sequence[Node]) -> None:
        for node in self._missing(wanted):
            is_write = node.target is aten.copy_.default
            self._add_step(Written(node) if is_write else TorchStep(node, self.symbols))

    def _add_step(self, step: Step) -> None:
        self.steps.append(step)
        self._available.update(step.results)

    def _finish_subgraph(self, is_last: bool = False) -> None:
        importer = self._importer
        if importer.made or importer.writes:
            tensors = (node for node in importer.made if isinstance(example(node), torch.Tensor))
            results = list(filter(self._is_read_later, tensors))
            results = list(map(_as_it_is_read, results)) if is_last else results
            subgraph = Subgraph(importer, self.name, results, self.pipeline)
            self._provide(subgraph.operands)
            self._add_step(subgraph)
            self._importer = Importer(self.symbols, self.device, self.is_outside)

    def _is_read_later(self, node: Node) -> bool:
        """Whether anything that has not been imported reads the node's storage."""
        pending = list(node.users)
        while pending:
            user = pending.pop()
            if fx.is_view(user) and self.runs_on_demand(user):
                pending += user.users
            elif user not in self.imported and not _reads_only_metadata(user):
                return True
        return False


def _as_it_is_read(node: Node) -> Node:
    """A result, or its pairs if only they are read, which spares each call two conversions."""
    user, *others = node.users
    return user if user.target is aten.view_as_real.default and not others else node


def _reads_only_metadata(node: Node) -> bool:
    return fx.is_metadata(node) or fx.is_checked_by_tracing(node)
