"""A value at an index, taken apart as a product. This is what shows that code is linear."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Literal as Kind
from typing import NamedTuple

from triweld.graph.nodes import Value
from triweld.graph.ops.creation import number_in
from triweld.graph.ops.pointwise import cast, divide, multiply, select
from triweld.graph.ops.views import look_through_views
from triweld.graph.symbolic.expressions import variables_of
from triweld.graph.symbolic.indexing import Index, flatten

MOST_FACTORS = 64


class Factor(NamedTuple):
    """The product is zero, whatever the others hold, unless each "if" and "unless" lets it be."""

    kind: Kind["times", "over", "if", "unless"]
    value: Value
    at: Index

    @property
    def is_of_row(self) -> bool:
        return "j" not in variables_of(self.at)

    @property
    def key(self) -> Hashable:
        number = number_in(self.value)
        element = self.value, flatten(self.at, self.value.shape)
        return self.kind, element if number is None else number


def factors_of(value: Value, at: Index) -> list[Factor]:
    """Roundings are passed over. What is the same all along a row stays in one piece."""
    found: list[Factor] = []
    pending = [Factor("times", value, at)]
    while pending:
        kind, value, at = pending.pop()
        factor = Factor(kind, *look_through_views(value, at))
        is_whole = kind != "times" or factor.is_of_row or len(found) + len(pending) > MOST_FACTORS
        parts = [] if is_whole else _parts(factor)
        pending += parts
        found += [] if parts else [factor]
    return found


def _parts(factor: Factor) -> list[Factor]:
    node = factor.value.made_by(cast, multiply, divide, select)
    if node is None or not factor.value.dtype.is_floating_point:
        return []
    first, *rest = (read[:2] for read in multiply.reads(node, factor.at))
    if node.op is not select:
        kind: Kind["times", "over"] = "over" if node.op is divide else "times"
        return [Factor("times", *first), *(Factor(kind, *other) for other in rest)]
    if number_in(rest[1][0]) == 0:
        return [Factor("if", *first), Factor("times", *rest[0])]
    if number_in(rest[0][0]) == 0:
        return [Factor("unless", *first), Factor("times", *rest[1])]
    return []


def are_equal(a: list[Factor], b: list[Factor]) -> bool:
    return Counter(factor.key for factor in a) == Counter(factor.key for factor in b)
