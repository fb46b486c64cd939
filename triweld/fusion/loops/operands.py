"""Operand fusion: which operands a GEMM or an attention kernel computes as its tiles load.

Such an operand is never stored. But every tile that needs it computes it again, and on a GPU the
tensor cores wait meanwhile. So it pays where the other operand is small, as in decoding.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from triweld.fusion.limits import MOST_OPERAND_OPS, MOST_OPERAND_SOURCES
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.loops.gemm import average_extents
from triweld.fusion.loops.nest import IndexMap, LoopNest
from triweld.fusion.settings import FusionSettings
from triweld.fusion.targets.time_model import SPLIT_MARGIN, TimeModel, Work
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.generator import random
from triweld.graph.ops.lookup import take
from triweld.graph.ops.matmul import is_gemm
from triweld.graph.ops.memory import Copy
from triweld.graph.ops.parts import is_padded, loaded_base
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.reductions import ReduceOrScan
from triweld.graph.ops.views import View, is_plain_view
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Index


class Prologue(NamedTuple):
    """The elementwise ops that make an operand, and the tensors that they load."""

    operand: Value
    nodes: frozenset[Node]
    sources: frozenset[Value]

    @staticmethod
    def of(operand: Value, is_loaded: Callable[[Value], bool]) -> Prologue:
        """Trace an operand back to its loads. It stops at more ops than a fused one may have."""
        nodes, sources, pending = set[Node](), set[Value](), [operand]
        while pending and len(nodes) <= MOST_OPERAND_OPS:
            if (value := pending.pop()).node is None or is_loaded(value):
                sources.update([] if value.weak else [value])
            elif value.node not in nodes:
                nodes.add(value.node)
                pending += value.node.operands
        return Prologue(operand, frozenset(nodes), frozenset(sources))

    def bytes_each(self, model: TimeModel) -> float:
        """The bytes that are loaded for one element of the operand."""
        return sum(self._share(x, model) * x.dtype.itemsize for x in self.sources)

    def instructions_each(self, model: TimeModel) -> float:
        return sum(self._share(x.result, model) * model.instructions(x) for x in self.nodes)

    def _share(self, value: Value, model: TimeModel) -> float:
        elements = model.guess(loaded_base(self.operand).type.numel)
        return min(model.guess(value.type.numel) / max(elements, 1), 1)


def fused_operands(program: Program, settings: FusionSettings) -> dict[Value, Prologue]:
    """The prologue of each value that only GEMMs read, and that they compute as they load."""
    readers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
    for node in filter(is_gemm, program):
        for side, base in enumerate(map(loaded_base, node.operands[:2])):
            if base.node is not None and _may_be_in_a_prologue(base.node):
                readers[base].append((node, side))
    if not (readers and settings.fuse) or settings.gemm == "library":
        return {}
    stored, read_elsewhere = _stored_anyway(program), _read_by_other_ops(program)
    found = {}
    for base, uses in readers.items():
        if base in stored or base in read_elsewhere or base.made_by(fill_constant):
            continue
        prologue = Prologue.of(base, stored.__contains__)
        if _is_possible(prologue) and _is_quicker(prologue, uses, settings.model):
            found[base] = prologue
    return found


def leaves_of(
    reads: Iterable[Read], is_loaded: Callable[[Value], bool]
) -> set[tuple[Value, Index]]:
    """The elements of tensors, and of `iota`, that elementwise values are computed from."""
    nest, pending = LoopNest(), [(value, at) for value, at, _ in reads]
    seen, leaves = set(pending), set[tuple[Value, Index]]()
    while pending:
        value, at = pending.pop()
        if value.node is None or value.node.op is iota or is_loaded(value):
            leaves.update([] if value.weak else [(value, at)])
            continue
        following = {(x, read.at) for x, read in nest.reads(value.node, IndexMap(at))} - seen
        seen |= following
        pending += following
    return leaves


def _may_be_in_a_prologue(node: Node) -> bool:
    return is_elementwise(node) and not isinstance(node.op, Copy) and node.op is not random


def _stored_anyway(program: Program) -> set[Value]:
    """The values that are in memory at no cost, as is all that follows a GEMM or a reduction."""
    stored, following = set(program.outputs), set[Value]()
    for node in program:
        follows = isinstance(node.op, Pointwise | View) and not following.isdisjoint(node.operands)
        if follows or is_gemm(node) or isinstance(node.op, ReduceOrScan):
            following.add(node.result)
        if not _may_be_in_a_prologue(node):
            stored.update(node.results)
            stored.update(node.operands if isinstance(node.op, Copy) or node.op.library else ())
    return {x for x in stored | following if not (is_plain_view(x) or is_padded(x))}


def _read_by_other_ops(program: Program) -> set[Value]:
    found = set(map(loaded_base, program.outputs))
    for node in program:
        if not (node.results and (is_plain_view(node.result) or is_padded(node.result))):
            found.update(map(loaded_base, node.operands[2 if is_gemm(node) else 0 :]))
    return found


def _is_possible(prologue: Prologue) -> bool:
    operand, nodes, sources = prologue
    # Triton cannot feed a float64 GEMM from narrower tensors.
    is_widened = operand.dtype == torch.float64 and any(x.dtype.itemsize < 8 for x in sources)
    gathers = sum(node.op is take for node in nodes)
    is_short = len(nodes) <= MOST_OPERAND_OPS and len(sources) + gathers <= MOST_OPERAND_SOURCES
    return is_short and not is_widened and 0 not in operand.shape


def _is_quicker(prologue: Prologue, uses: list[tuple[Node, int]], model: TimeModel) -> bool:
    base, target = prologue.operand, model.target
    elements, instructions = model.guess(base.type.numel), prologue.instructions_each(model)
    loaded = elements * prologue.bytes_each(model)
    apart = model.seconds(Work(loaded + model.bytes(base), instructions=elements * instructions))
    fused = 0.0
    for gemm, side in uses:
        batch, *sides, depth = map(model.guess, average_extents(gemm).values())
        others = model.bytes(gemm.operands[1 - side]) + model.bytes(gemm.result)
        flops = 2 * batch * math.prod(sides) * depth
        plain = Work(others + model.bytes(base), flops=flops, dtype=base.dtype)
        repeats = math.ceil(sides[1 - side] / target.typical_gemm_tile)
        computing = plain._replace(
            bytes=others + loaded,
            flops=flops * target.computed_operand_penalty,
            instructions=batch * sides[side] * depth * repeats * instructions,
        )
        apart, fused = apart + model.seconds(plain), fused + model.seconds(computing)
    return fused * SPLIT_MARGIN < apart
