"""The ops that need no loop of their own, and so fit into any kind of kernel."""

from __future__ import annotations

from triweld.graph.nodes import Node
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.generator import random
from triweld.graph.ops.lookup import take
from triweld.graph.ops.memory import materialize, write
from triweld.graph.ops.parts import is_padded
from triweld.graph.ops.patches import by_pixels
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.views import View, is_plain_view


def is_elementwise(node: Node) -> bool:
    """Whether a kernel can compute any one element of the result by itself."""
    is_generated = node.op in (fill_constant, iota, random, take)
    return is_generated or (
        isinstance(node.op, Pointwise | View) and node.op not in (write, by_pixels)
    )


def computes(node: Node) -> bool:
    """Whether an op in a kernel does more than move, copy or fill elements."""
    is_a_view = is_plain_view(node.result) or is_padded(node.result)
    return not (is_a_view or node.op in (materialize, fill_constant))
