"""What an attention kernel does differently from separate ops.

Fusion and code generation have to agree on this.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from triweld.graph.nodes import Node, Op, Read, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.views import look_through_views, view_base
from triweld.graph.program import collect
from triweld.graph.types import HALF_FLOATS

# These keep scores in fp32. An addition still rounds, so that in 16 bits `score + -1e4` is exactly
# `-1e4`, as in eager.
UNROUNDED = (matmul, p.multiply, p.divide, p.negative, p.tanh, p.exp, p.select)
# With a number as the other operand, a kernel does these to its Q, K or V as it loads them.
SCALINGS = (p.cast, p.multiply, p.divide)
LONGEST_SCALING = 4
_WIDENINGS = {(dtype, torch.float32) for dtype in HALF_FLOATS}

# Says that a GEMM equals a saved tensor. Nothing makes one, but saved programs may hold it.
same_as = Op(
    "same_as",
    infer=lambda product, saved: [],
    reference=lambda product, saved: [],
    effect=True,
    library=True,
)


def unrounded_among(score_ops: Collection[Node]) -> set[Node]:
    """The ops whose results stay in fp32. A cast is one only if it follows the softmax."""
    before_the_softmax = set(collect([node for node in score_ops if node.op is p.exp], {}))
    floats = (node for node in score_ops if node.result.dtype.is_floating_point)
    return {
        x for x in floats if x.op in UNROUNDED or (x.op is p.cast and x not in before_the_softmax)
    }


def is_scaling(node: Node) -> bool:
    return node.op in SCALINGS and sum(not x.weak for x in node.operands) == 1


def is_widening(node: Node) -> bool:
    return node.op is p.cast and (node.operands[0].dtype, node.result.dtype) in _WIDENINGS


def is_widened_bf16(value: Value) -> bool:
    node = view_base(value).node
    return node is not None and is_widening(node) and node.operands[0].dtype == torch.bfloat16


def before_widening(read: Read) -> Read:
    """The same element past any views, and past a cast from 16 bits if there is one."""
    base, at = look_through_views(read.value, read.at)
    if base.node is not None and is_widening(base.node):
        base, at = look_through_views(base.node.operands[0], at)
    return Read(base, at)


def is_a_scaled_input(node: Node) -> bool:
    """Whether it scales an input. Any other tensor's producer can do that for free."""
    for _ in range(LONGEST_SCALING):
        if not is_scaling(node):
            return False
        if (earlier := view_base(next(x for x in node.operands if not x.weak)).node) is None:
            return True
        node = earlier
    return False
