"""A matrix product in groups, whose ends are known only at run time, as in a mixture of experts.

- *Grouped rows*: `[M, K]` times `[G, K, N]` is `[M, N]`. Each group of rows has its own matrix, and
  rows beyond the last group are zero.
- *Grouped depth*: `[M, K]` times `[K, N]` is `[G, M, N]`. Each group sums its own part of `K`.

Each is the gradient of the other. The attributes are those of `matmul`.
"""

from __future__ import annotations

from typing import Any

import torch

from triweld.graph.nodes import Value
from triweld.graph.ops.matmul import Gemm, Packing, matmul, transposed
from triweld.graph.ops.pointwise import converted
from triweld.graph.symbolic.expressions import Size
from triweld.graph.types import TensorType, accumulated
from triweld.support.errors import DTypeError, ShapeError, TriweldError


def bad_ends(length: Size) -> str:
    return f"the ends of groups must not fall, and must lie between 0 and {length}"


def _infer(
    x: Value,
    y: Value,
    ends: Value,
    total: Value | None = None,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    dtype: torch.dtype | None = None,
    packing: tuple[int, int] = (1, 1),
) -> TensorType:
    if ends.rank != 1 or ends.dtype not in (torch.int32, torch.int64):
        raise DTypeError(f"the ends of groups are a vector of int32 or int64, not {ends.type}")
    if x.rank != 2 or y.rank not in (2, 3):
        raise ShapeError(f"grouped_matmul cannot multiply {x.type} and {y.type}")
    if ends.shape == (0,) or y.shape[:-2] not in ((), ends.shape):
        raise ShapeError(f"{y.type} needs one end for each of at least one group, not {ends.type}")
    if not x.dtype.is_floating_point or x.dtype.itemsize == 1:
        raise DTypeError(f"grouped_matmul takes floats of 16 bits or more, not {x.type}")
    if y.rank == 2 and packing != Packing():
        raise ShapeError("a depth that is cut into groups cannot be packed")
    transposes = {"transpose_x": transpose_x, "transpose_y": transpose_y}
    dense = matmul(x, y, **transposes, dtype=dtype, packing=packing)
    shape = dense.shape[1:] if y.rank == 3 else (*ends.shape, *dense.shape)
    if total is not None and (total.type != TensorType(accumulated(x.dtype), shape) or alpha != 1):
        raise DTypeError(f"a product of {x.type} and {y.type} cannot accumulate onto {total.type}")
    return TensorType(dense.dtype, shape)


def _normalize(x: Value, y: Value, *others: Value, **attrs: Any) -> dict[str, Any]:
    assert matmul.normalize is not None
    normal = matmul.normalize(x, y, **attrs, by_blocks=False)
    return {name: normal[name] for name in attrs}


def _reference(
    x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor, *total: torch.Tensor, **attrs: Any
) -> torch.Tensor:
    x, y = x.mT if attrs["transpose_x"] else x, y.mT if attrs["transpose_y"] else y
    dtype, wide = attrs["dtype"] or x.dtype, accumulated(x.dtype)
    length = x.shape[0 if y.ndim == 3 else 1]
    edges = [0, *([0] * len(ends) if ends.is_meta else ends.tolist()), length]
    if edges != sorted(edges):
        raise TriweldError(bad_ends(length))
    x, y, (*groups, rest) = x.to(wide), y.to(wide), map(slice, edges, edges[1:])
    if y.ndim == 3:
        zeros = x.new_zeros(len(x[rest]), y.shape[-1])
        result = torch.cat([*(x[rows] @ matrix for rows, matrix in zip(groups, y)), zeros])
    else:
        result = torch.stack([x[:, part] @ y[part] for part in groups])
    return sum(total, result * attrs["alpha"]).to(dtype)


def _gradient(
    dy: Value, result: Value, x: Value, y: Value, ends: Value, *total: Value, **attrs: Any
) -> list[Value | None]:
    swaps = attrs["transpose_x"], attrs["transpose_y"]
    (x, y), narrow = map(transposed, (x, y), swaps), converted(dy, x.dtype)
    by_x = general_grouped_matmul(narrow, transposed(y), ends, attrs["alpha"])
    by_y = general_grouped_matmul(transposed(x), narrow, ends, attrs["alpha"])
    return [*map(transposed, (by_x, by_y), swaps), None, *[dy] * len(total)]


grouped_matmul = Gemm(
    "grouped_matmul",
    required=3,
    infer=_infer,
    normalize=_normalize,
    reference=_reference,
    gradient=_gradient,
    requires=lambda x, y, ends, *total, **attrs: [ends.shape[0] - 1],
)


def general_grouped_matmul(x: Value, y: Value, ends: Value, alpha: float = 1.0) -> Value:
    """`grouped_matmul`, extended to `[G, M, K]` times `[K, N]`, where the columns are grouped."""
    if (x.rank, y.rank) != (3, 2):
        return grouped_matmul(x, y, ends, alpha=alpha)
    return transposed(grouped_matmul(transposed(y), transposed(x), ends, alpha=alpha))
