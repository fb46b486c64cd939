"""Matmuls of values that were widened from 16 bits, which can multiply the narrow values instead.

The product of two fp16 or two bf16 numbers is exact in fp32, so only the order of the sum changes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection
from typing import NamedTuple

import torch

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import number_in
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.ops.pointwise import cast, converted, divide, multiply
from triweld.graph.ops.views import is_plain_view
from triweld.graph.passes.transposes import is_moderate
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import at_most
from triweld.graph.types import HALF_FLOATS

DEEPEST_TRUNCATED_SUM = 256  # a deeper one could err over twice as much as fp32 does


class Widened(NamedTuple):
    """An fp32 value as a 16-bit one, multiplied by each of `scales` in turn."""

    narrow: Value
    scales: tuple[float, ...]


def as_widened(value: Value) -> Widened | None:
    """The 16-bit value that `value` was cast from, seen through views and positive scales."""
    views, scales = list[Node](), list[float]()
    while (node := value.node) is not None and value.dtype == torch.float32:
        value = next((x for x in node.operands if not x.weak), value)
        if node.op is cast and value.dtype in HALF_FLOATS:
            for view in reversed(views):
                value = view.op(value, **view.attrs)
            return Widened(value, tuple(scales))
        if is_plain_view(node.result):
            views.append(node)
        elif (scale := _scale_in(node, value)) is not None:
            scales.append(scale)
        else:
            break
    return None


def _scale_in(node: Node, x: Value) -> float | None:
    """The number that a node multiplies its operand `x` by."""
    others = [y for y in node.operands if y is not x]
    if not (node.op is multiply or (node.op is divide and x is node.operands[0])):
        return None
    number = number_in(others[0]) if others and x.type == node.result.type else None
    if number is None or not 0 < number < math.inf:
        return None
    return number if node.op is multiply else 1 / number


def _stays_in_range(operand: Widened | None) -> bool:
    """Whether it is fp16 times powers of two, whose products come near neither end of fp32."""
    if operand is None or operand.narrow.dtype != torch.float16:
        return False
    so_far = itertools.accumulate(operand.scales[::-1], operator.mul)
    return all(is_moderate(x) and math.frexp(x)[0] == 0.5 for x in so_far)


def with_narrow_operands(program: Program, may_rescale: Collection[Node] = ()) -> Program:
    """Give each fp32 matmul its 16-bit operands, if it has two of one dtype.

    A scaled operand has been rounded in fp32, so a matmul takes its scale over only if that is
    exact, or if it is in `may_rescale`.
    """

    def visit(node: Node, original: Node) -> Value | None:
        if node.op is not matmul or node.operands[0].dtype != torch.float32:
            return None
        operands, alpha, narrow = list(node.operands), node.attrs["alpha"], []
        is_narrowed = node.attrs["by_blocks"]
        widened = list(map(as_widened, node.operands[:2]))
        rescales = original in may_rescale or all(map(_stays_in_range, widened))
        for side, found in enumerate(widened):
            if found is None:
                continue
            if found.scales:
                scaled = alpha * math.prod(found.scales)
                if not rescales or operands[2:] or not is_moderate(scaled):
                    continue
                operands[side], alpha = converted(found.narrow, torch.float32), scaled
            narrow.append(found.narrow)
        if len(narrow) == 2 and narrow[0].dtype == narrow[1].dtype:
            operands[:2], is_narrowed = narrow, True
        if operands == list(node.operands):
            return None
        by_blocks = is_narrowed and not at_most(contracted_size(node), DEEPEST_TRUNCATED_SUM)
        changes = {"alpha": alpha, "dtype": node.result.dtype, "by_blocks": by_blocks}
        return matmul(*operands, **node.attrs | changes)

    return program.rebuild_with_originals(visit)
