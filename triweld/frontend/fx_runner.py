"""Running an ATen graph as a list of steps: compiled stretches, and torch's ops between them."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from triweld.compiler import Pipeline
from triweld.frontend.fx_planner import Planner
from triweld.frontend.fx_steps import Stretch
from triweld.frontend.partition import RESULT_COUNT
from triweld.frontend.torch_internals import with_its_data


class GraphRunner:
    """Called with one list of the graph's inputs, which it empties so that they can be freed."""

    def __init__(self, module: GraphModule, name: str, pipeline: Pipeline) -> None:
        planner = Planner(module, name, pipeline)
        self.module, self.name, self.steps = module, name, planner.steps
        self.stretches = [step for step in self.steps if isinstance(step, Stretch)]
        self.inputs = module.graph.find_nodes(op="placeholder")
        outputs: Any = module.graph.output_node().args[0]
        self.outputs = outputs
        self.results_for_the_caller: Any = outputs[: module.meta.get(RESULT_COUNT)]
        self._gradients = [node for node in self.inputs if node.name.startswith("tangents")]
        self._definitions = planner.input_symbols
        last_user = {node: step for step in self.steps for node in (*step.results, *step.operands)}
        returned = set(module.graph.output_node().all_input_nodes)
        self._unused = [
            node for node in self.inputs if node not in last_user and node not in returned
        ]
        self._dying = [
            [
                node
                for node in (*step.operands, *step.results)
                if last_user[node] is step and node not in returned
            ]
            for step in self.steps
        ]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        arguments.clear()
        values.update((node, with_its_data(values[node])) for node in self._gradients)
        symbols = {name: read(values[node]) for name, node, read in self._definitions}
        _forget(values, self._unused)
        for step, dying in zip(self.steps, self._dying):
            operands = [values[node] for node in step.operands]
            _forget(values, dying)
            values.update(zip(step.results, step.run(operands, symbols)))
            _forget(values, dying)
        return [values[node] if isinstance(node, Node) else node for node in self.outputs]


def _forget(values: dict[Node, Any], nodes: list[Node]) -> None:
    for node in nodes:
        values.pop(node, None)
