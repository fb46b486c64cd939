"""AOTAutograd's `partition_fn`."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from triweld.compiler import Pipeline
from triweld.frontend.fx.queries import RESULT_COUNT
from triweld.frontend.training.graphs import as_graphs
from triweld.frontend.training.halves import split
from triweld.frontend.training.joint import Joint
from triweld.fusion.targets.time_model import TimeModel
from triweld.support.compat.of_torch import default_partition, fx_graph_cse
from triweld.support.flags import Flags


def partition(
    module: GraphModule, inputs: Any, *, num_fwd_outputs: int, pipeline: Pipeline, **others: Any
) -> tuple[GraphModule, GraphModule]:
    """Import the joint graph, cut it as a program, and give its halves back as graphs."""
    if not inputs:  # it is the body of a higher-order op, which torch runs
        return default_partition(module, inputs, num_fwd_outputs=num_fwd_outputs, **others)
    module.graph.eliminate_dead_code()
    module.graph = fx_graph_cse(module.graph)  # equal operands of torch's ops then share a buffer
    joint = Joint(module.graph, num_fwd_outputs)
    model = TimeModel(pipeline.target_for(joint.device), joint.symbols.hints, Flags.now().tf32)
    program, results = pipeline.simplify(joint.whole), len(joint.ends[0])
    halves = split(program, joint.forward_inputs, results, pipeline, model, joint.traced)
    forward, backward = as_graphs(module, num_fwd_outputs, joint, halves, pipeline)
    forward.meta[RESULT_COUNT] = num_fwd_outputs
    return forward, backward
