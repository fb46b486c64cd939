"""A sum of matmuls that have no other reader becomes one accumulation, rounded once."""

from __future__ import annotations

import itertools

from triweld.graph.nodes import Value
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.pointwise import add
from triweld.graph.ops.views import reshape, reshaped
from triweld.graph.passes.rewriting import Capture, Pattern, RuleSet
from triweld.graph.types import widened

accumulate_products = RuleSet("accumulate_products", level=2, built_in=True)


def _products(name: str, operands: int) -> list[Pattern]:
    captures = (Capture(f"{name}{k}") for k in range(operands))
    product = Pattern(matmul, *captures, alpha=1.0, only_use=True, name=name)
    return [product, Pattern(reshape, product, only_use=True)]


_SUMS = itertools.product(_products("earlier", 2) + _products("earlier", 3), _products("later", 2))


@accumulate_products.rule(*(Pattern(add, earlier, later) for earlier, later in _SUMS))
def add_in_the_accumulator(root: Value, earlier: Value, later: Value) -> Value | None:
    assert earlier.node is not None and later.node is not None
    dtypes = {x.dtype for x in (root, *earlier.node.operands[:2], *later.node.operands)}
    shapes = {x.shape for x in root.node.operands} if root.node else set()
    if (
        len(dtypes) > 1
        or root.dtype.itemsize == 1
        or shapes != {root.shape}
        or earlier.type != later.type
        or earlier is later
    ):
        return None
    total = matmul(*earlier.node.operands, **earlier.node.attrs | {"dtype": widened(root.dtype)})
    return reshaped(matmul(*later.node.operands, total, **later.node.attrs), root.shape)
