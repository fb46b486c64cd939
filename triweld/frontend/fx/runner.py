"""Running an ATen graph as a list of steps: compiled subgraphs, and torch's ops between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from triweld.compiler import Pipeline
from triweld.frontend.fx.planner import Planner
from triweld.frontend.fx.queries import RESULT_COUNT
from triweld.frontend.fx.steps import Subgraph
from triweld.frontend.fx.symbolic import Getter
from triweld.runtime.loader import execute
from triweld.support.algorithms import dead_after
from triweld.support.compat.of_eager import with_its_data


class GraphRunner:
    """Called with one list of the graph's inputs, which it empties so that they can be freed."""

    def __init__(self, module: GraphModule, name: str, pipeline: Pipeline) -> None:
        planner = Planner(module, name, pipeline)
        self.module, self.name, self.steps = module, name, planner.steps
        self.subgraphs = [step for step in self.steps if isinstance(step, Subgraph)]
        self.inputs = module.graph.find_nodes(op="placeholder")
        outputs: Any = module.graph.output_node().args[0]
        self.outputs = outputs
        self.results_for_the_caller: Any = outputs[: module.meta.get(RESULT_COUNT)]
        self._run = self._straight_line(planner.input_symbols)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        return self._run(arguments)

    def _straight_line(
        self, definitions: Sequence[tuple[str, Node, Getter]]
    ) -> Callable[[list[Any]], list[Any]]:
        """The walk over the steps as one function, which drops each value after its last reader."""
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
            *(f"{name} = with_its_data({name})" for name in gradients),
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
            "fixed": self.outputs,
            "with_its_data": with_its_data,
        }
        return execute("\n    ".join(["def run(arguments):", *lines]) + "\n", namespace)["run"]
