"""The pass that decides how each convolution runs."""

from __future__ import annotations

from triweld.fusion.convolution.choice import takes_the_kernel
from triweld.fusion.convolution.kernels import as_kernel_ops
from triweld.fusion.convolution.layouts import ChannelsLast, images_of
from triweld.fusion.convolution.library import as_library_call, gains_from_channels_last
from triweld.fusion.settings import FusionSettings
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.convolution import Convolution
from triweld.graph.ops.memory import materialize
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.passes.cleanup import cse, decompose
from triweld.graph.program import Program


@graph_pass(built_in=True)
def lower_convolutions(program: Program, context: PassContext) -> Program:
    """Make each convolution an implicit GEMM, a direct sum, or a library call in a good layout."""
    primitive, settings = decompose(program), FusionSettings.of(context)
    convolutions = [node for node in primitive if isinstance(node.op, Convolution)]
    if not convolutions:
        return program
    known = settings.known_in(primitive)
    is_a_kernel = {
        node: takes_the_kernel(node, primitive, settings, node.operands[1] in known)
        for node in convolutions
    }
    readers = {node: primitive.users(node.result) for node in is_a_kernel}
    channels_last, target = ChannelsLast(settings), settings.model.target
    images = {
        x
        for node in is_a_kernel
        if is_a_kernel[node] or gains_from_channels_last(node, readers[node], target)
        for x in images_of(node)
    } - set(primitive.outputs)

    def lowered(node: Node, original: Node) -> Value:
        has_known_weights = original.operands[1] in known
        if is_a_kernel[original]:
            return as_kernel_ops(node, channels_last, has_known_weights)
        result = as_library_call(node, readers[original], channels_last, has_known_weights)
        return materialize(result) if original.result in primitive.outputs else result

    def visit(node: Node, original: Node) -> list[Value] | None:
        """An image is stored where it is computed, so that all its readers share the buffer."""
        if channels_last.claim(node):
            return list(node.operands)
        if original not in is_a_kernel and images.isdisjoint(original.results):
            return None
        results = [lowered(node, original)] if original in is_a_kernel else node.results
        pairs = zip(results, original.results)
        return [channels_last.stored(x) if old in images else x for x, old in pairs]

    return cse(primitive.rebuild_with_originals(visit))
