"""The sides of a comparison for a torch function or module, with its gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from triweld.compiler import Options, Pipeline
from triweld.frontend.backend import through_autograd
from triweld.frontend.fx.queries import is_library_call, name_of
from triweld.frontend.fx.runner import GraphRunner
from triweld.frontend.fx.steps import Subgraph, TorchStep
from triweld.support.compat.of_torch import default_partition, tree_leaves
from triweld.support.errors import TriweldError
from triweld.support.tensors import copied
from triweld.tools.check.blame import Evidence
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.coverage import only_fallbacks
from triweld.tools.check.precision import InFp64, widen_in_place
from triweld.tools.check.sides.base import Run, Sides, observe
from triweld.tools.check.state import leaves_of, leaves_only_where, numbered, own_copy, state_of
from triweld.tools.eager_work import EagerOp
from triweld.tools.tracing import compile_afresh, refuse_eager_work


@dataclass
class FunctionSides(Sides):
    """The eager side runs first: it finds the tensors that the function captures and trains."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options
    train: bool
    dynamic: bool = False
    _graphs: list[GraphRunner] = field(default_factory=list, init=False)
    _captured: list[torch.Tensor] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            kind = type(self.function).__name__
            raise TriweldError(f"expected a Program, an op, a function or a module, not {kind}")

    def eager(self) -> Run:
        return self._run(lambda function: function)

    def compiled(self) -> Run:
        graphs = self._graphs = []

        def compile_graph(graph: GraphModule, name: str) -> GraphRunner:
            graphs.append(GraphRunner(graph, name, Pipeline(self.options)))
            return graphs[-1]

        def note(op: EagerOp) -> None:
            refuse_eager_work([op], self.options)

        watch = note if self.options.fallback == "error" else None
        noting = functools.partial(
            through_autograd, compile_graph=compile_graph, pipeline=Pipeline(self.options)
        )
        return self._run(lambda function: compile_afresh(function, noting, self.dynamic, watch))

    def left_to_eager(self) -> str | None:
        steps = [step for graph in self._graphs for step in graph.steps]
        programs = [step.executable.program for step in steps if isinstance(step, Subgraph)]
        launched = [x.node for x in steps if isinstance(x, TorchStep) and x.is_launch]
        if not (programs or launched):
            return "nothing was compiled, since Dynamo gave Triweld no graph that computes anything"
        if any(map(is_library_call, launched)):
            return None
        return only_fallbacks(programs, map(name_of, launched))

    def through(self, other_backend: Callable[..., Any], dynamic: bool) -> Run:
        return self._run(lambda function: compile_afresh(function, other_backend, dynamic))

    def exact(self) -> Run:
        return self._run(_in_fp64, widen=True)

    def culprit(self, tolerance: Tolerance) -> str:
        suspects = "the import from ATen, random numbers, or small differences that add up"
        return self._first_culprit(tolerance, suspects)

    def evidence(self) -> list[Evidence]:
        found: list[Evidence] = []

        def compile_graph(graph: GraphModule, name: str) -> GraphRunner:
            runner = GraphRunner(graph, name, Pipeline(self.options, keep_records=True))
            for subgraph in runner.subgraphs:
                subgraph.call = functools.partial(_recording, found, subgraph)
            return runner

        # The user's passes see a joint graph whole. Only on torch's halves can they be evaluated.
        for cut in [default_partition] * bool(self.train and self.options.passes) + [None]:
            recording = functools.partial(
                through_autograd,
                compile_graph=compile_graph,
                pipeline=Pipeline(self.options),
                partition_fn=cut,
            )
            with contextlib.suppress(TriweldError):  # the call that raised is the last one recorded
                observe(self.through(recording, self.dynamic))
        return found

    def _run(self, prepare: Callable[[Any], Callable[..., Any]], widen: bool = False) -> Run:
        function, args, kwargs = own_copy((self.function, self.args, self.kwargs))
        state = state_of(function, (args, kwargs))
        if widen:
            widen_in_place(state.values())
        leaves = {name: x for name, x in state.items() if torch.is_tensor(x) and x.requires_grad}
        args, kwargs = leaves_only_where((self.args, self.kwargs), (args, kwargs))
        prepared = prepare(function)

        def run() -> dict[str, Any]:
            with torch.set_grad_enabled(self.train):
                outputs = leaves_of(self._call(prepared, args, kwargs, [*leaves.values()]))
                trained = leaves | numbered("captured tensor", self._captured or [])
                found = numbered("output", outputs) | state_of(function, (args, kwargs))
                return found | _gradients(outputs, trained)

        return run

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any, known: Any) -> Any:
        if self._captured is not None or not self.train:
            return function(*args, **kwargs)
        with _FindingLeaves(known) as finder:
            outputs = function(*args, **kwargs)
        self._captured = finder.found
        return outputs


class _FindingLeaves(TorchFunctionMode):
    """Tensors that want a gradient, and are neither `known` nor made by the code that runs."""

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.seen, self.found = set(known), list[torch.Tensor]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def new_leaves(tree: Any) -> list[torch.Tensor]:
            tensors = dict.fromkeys(filter(torch.is_tensor, tree_leaves(tree)))
            new = [x for x in tensors if x.requires_grad and x.is_leaf and x not in self.seen]
            self.seen.update(new)
            return new

        self.found += new_leaves((args, kwargs))
        result = function(*args, **(kwargs or {}))
        new_leaves(result)
        return result


def _in_fp64(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with InFp64():
            return function(*args, **kwargs)

    return call


def _recording(
    evidence: list[Evidence], subgraph: Subgraph, arguments: list[Any], *where: Any
) -> list[torch.Tensor]:
    kept = [copied(x.detach()) if torch.is_tensor(x) else x for x in arguments]
    evidence.append(Evidence(subgraph.records, subgraph.executable, kept, *where))
    return subgraph.executable(arguments, *where)


def _gradients(outputs: Sequence[Any], leaves: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    ends = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
    if not (ends and leaves and torch.is_grad_enabled()):
        return {}
    # Ones would hide the errors in any gradient whose true value then cancels, as a softmax's does.
    # These are the same in every dtype, and a scalar loss gets 1.
    upstream = [
        torch.arange(y.numel(), device=y.device).cos().bfloat16().reshape(y.shape).to(y.dtype)
        for y in ends
    ]
    found = torch.autograd.grad(ends, list(leaves.values()), upstream, materialize_grads=True)
    return {f"gradient of {name}": gradient for name, gradient in zip(leaves, found)}
