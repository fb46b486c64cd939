"""What is known of integer tensors without running them: their bounds, or their formula."""

from __future__ import annotations

import torch

from triweld.graph.nodes import Value
from triweld.graph.ops.creation import iota, number_in
from triweld.graph.ops.pointwise import add, bitwise_and, cast, shift_down, subtract
from triweld.graph.ops.views import concat, look_through_views, view_base
from triweld.graph.symbolic.expressions import Size
from triweld.graph.symbolic.indexing import Index, broadcast_index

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


def position_in(value: Value, at: Index, depth: int = MOST_DEPTH) -> Size | None:
    """Element `at` as index arithmetic, if `value` only adds and subtracts iotas and numbers."""
    value, at = look_through_views(value, at)
    if isinstance(number := number_in(value), int):
        return number
    if value.made_by(iota):
        return at[0]
    node = value.made_by(add, subtract) if depth and value.dtype == torch.int64 else None
    if node is None:
        return None
    x, y = (position_in(x, broadcast_index(at, x.shape), depth - 1) for x in node.operands)
    return None if x is None or y is None else x + y if node.op is add else x - y
