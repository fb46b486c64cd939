"""Cutting a failure down to a few ops.

Eager runs once and every value is kept. Any set of ops is then a case of its own, whose inputs are
those values, so it still sees the data that made the whole fail. A torch function is cut at the
graph that Dynamo captures, where faults of every stage show. Failing that, it is cut at the
programs that Triweld imported from it.
"""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import ismodule
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from triweld.frontend.fx.queries import origin_of
from triweld.graph.eager.evaluate import run_node, run_program
from triweld.graph.eager.interface import Interface
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.memory import materialize, write
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program, extract
from triweld.support.compat.of_torch import tree_leaves, tree_map
from triweld.support.tensors import copied
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.reproducers import Reproducer
from triweld.tools.check.sides import FunctionSides, ProgramSides, Sides
from triweld.tools.check.sides.base import observe
from triweld.tools.check.state import same_random_numbers

T = TypeVar("T")


class Graph(NamedTuple):
    """Ops in order, and a way to make a case of some of them."""

    nodes: Sequence[Any]
    cut: Callable[[Sequence[Any]], Reproducer]


def shrink(
    sides: Sides, tolerance: Tolerance, error: Exception | None, seconds: float
) -> tuple[Reproducer, int] | None:
    """A case that fails in the same way, with `error`'s type or else by its values, and the number
    of ops that it was cut from. When the time is up, it is the smallest so far."""
    deadline = time.monotonic() + seconds

    def fails(graph: Graph, nodes: Sequence[Any]) -> bool:
        try:
            part = graph.cut(nodes).sides(sides.options)
            want = part.expected()
        except Exception:  # these ops mean nothing without the others
            return False
        try:
            return part.difference(want, tolerance) is not None and error is None
        except Exception as raised:
            return type(raised) is type(error)

    for graph in _graphs(sides):
        if graph.nodes and fails(graph, graph.nodes):
            kept = fewest(graph.nodes, functools.partial(fails, graph), deadline)
            return graph.cut(kept), len(graph.nodes)
        if time.monotonic() > deadline:
            break
    return None


def fewest(items: Sequence[T], fails: Callable[[list[T]], bool], deadline: float) -> list[T]:
    """A minimal sublist that still fails: it drops halves, then quarters and so on."""
    kept, width = list(items), len(items)
    while True:
        width, before = -(-min(width, len(kept)) // 2), len(kept)
        for start in reversed(range(0, len(kept), width)):
            if time.monotonic() > deadline:
                return kept
            if (rest := kept[:start] + kept[start + width :]) and fails(rest):
                kept = rest
        if width == 1 and len(kept) == before:
            return kept


def _graphs(sides: Sides) -> Iterator[Graph]:
    if isinstance(sides, ProgramSides):
        interface = Interface(sides.second.to(sides.device), sides.device)
        yield _program_graph(interface.core, *interface.bind(sides.inputs, {}, {})[:3])
    elif isinstance(sides, FunctionSides):
        yield from _captured_graphs(sides)
        for item in sides.evidence():
            yield _program_graph(item.records[0].before, item.arguments, item.sizes, item.device)


def _program_graph(
    program: Program, arguments: Sequence[Any], sizes: Mapping[str, int], device: torch.device
) -> Graph:
    program = dce(program)
    values: dict[Value, Any] = {}

    def recording(node: Node, operands: list[Any], *where: Any) -> Sequence[torch.Tensor]:
        values.update((v, copied(x)) for v, x in zip(node.operands, operands) if v not in values)
        return run_node(node, operands, *where)

    with same_random_numbers():
        run_program(program, list(map(copied, arguments)), sizes, device, recording)

    def cut(nodes: Sequence[Node]) -> Reproducer:
        part, free = program.subprogram(nodes), extract("free", nodes, [])[1]
        for new, old in zip(part.inputs, free, strict=True):
            new.const = isinstance(old, Input) and old.const  # that decides what is folded
        outputs = [value for value in part.outputs if not value.made_by(write)]
        shrunk = part.replace(name="shrunk", outputs=outputs)
        lines = [str(node.line) for node in nodes if node.line]
        known = {"sizes": {name: sizes[name] for name in sorted(shrunk.symbols)}}
        return Reproducer(str(shrunk), True, [values[x] for x in free], len(nodes), lines, known)

    # Every output gets a buffer anyway, so a plain one is no op of the user's.
    return Graph([node for node in program if node.op is not materialize or node.origin], cut)


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.values: dict[fx.Node, Any] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        self.values[node] = tree_map(copied, tuple(result) if isinstance(result, tuple) else result)
        return result

    def stands_alone(self, node: fx.Node) -> bool:
        """Whether a node can be cut out, unlike a switch of modes or an op with a subgraph."""
        touched = tree_leaves([self.values[each] for each in (node, *node.all_input_nodes)])
        is_plain = all(isinstance(x, torch.Tensor | int | float | None) for x in touched)
        return node.op.startswith("call") and is_plain and any(map(torch.is_tensor, touched))


def _captured_graphs(sides: FunctionSides) -> list[Graph]:
    graphs = []

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            results = (recorder := _Recorder(module)).run(*arguments)
            graphs.append(
                Graph(
                    list(filter(recorder.stands_alone, recorder.values)),
                    lambda nodes: _as_function(nodes, recorder.values, sides),
                )
            )
            return results

        return run

    observe(sides.through(backend, dynamic=False))
    return graphs


def _as_function(
    nodes: Sequence[fx.Node], values: Mapping[fx.Node, Any], sides: FunctionSides
) -> Reproducer:
    graph, chosen = fx.Graph(), set(nodes)
    free = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in chosen)
    inner = {node: graph.placeholder(f"in{k}") for k, node in enumerate(free)}
    for node in nodes:
        inner[node] = graph.node_copy(node, inner.__getitem__)
    ends = [node for node in nodes if not node.users or not chosen.issuperset(node.users)]
    graph.output(tuple(inner[node] for node in ends))
    lines = [str(line) for node in nodes if (line := origin_of(node).line)]
    arguments = {"train": sides.train} | ({"dynamic": True} if sides.dynamic else {})
    inputs = [values[node] for node in free]
    return Reproducer(_source_of(graph), False, inputs, len(nodes), lines, arguments)


def _source_of(graph: fx.Graph) -> str:
    """FX's Python as a plain function, without the statements that free memory."""
    code = graph.python_code("self")
    body = re.sub(r";\s+[\w =]+ = None$", "", code.src.strip(), flags=re.MULTILINE)
    body = re.sub(r"def forward\(self,? ?", "def shrunk(", body, count=1)
    used = {name: x for name, x in code.globals.items() if re.search(rf"(?<![\w.]){name}\b", body)}
    imports = "\n".join(_import_of(name, item) for name, item in used.items() if name != "torch")
    return f"{imports}\n\n\n{body}\n".lstrip()


def _import_of(name: str, item: Any) -> str:
    if isinstance(item, float):
        return f"from math import {name}"
    if ismodule(item):
        return f"import {item.__name__} as {name}".removesuffix(f" as {item.__name__}")
    module, own = getattr(item, "__module__", None), getattr(item, "__name__", name)
    return f"from {module} import {own} as {name}".removesuffix(f" as {own}")
