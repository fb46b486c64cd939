"""Min-cut partitioning: what the forward saves for the backward, and what is rematerialised.

torch's partitioner assumes that a matmul's result is in memory anyway, and that a gather needs its
operand there. In Triweld an epilogue fuses with the first, and the second fuses too. So this finds
a minimum cut under its own costs, and marks it on the graph for torch's partitioner to carry out.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from triweld.compiler import Options
from triweld.frontend.aten.experts import GROUPED_GEMMS
from triweld.frontend.aten.randomness import share_one_seed
from triweld.frontend.aten.table import LOWERINGS, aten, prims
from triweld.frontend.fx.queries import (
    RESULT_COUNT,
    example,
    is_random,
    is_view,
    name_of,
    packet_of,
    tensors_in,
)
from triweld.frontend.training.attention import GEMMS, RECOMPUTE, keep_scores_out
from triweld.frontend.training.saved_layouts import save_in_good_layouts
from triweld.frontend.training.widened import DONE_BY_ITS_GEMMS, needless_casts
from triweld.fusion.targets.time_model import UNKNOWN_SIZE
from triweld.support.algorithms import beyond_minimum_cut
from triweld.support.compat.of_torch import (
    example_value,
    inputs_updated_after_the_forward,
    min_cut_rematerialization_partition,
)

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_FREE_TO_RECOMPUTE = (
    aten._to_copy,
    aten.floor_divide,
    aten.full,
    aten.scalar_tensor,
    aten.arange,
    aten.ones,
    aten.zeros,
    prims.convert_element_type,
)


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, options: Options, **others: Any
) -> tuple[GraphModule, GraphModule]:
    nodes = list(joint.graph.nodes)
    has_checkpoints = any("recompute" in node.meta for node in nodes)
    share_one_seed(joint.graph)
    for node in filter(is_random, nodes):  # drawn again in a checkpoint, it would be another draw
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for updated in inputs_updated_after_the_forward(joint.graph):
        for reader in _readers(updated):
            reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # the old value will be gone
    outputs: Any = joint.graph.output_node().args[0]
    returned = {node for node in outputs[:num_fwd_outputs] if isinstance(node, Node)}
    forward = _needed_for(returned)
    updated_here = (node.all_input_nodes[0] for node in nodes if node.target is aten.copy_.default)
    stale = {reader for node in updated_here for reader in _readers(node)}
    if options.fuses_attention:
        keep_scores_out(joint.graph, forward, stale, options)
    # A user's checkpoints have priority, and torch knows how to keep an input's old value.
    if not has_checkpoints and _only_feed_updates(stale):
        gradients = {node for node in outputs[num_fwd_outputs:] if isinstance(node, Node)}
        backward = _needed_for(gradients) - forward
        for cast in needless_casts([x for x in backward if x.target in GEMMS], options) & forward:
            if "recompute" not in cast.meta:
                cast.meta |= RECOMPUTE | {DONE_BY_ITS_GEMMS: True}
        _mark_cheapest_cut(forward, returned, backward)
    halves = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **others
    )
    save_in_good_layouts(*halves, num_fwd_outputs, options)
    halves[0].meta[RESULT_COUNT] = num_fwd_outputs
    return halves


def _only_feed_updates(readers: set[Node]) -> bool:
    """Whether these have no part in the results or their gradients, like running statistics."""
    reached, pending = set(readers), list(readers)
    while pending:
        users = pending.pop().users.keys() - reached
        reached.update(users)
        pending += users
    return not any(node.op == "output" for node in reached)


def _needed_for(outputs: set[Node]) -> set[Node]:
    found, pending = set[Node](), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and tensors_in(example(node)):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _mark_cheapest_cut(forward: set[Node], returned: set[Node], backward: set[Node]) -> None:
    ordered = sorted(forward)
    needs = {
        node: [x for x in node.all_input_nodes if x in forward]
        if _can_recompute(node, forward)
        else None
        for node in ordered
    }
    wanted = [node for node in ordered if not backward.isdisjoint(node.users)]
    costs = {node: _cost_of_saving(node, forward, returned) for node in ordered}
    # On a tie, a result is saved rather than what it would be recomputed from.
    costs = {node: 2 * cost + (needs[node] is None) for node, cost in costs.items()}
    recomputed = set(beyond_minimum_cut(needs, costs, wanted))
    for node in {*wanted, *(x for user in recomputed for x in needs[user] or ())} - recomputed:
        if needs[node] is not None:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in recomputed:
        node.meta |= RECOMPUTE


def _is_never_saved(node: Node) -> bool:
    """Before the cut is chosen, only attention's scores and what GEMMs read through are marked."""
    return node.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE


def _readers(node: Node) -> list[Node]:
    """Those that read the node's data, directly or through views."""
    readers, pending = [], list(node.users)
    while pending:
        user = pending.pop()
        is_read_through = is_view(user) or user.meta.get(DONE_BY_ITS_GEMMS, False)
        pending += user.users if is_read_through else ()
        readers += [user] if tensors_in(example(user)) and not is_read_through else []
    return readers


def _is_elementwise(node: Node) -> bool:
    target: Any = node.target
    return target in LOWERINGS and (
        torch.Tag.pointwise in target.tags or packet_of(node) in _FREE_TO_RECOMPUTE
    )


def _is_a_gemm(node: Node) -> bool:
    return node.target in (*GEMMS, *_CONVOLUTIONS) or name_of(node) in GROUPED_GEMMS


def _has_no_kernel(node: Node) -> bool:
    return not (node.target in LOWERINGS or node.target is operator.getitem or _is_a_gemm(node))


def _reads_from_memory(node: Node) -> bool:
    return _is_a_gemm(node) or _has_no_kernel(node)


def _can_recompute(node: Node, forward: set[Node]) -> bool:
    """Whether a kernel of the backward could compute it in passing."""
    if is_view(node) or _is_never_saved(node):
        return True
    if node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
        return False
    return _is_elementwise(node) and not any(map(_reads_from_memory, set(_readers(node)) - forward))


def _cost_of_saving(node: Node, forward: set[Node], returned: set[Node]) -> float:
    """The backward's read, and the forward's write unless that happens anyway."""
    traced = example(node)
    if is_view(node) or _is_never_saved(node):
        return math.inf
    if not isinstance(traced, torch.Tensor):
        return 0
    sizes = (example_value(n, UNKNOWN_SIZE) for n in traced.shape)
    readers = forward.intersection(_readers(node))
    if node.op == "placeholder":
        tenths = 9  # on a tie, keeping an input holds no further memory
    elif _has_no_kernel(node) or node in returned or any(map(_reads_from_memory, readers)):
        tenths = 10
    elif _is_a_gemm(node) and not all(map(_is_elementwise, readers)):
        tenths = 10  # no such reader fits its epilogue
    else:
        tenths = 15 if len(readers) > 1 else 20  # one with several readers is often stored for them
    return math.prod(sizes) * traced.element_size() * tenths
