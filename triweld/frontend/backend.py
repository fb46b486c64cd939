"""The `torch.compile` backend: AOTAutograd splits Dynamo's graph, and each half is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from triweld.compiler import Options, Pipeline
from triweld.frontend.aten.decompositions import decompositions
from triweld.frontend.attention import keep_attention_whole
from triweld.frontend.fx_runner import GraphRunner
from triweld.frontend.partition import partition
from triweld.frontend.torch_internals import (
    aot_autograd,
    boxed,
)

GraphCompiler = Callable[[GraphModule, str], Callable[[list[Any]], Sequence[Any]]]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="triweld")` calls."""
    pipeline = Pipeline(Options.of({"mode": mode, **(options or {})}))
    return through_autograd(
        module, example_inputs, functools.partial(GraphRunner, pipeline=pipeline)
    )


def through_autograd(
    module: GraphModule, example_inputs: Sequence[Any], compile_graph: GraphCompiler
) -> Callable[..., Any]:
    def compiler(name: str) -> Callable[..., Any]:
        return lambda graph, inputs: boxed(compile_graph(graph, name))

    keep_attention_whole(module)
    return aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
