"""A sum of matmuls that have no other reader becomes one accumulation, rounded once."""

from __future__ import annotations

import itertools

from triweld.graph.nodes import Value
from triweld.graph.ops.grouped_matmul import grouped_matmul
from triweld.graph.ops.matmul import Gemm, group_ends, matmul
from triweld.graph.ops.pointwise import add, subtract
from triweld.graph.ops.views import reshape, reshaped
from triweld.graph.passes.rewriting import Capture, Pattern, RuleSet
from triweld.graph.types import widened

accumulate_products = RuleSet("accumulate_products", level=2, built_in=True)


def _products(op: Gemm, name: str, accumulates: bool = False) -> list[Pattern]:
    captures = (Capture(f"{name}{k}") for k in range(op.required + accumulates))
    product = Pattern(op, *captures, alpha=1.0, only_use=True, name=name)
    return [product, Pattern(reshape, product, only_use=True)]


_SUMS = [
    pair
    for op in (matmul, grouped_matmul)
    for pair in itertools.product(
        _products(op, "earlier") + _products(op, "earlier", accumulates=True),
        _products(op, "later"),
    )
]


@accumulate_products.rule(*(Pattern(add, earlier, later) for earlier, later in _SUMS))
def add_in_the_accumulator(root: Value, earlier: Value, later: Value) -> Value | None:
    assert earlier.node is not None and later.node is not None
    dtypes = {x.dtype for x in (root, *earlier.node.operands[:2], *later.node.operands[:2])}
    shapes = {x.shape for x in root.node.operands} if root.node else set()
    if (
        len(dtypes) > 1
        or root.dtype.itemsize == 1
        or shapes != {root.shape}
        or earlier.type != later.type
        or earlier is later
        or group_ends(earlier.node) != group_ends(later.node)
    ):
        return None
    op = later.node.op
    total = op(*earlier.node.operands, **earlier.node.attrs | {"dtype": widened(root.dtype)})
    return reshaped(op(*later.node.operands, total, **later.node.attrs), root.shape)


_SHIFTED = Pattern(add, Pattern(matmul, Capture("x"), Capture("y"), name="product"), Capture("by"))


@accumulate_products.rule(Pattern(subtract, _SHIFTED, Capture("by")))
def cancel_a_zero_point(root: Value, product: Value) -> Value | None:
    """Unsigned activations add a term to their product, which a quantised layer takes off again."""
    return product if root.type == product.type and not root.dtype.is_floating_point else None
