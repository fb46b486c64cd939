"""Saving the 16-bit value in place of its fp32 copy, where the backward's GEMMs can use that.

The two halves are compiled apart, so a backward that was given the copy could not tell what it is.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Node

from triweld.compiler import Options, Pipeline
from triweld.frontend.aten.table import aten, prims
from triweld.frontend.fx.queries import example, is_view, packet_of
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.types import HALF_FLOATS

# In a node's `meta`: a GEMM reads through it, as through a view.
DONE_BY_ITS_GEMMS = "done_by_its_gemms"


def widens_on_a_gpu(node: Node, options: Options) -> bool:
    """Whether it is a cast from 16 bits to fp32, which tensor cores can do without."""
    if packet_of(node) not in (aten._to_copy, prims.convert_element_type):
        return False
    narrow, wide = example(node.all_input_nodes[0]), example(node)
    is_widening = narrow.dtype in HALF_FLOATS and wide.dtype == torch.float32
    if not is_widening or narrow.device != wide.device:
        return False
    return isinstance(Pipeline(options).target_for(wide.device), GpuTarget)


def needless_casts(gemms: Collection[Node], options: Options) -> set[Node]:
    """Those that these GEMMs read, if each such GEMM has two operands from one narrow dtype."""
    needless, needed = set[Node](), set[Node]()
    for gemm in gemms:
        operands = [_past_views(x) for x in gemm.args[:3] if isinstance(x, Node)][-2:]
        dtypes = [
            example(x.all_input_nodes[0]).dtype for x in operands if widens_on_a_gpu(x, options)
        ]
        (needless if len(dtypes) == 2 and dtypes[0] == dtypes[1] else needed).update(operands)
    return needless - needed


def _past_views(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node
