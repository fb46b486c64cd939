"""A value at an index, written as a product of factors. This is how linearity is proved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Literal, NamedTuple

from triweld.graph.nodes import Value
from triweld.graph.ops.creation import number_in
from triweld.graph.ops.pointwise import cast, divide, multiply, select
from triweld.graph.ops.views import look_through_views
from triweld.graph.symbolic.expressions import variables_of
from triweld.graph.symbolic.indexing import Index, flatten

MOST_FACTORS = 64
Role = Literal["times", "over", "if", "unless"]


class Factor(NamedTuple):
    """One term of a product: `where(c, x, 0) / y` has "if" `c`, "times" `x` and "over" `y`.

    A failed "if" or "unless" makes the product zero even where another factor is NaN.
    """

    role: Role
    value: Value
    at: Index

    @property
    def is_constant_along_row(self) -> bool:
        return "j" not in variables_of(self.at)

    @property
    def is_condition(self) -> bool:
        return self.role in ("if", "unless")

    @property
    def key(self) -> Hashable:
        number = number_in(self.value)
        element = self.value, flatten(self.at, self.value.shape)
        return self.role, element if number is None else number


def factors_of(value: Value, at: Index) -> list[Factor]:
    """A value's factors, past any casts. One that is constant along a row is not split."""
    found: list[Factor] = []
    pending = [Factor("times", value, at)]
    while pending:
        role, value, at = pending.pop()
        factor = Factor(role, *look_through_views(value, at))
        may_split = role == "times" and len(found) + len(pending) <= MOST_FACTORS
        if may_split and not factor.is_constant_along_row and (parts := _parts(factor)):
            pending += parts
        else:
            found.append(factor)
    return found


def _parts(factor: Factor) -> list[Factor]:
    node = factor.value.made_by(cast, multiply, divide, select)
    if node is None or not factor.value.dtype.is_floating_point:
        return []
    first, *rest = (read[:2] for read in multiply.reads(node, factor.at))
    if node.op is not select:
        role: Role = "over" if node.op is divide else "times"
        return [Factor("times", *first), *(Factor(role, *other) for other in rest)]
    if number_in(rest[1][0]) == 0:
        return [Factor("if", *first), Factor("times", *rest[0])]
    if number_in(rest[0][0]) == 0:
        return [Factor("unless", *first), Factor("times", *rest[1])]
    return []


def are_equal(a: list[Factor], b: list[Factor]) -> bool:
    return Counter(factor.key for factor in a) == Counter(factor.key for factor in b)
