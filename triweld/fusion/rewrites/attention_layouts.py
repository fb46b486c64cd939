"""Copying what an attention kernel loads for each block of keys into a layout that loads well.

- A bias that is contiguous along neither queries nor keys, as a permuted table of relative
  positions is, would be loaded an element at a time, and not through the pipeline.
- On a GPU, so would a bias, a K or a V whose rows do not start on 16 bytes. Its rows are padded.
- So would an operand in tf32 that is not contiguous along the keys that its GEMM contracts.
- So would a bias of attention in planes that is not contiguous along the keys.

Every block of queries loads K and V again, and a batch shares its bias, so one copy can save much.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from triweld.fusion.attention.cost import flops_of, in_planes
from triweld.fusion.attention.fusing import attention_kernel
from triweld.fusion.attention.legality import AttentionNest
from triweld.fusion.attention.nest import HEAD_LOOPS
from triweld.fusion.loops.spec import nest_of
from triweld.fusion.memory.order import likely_steps
from triweld.fusion.memory.padded_rows import padded_strides
from triweld.fusion.memory.places import viewed
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import ALIGNMENT
from triweld.fusion.targets.time_model import SPLIT_MARGIN, Work
from triweld.graph.nodes import Input, Node, Value, exact_key
from triweld.graph.ops.group import spec_of
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.views import View, broadcast_to, is_plain_view, view_base
from triweld.graph.passes.base import PassContext, graph_pass
from triweld.graph.program import Program, extract
from triweld.graph.symbolic.expressions import variables_of
from triweld.graph.symbolic.indexing import Index

CYCLES_OF_A_GATHERED_LANE = 3  # on a CPU, in both passes over a block of scores


@graph_pass(level=2, built_in=True)
def lay_out_attention(program: Program, context: PassContext) -> Program:
    """Pad or transpose the biases, keys and values that an attention kernel would load slowly."""
    return program.rebuild(_Layouts(FusionSettings.of(context)).with_copies)


class _Source(NamedTuple):
    """A tensor as a kernel reads it. The views `before` lead to it, and those `after` from it."""

    before: Sequence[Node]
    after: Sequence[Node]
    at: Index


class _Layouts:
    def __init__(self, settings: FusionSettings) -> None:
        self.settings, self.model, self.target = settings, settings.model, settings.model.target
        self.copies: dict[Hashable, Value] = {}  # which the kernels of all layers share

    def with_copies(self, kernel: Node) -> Sequence[Value] | None:
        if (spec := spec_of(kernel)) is None or spec.kind != "attention":
            return None
        body, nest = kernel.attrs["body"], nest_of(kernel)
        assert isinstance(nest, AttentionNest)
        outside: dict[Value, Value] = dict(zip(body.inputs, kernel.operands, strict=True))
        operands: dict[tuple[Node, Value], Value] = {}
        inputs: dict[Value, Input] = {}
        for reader, x, at in nest.direct_reads:
            if "j" not in variables_of(at) or x.weak:
                continue
            source = _without_repeats(x, at)
            copy = self._copy(outside[view_base(x)], source, nest, reader in nest.accumulators)
            if copy is not None:
                inside = inputs.setdefault(copy, Input(f"copy{len(inputs)}", copy.type))
                operands[reader, x] = converted(viewed(inside, source.after), x.dtype)
                outside[inside] = copy
        if not operands:
            return None

        def visit(node: Node, original: Node) -> Value | None:
            new = [operands.get((original, a), b) for a, b in zip(original.operands, node.operands)]
            return None if new == list(node.operands) else node.with_operands(new).result

        body = body.replace(inputs=[*body.inputs, *inputs.values()]).rebuild_with_originals(visit)
        body, used = extract(body.name, body.nodes, body.outputs)
        return attention_kernel(body, [outside[x] for x in used]).results

    def _copy(
        self, base: Value, source: _Source, nest: AttentionNest, is_summed: bool
    ) -> Value | None:
        """A copy of the source in a better layout, if it has one that is worth the copy."""
        x, model = viewed(base, source.before), self.model
        loops = [loop for loop in ("m", *HEAD_LOOPS) if loop in variables_of(source.at)]
        if len(loops) != 1 or not {nest.counter("j"), nest.counter(loops[0])} <= set(source.at):
            return None
        keys, across = (source.at.index(nest.counter(loop)) for loop in ("j", loops[0]))
        steps = likely_steps(x, self.settings.strides, model)
        is_a_gathered_bias = loops == ["m"] and min(steps[keys], steps[across]) > 1
        if not (self.target.aligns_rows or is_a_gathered_bias):
            return None
        has_tma = isinstance(self.target, GpuTarget) and self.target.has_tma
        is_tf32 = is_summed and x.dtype.itemsize == 4 and model.tf32 and has_tma
        if is_tf32 or (loops == ["m"] and nest.takes_planes(model)):
            inner = keys
        elif 1 in (steps[keys], steps[across]):
            inner = keys if steps[keys] == 1 else across
        else:
            inner = max(keys, across) if loops == ["m"] else across
        # A symbolic size is known to be a multiple of 16 elements, or of nothing.
        unit = x.dtype.itemsize if all(isinstance(n, int) for n in x.shape) else 1
        others = (step * unit for axis, step in enumerate(steps) if axis != inner)
        if steps[inner] == 1 and not any(n % ALIGNMENT for n in others):
            return None
        x = converted(x, torch.int8) if x.dtype == torch.bool else x  # TMA loads no bools
        strides = padded_strides(x.shape, inner)
        key = base, strides, tuple((view.op, exact_key(view.attrs)) for view in source.before)
        copying = model.seconds(Work(2 * model.bytes(x)))
        if key not in self.copies and self._gain(nest) > SPLIT_MARGIN * copying:
            self.copies[key] = materialize(x, strides=strides)
        return self.copies.get(key)

    def _gain(self, nest: AttentionNest) -> float:
        """The seconds that slow loads would add. A GPU without tensor cores hides them."""
        model, dtype = self.model, nest.widest_dot_dtype
        if isinstance(self.target, CpuTarget):
            loads = model.guess(nest.score_count) * self.target.lanes * CYCLES_OF_A_GATHERED_LANE
            return model.seconds(Work(instructions=loads, launches=0))
        if nest.takes_planes(model):
            return sum(model.seconds(in_planes(gemm, model)) for gemm in nest.gemms) / 2
        if not self.target.uses_tensor_cores(dtype, model.tf32):
            return 0
        each_score = sum(map(model.instructions, nest.score_ops))
        loop = Work(
            flops=sum(flops_of(gemm, model) for gemm in nest.gemms),
            dtype=dtype,
            instructions=model.guess(nest.score_count) * each_score,
            launches=0,
        )
        return model.seconds(loop) * (GpuTarget.slow_operand_penalty - 1)


def _without_repeats(x: Value, at: Index) -> _Source:
    """The last in a chain of views that does not yet repeat its elements, as a broadcast does."""
    views, indices = list[Node](), [at]
    while x.node is not None and isinstance(x.node.op, View) and is_plain_view(x):
        views.insert(0, x.node)
        ((x, at, _),) = x.node.op.reads(x.node, at)
        indices.insert(0, at)
    repeating = (k for k, view in enumerate(views) if view.op is broadcast_to)
    count = next(repeating, len(views))
    return _Source(views[:count], views[count:], indices[count])
