"""Sums of a function of `x - shift`, where the shift comes from an earlier reduction of the row.

Both kinds can be summed around any other point and moved afterwards, so they need no second pass.
"""

from __future__ import annotations

from typing import NamedTuple

from triweld.graph.nodes import Node, Value
from triweld.graph.ops.creation import number_in
from triweld.graph.ops.pointwise import divide, exp, multiply, select, subtract
from triweld.graph.ops.reductions import reduce_sum, reduced_shape
from triweld.graph.types import widened


class Shifted(NamedTuple):
    """The sum of `exp(x - shift)`, or of squared deviations from the mean where `mask` holds."""

    x: Value
    shift: Value
    is_exponential: bool
    mask: Value | None = None

    @property
    def elements(self) -> list[Value]:
        return [self.x] if self.mask is None else [self.x, self.mask]


def shifted_sum(node: Node) -> Shifted | None:
    if node.op is not reduce_sum:
        return None
    if power := node.operands[0].made_by(exp):
        found = _difference(power.operands[0], node)
        return found and Shifted(*found, is_exponential=True)
    square = node.operands[0].made_by(multiply)
    if square is None or square.operands[0] is not square.operands[1]:
        return None
    deviation, mask = square.operands[0], None
    if (choice := deviation.made_by(select)) and number_in(choice.operands[2]) == 0:
        mask, deviation, _ = choice.operands
    found = _difference(deviation, node)
    # Around anything but its mean, a row with an infinity would sum to that, and not to NaN.
    mean = found and found[1].made_by(divide)
    total = mean and mean.operands[0].made_by(reduce_sum)
    if (
        found
        and total
        and total.operands[0] is found[0]
        and total.attrs["axes"] == node.attrs["axes"]
    ):
        return Shifted(*found, is_exponential=False, mask=mask)
    return None


def _difference(value: Value, total: Node) -> tuple[Value, Value] | None:
    """`x` and `shift` of `x - shift`, if that is in fp32 or fp64, with one shift for each row."""
    if (difference := value.made_by(subtract)) is None:
        return None
    (x, shift), dtype = difference.operands, total.result.dtype
    is_of_row = shift.shape == reduced_shape(x.shape, total.attrs["axes"], True)
    is_wide = x.dtype == shift.dtype == dtype == widened(dtype) and not shift.weak
    return (x, shift) if is_of_row and is_wide and x.shape == total.operands[0].shape else None


def shifted_exponential(node: Node) -> tuple[Value, Value] | None:
    found = shifted_sum(node)
    return (found.x, found.shift) if found and found.is_exponential else None
