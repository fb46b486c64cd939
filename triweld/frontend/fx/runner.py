"""Running an ATen graph as a list of steps: compiled subgraphs, and torch's ops between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule, Node, Proxy

from triweld.compiler import Pipeline
from triweld.frontend.fx.planner import Planner
from triweld.frontend.fx.queries import RESULT_COUNT, example, is_complex, is_view
from triweld.frontend.fx.steps import Subgraph
from triweld.frontend.fx.symbolic import Getter
from triweld.runtime.donation import expose
from triweld.runtime.loader import execute
from triweld.support.algorithms import dead_after
from triweld.support.compat.of_aot import PartOfAnEntry, refuser_of_a_double_backward
from triweld.support.compat.of_eager import with_its_data
from triweld.support.compat.of_operators import count_of_modes, without_modes
from triweld.support.errors import TriweldError

EXPOSED = "triweld_exposed"  # in the meta of an input that no kernel may overwrite


class GraphRunner(PartOfAnEntry):
    """Called with one list of the graph's inputs, which it empties so that they can be freed."""

    def __init__(self, module: GraphModule, name: str, pipeline: Pipeline) -> None:
        planner = Planner(module, name, pipeline)
        self.module, self.name, self.steps = module, name, planner.steps
        self.subgraphs = [step for step in self.steps if isinstance(step, Subgraph)]
        self.inputs = module.graph.find_nodes(op="placeholder")
        outputs: Any = module.graph.output_node().args[0]
        self.outputs = outputs
        self.results_for_the_caller: Any = outputs[: module.meta.get(RESULT_COUNT)]
        self._source, self._names = self._straight_line(planner.input_symbols)
        ops = itertools.filterfalse(is_view, module.graph.nodes)
        self._is_complex = is_complex([example(x) for x in ops if x.op != "placeholder"])
        self._counts = len(self.inputs), [isinstance(x, Node) for x in outputs]
        self._run = execute(self._source, dict(self._names))["run"]

    def __call__(self, arguments: Any) -> list[Any]:
        if not (self._is_complex and count_of_modes()):
            return self._run(arguments)
        # torch watches a first call through a mode, under which `pinv` and others lose conjugates.
        with without_modes():
            return self._run(arguments)

    def __getstate__(self) -> dict[str, Any]:
        """All that it needs to run, which is not its graph."""
        names = "subgraphs", "_source", "_names", "_counts", "_is_complex"
        return {name: vars(self)[name] for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._run = execute(self._source, dict(self._names))["run"]

    def as_a_module(self) -> GraphModule:
        """A graph that only calls this runner."""
        graph, (inputs, is_computed) = Graph(), self._counts

        @torch.compiler.disable
        def run_graph(*arguments: Any) -> list[Any]:
            return self(list(arguments))

        given = tuple(graph.placeholder(f"x{k}") for k in range(inputs))
        results: Any = Proxy(graph.call_function(run_graph, given))
        graph.output([results[k].node if x else None for k, x in enumerate(is_computed)])
        return GraphModule({}, graph)

    def _straight_line(
        self, definitions: Sequence[tuple[str, Node, Getter]]
    ) -> tuple[str, dict[str, Any]]:
        """The source and globals of a walk over the steps, which drops values as they die."""
        names = {node: f"v{k}" for k, node in enumerate(self.module.graph.nodes)}
        returned = set(self.module.graph.output_node().all_input_nodes)
        touched = [each for step in self.steps for each in (step.operands, step.results)]
        unused, *deaths = dead_after([self.inputs, *touched], kept=returned)

        def listed(nodes: Iterable[Node]) -> str:
            return f"[{', '.join(names[node] for node in nodes)}]"

        gradients = [names[node] for node in self.inputs if node.name.startswith("tangents")]
        sizes = (f"{name!r}: read[{k}]({names[x]})" for k, (name, x, _) in enumerate(definitions))
        lines = [
            f"{listed(self.inputs)} = arguments",
            "arguments.clear()",
            *["explain_a_double_backward()"] * bool(gradients),
            *(f"{name} = with_its_data({name})" for name in gradients),
            *(f"expose({names[node]})" for node in self.inputs if node.meta.get(EXPOSED)),
            f"known = {{{', '.join(sizes)}}}",
            f"del {listed(unused)}",
        ]
        for k, step in enumerate(self.steps):
            lines += [f"operands = {listed(step.operands)}", f"del {listed(deaths[2 * k])}"]
            lines += [f"{listed(step.results)} = steps[{k}](operands, known)"]
            lines += [f"del {listed(deaths[2 * k + 1])}"]
        outputs = (
            names[x] if isinstance(x, Node) else f"fixed[{k}]" for k, x in enumerate(self.outputs)
        )
        lines.append(f"return [{', '.join(outputs)}]")
        namespace = {
            "steps": [step.run for step in self.steps],
            "read": [read for *_, read in definitions],
            "fixed": [None if isinstance(x, Node) else x for x in self.outputs],
            "with_its_data": with_its_data,
            "expose": expose,
            "explain_a_double_backward": _explain_a_double_backward,
        }
        return "\n    ".join(["def run(arguments):", *lines]) + "\n", namespace


class _DoubleBackwardError(TriweldError, RuntimeError):
    """It takes the place of torch's RuntimeError, which gives no way out."""


def _explain_a_double_backward() -> None:
    def refuse(upstream: Any) -> NoReturn:
        hint = "tw.as_module(tw.capture(model, *inputs)), called outside it, has every derivative"
        raise _DoubleBackwardError("torch.compile does not support double backward", hint=hint)

    if (node := refuser_of_a_double_backward()) is not None:
        node.register_prehook(refuse)
