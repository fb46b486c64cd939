"""A matrix in panels of columns, which is how a CPU's GEMM reads its right operand.

`[..., depth, columns]` becomes `[..., panels, depth / group, width, group]`. A group of narrow
elements is what one lane multiplies at once. The last panel is filled up with zeros.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from triweld.graph.nodes import Read, Value
from triweld.graph.ops.parts import Padded
from triweld.graph.ops.views import View, is_plain_view
from triweld.graph.symbolic.expressions import Size, ceil_divide, exact_quotient
from triweld.graph.symbolic.indexing import Index
from triweld.graph.types import TensorType
from triweld.support.errors import ShapeError


def _packed_type(x: Value, *, width: int, group: int = 1) -> TensorType:
    if x.rank < 2 or min(width, group) < 1 or exact_quotient(x.shape[-2], group) is None:
        raise ShapeError(f"{x.type} has no panels of {width} columns with rows in {group}s")
    *batch, depth, columns = x.shape
    return TensorType(x.dtype, (*batch, ceil_divide(columns, width), depth // group, width, group))


def _packed_source(at: Index, x: Value, *, width: int, group: int) -> list[Read]:
    *batch, panel, word, lane, field = at
    column = panel * width + lane
    return [Read(x, (*batch, word * group + field, column), (x.shape[-1] - 1 - column,))]


def _packed(x: torch.Tensor, *, width: int, group: int) -> torch.Tensor:
    x = F.pad(x, (0, -x.size(-1) % width))
    x = x.reshape(*x.shape[:-2], x.size(-2) // group, group, x.size(-1) // width, width)
    return x.movedim((-2, -3), (-4, -1))


def _matrix_type(x: Value, *, columns: Size) -> TensorType:
    if x.rank < 4 or x.shape[-4] != ceil_divide(columns, x.shape[-2]):
        raise ShapeError(f"{x.type} does not hold the panels of {columns} columns")
    return TensorType(x.dtype, (*x.shape[:-4], x.shape[-3] * x.shape[-1], columns))


def _matrix_source(at: Index, x: Value, *, columns: Size) -> Index:
    (*batch, k, n), (width, group) = at, x.shape[-2:]
    return *batch, n // width, k // group, n % width, k % group


def _matrix(x: torch.Tensor, *, columns: int) -> torch.Tensor:
    return x.movedim((-4, -1), (-2, -3)).flatten(-2).flatten(-3, -2)[..., :columns]


to_panels = Padded("to_panels", infer=_packed_type, source=_packed_source, reference=_packed)
from_panels = View("from_panels", infer=_matrix_type, source=_matrix_source, reference=_matrix)


def is_in_panels(x: Value) -> bool:
    """Whether `x` is a view of a matrix that is stored in panels."""
    while x.node is not None and is_plain_view(x) and x.node.op is not from_panels:
        x = x.node.operands[0]
    return x.made_by(from_panels) is not None
