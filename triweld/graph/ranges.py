"""Bounds on the integers that unpacking gives, so that an index into a code book needs no check."""

from __future__ import annotations

import torch

from triweld.graph.nodes import Value
from triweld.graph.ops.creation import number_in
from triweld.graph.ops.pointwise import bitwise_and, cast, shift_down
from triweld.graph.ops.views import concat, view_base

MOST_DEPTH = 8


def largest_element(value: Value, depth: int = MOST_DEPTH) -> int | None:
    """An upper bound on the elements, if they are integers that are sure not to be negative."""
    value = view_base(value)
    if value.dtype.is_floating_point or value.dtype == torch.bool:
        return None
    if (number := number_in(value)) is not None:
        return int(number) if number >= 0 else None
    node = value.made_by(bitwise_and, cast, shift_down, concat) if depth else None
    found = [largest_element(x, depth - 1) for x in node.operands] if node else []
    known = [n for n in found if n is not None and n <= torch.iinfo(value.dtype).max]
    if node is not None and node.op is bitwise_and and known:
        return min(known)
    if node is not None and len(known) == len(found):
        count = number_in(node.operands[1]) if node.op is shift_down else 0
        return known[0] >> int(count or 0) if node.op is shift_down else max(known)
    return 255 if value.dtype == torch.uint8 else None
