"""What an attention kernel does differently from separate ops.

Fusion, code generation and the partitioner of training graphs all have to agree on this.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from triweld.fusion.loops.elementwise import is_elementwise
from triweld.graph.nodes import Node, Op, Read, Value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.lookup import take
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import Copy
from triweld.graph.ops.views import View, is_plain_view, look_through_views, view_base
from triweld.graph.program import collect
from triweld.graph.types import HALF_FLOATS

# These keep scores in fp32. An addition still rounds, so that in 16 bits `score + -1e4` is exactly
# `-1e4`, as in eager.
UNROUNDED = (matmul, p.multiply, p.divide, p.negative, p.tanh, p.exp, p.select)
# With a number as the other operand, a kernel does these to its Q, K or V as it loads them.
SCALINGS = (p.cast, p.multiply, p.divide)
LONGEST_SCALING = 4
_WIDENINGS = {(dtype, torch.float32) for dtype in HALF_FLOATS}

# An assumption, like `llvm.assume`: a GEMM equals a tensor that the forward has saved. The GEMM is
# never run. It shows `gradients` how the forward's result was made.
same_as = Op(
    "same_as",
    infer=lambda product, saved: [],
    reference=lambda product, saved: [],
    effect=True,
    library=True,
)


def is_recomputed(node: Node) -> bool:
    """Whether a kernel always computes this op itself, if it has an element for each score."""
    return is_elementwise(node) and node.op is not take


def keeps_scores_in_fp32(node: Node) -> bool:
    """Whether an op that is given fp32 scores in place of 16-bit ones then acts as in a kernel.

    A cast does: it still gives the dtype that it names.
    """
    return node.op in UNROUNDED or node.op is p.cast or isinstance(node.op, View)


def unrounded_among(score_ops: Collection[Node]) -> set[Node]:
    """A cast rounds if it comes before the softmax, as an addition does, and not if after it."""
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


def is_done_on_load(node: Node) -> bool:
    return is_scaling(node) or isinstance(node.op, Copy) or is_plain_view(node.result)


def is_a_scaled_input(node: Node) -> bool:
    """Only an input is scaled on the way in. Any other tensor's producer can do that for free."""
    for _ in range(LONGEST_SCALING):
        if not is_scaling(node):
            return False
        if (earlier := view_base(next(x for x in node.operands if not x.weak)).node) is None:
            return True
        node = earlier
    return False
