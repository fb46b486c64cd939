"""Compiling a torch function or module only to look at it. No compiled graph is run."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from triweld.compiler import Pipeline
from triweld.frontend.backend import through_autograd
from triweld.frontend.fx_nodes import example
from triweld.frontend.fx_runner import GraphRunner
from triweld.graph.errors import TriweldError
from triweld.graph.storage import span_of
from triweld.internals.of_torch import (
    backend_error_in,
    compiling_everything_at_once,
    example_value,
    tree_map_only,
)


def compile_afresh(
    function: Callable[..., Any], backend: Callable[..., Any], dynamic: bool = False
) -> Callable[..., Any]:
    """`torch.compile` under a new code object, which leaves Dynamo's cache for `function` alone."""
    if not callable(function):
        raise TriweldError(
            f"expected a Program, a function or a module, not {type(function).__name__}"
        )

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    fresh = types.FunctionType(
        entry.__code__.replace(), entry.__globals__, closure=entry.__closure__
    )
    compiled = torch.compile(fresh, backend=backend, dynamic=dynamic)

    def call(*args: Any, **kwargs: Any) -> Any:
        with compiling_everything_at_once():
            try:
                return compiled(*args, **kwargs)
            except RuntimeError as error:
                if isinstance(inner := backend_error_in(error), TriweldError):
                    raise inner from None
                raise

    return call


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    pipeline: Pipeline,
    train: bool,
    dynamic: bool,
) -> list[GraphRunner]:
    """The compiled graphs: the forward ones, and then with `train` the backward ones."""
    runners: dict[str, list[GraphRunner]] = {"forward": [], "backward": []}

    def compile_graph(module: GraphModule, name: str) -> Callable[[list[Any]], list[Any]]:
        runners[name].append(runner := GraphRunner(module, name, pipeline))
        return lambda arguments: [_stand_in(output) for output in runner.outputs]

    recording = functools.partial(
        through_autograd, compile_graph=compile_graph, options=pipeline.options
    )
    compiled = compile_afresh(function, recording, dynamic)
    with torch.set_grad_enabled(train):
        compiled(*args, **kwargs)
    return runners["forward"] + runners["backward"][::-1]


def at_example_sizes(traced: Any) -> Any:
    return tree_map_only(torch.SymInt, lambda number: example_value(number, 1), traced)


def _stand_in(output: Any) -> Any:
    traced = example(output) if isinstance(output, Node) else output
    if not isinstance(traced, torch.Tensor):
        return at_example_sizes(traced)
    shape, strides = at_example_sizes((tuple(traced.shape), traced.stride()))
    flat = torch.zeros(span_of(shape, strides), dtype=traced.dtype, device=traced.device)
    return flat.as_strided(shape, strides)
