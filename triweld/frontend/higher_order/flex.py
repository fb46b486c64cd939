"""`flex_attention`, written out in plain ops, in which `fusion` then finds attention as in any.

A `BlockMask` becomes a table with one number for each block, which the scores read as a view. So it
is a mask like any other, and a kernel skips blocks by the table's bounds over each of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from triweld.frontend.aten.attention import row_statistic
from triweld.frontend.sdpa.decomposition import (
    in_memory_order,
    memory_order_of,
    scores_of,
    weighted_sum,
    with_heads_of,
)

ONE_BLOCK = 1 << 30  # the block size that stands for no `BlockMask`
FULL = 1 << 20  # in the table. A block that is partly masked has less, and an empty one 0.


def route_flex_attention(node: Node) -> None:
    result = node.meta["example_value"][0]
    node.target = decomposed_flex_attention
    node.kwargs = {**node.kwargs, "dtype": result.dtype, "order": memory_order_of(result)}


def decomposed_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Mapping[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
    *,
    dtype: torch.dtype,
    order: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each row's log-sum-exp, and its maximum."""
    key, value = with_heads_of(query, key), with_heads_of(query, value)
    scores = scores_of(query.to(dtype), key.to(dtype)) * scale
    positions = [torch.arange(size, device=query.device) for size in scores.shape]
    with _IndexingWithTensors():
        modified = _for_each_score(score_mod, score_captures, tiles=1)(scores, *positions)
        is_kept = _for_each_score(block_mask[-1], mask_captures, tiles=0)(*positions)
    if min(block_mask[-3:-1]) < ONE_BLOCK:
        table = _for_each_block(block_mask, scores.shape)
        is_kept = (table >= FULL) | ((table > 0) & is_kept)
    scores = torch.where(is_kept, modified.to(scores.dtype), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    result = in_memory_order(weighted_sum(weights, value.to(dtype)), order)
    unit = 1 if kernel_options.get("BACKEND") == "FLASH" else math.log(2)  # the caller undoes it
    with torch.no_grad():
        row_max = row_statistic(scores, False)
    return result, _LogSumExp.apply(scores, weights.detach()) / unit, row_max / unit


class _IndexingWithTensors(TorchFunctionMode):
    """Makes `x[i]` a gather. torch would read a scalar `i` as a number, which `vmap` forbids."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.__getitem__:
            return function(*args, **kwargs or {})
        x, index = args[0], args[1] if isinstance(args[1], tuple | list) else [args[1]]
        if not any(map(torch.is_tensor, index)) or any(i is None or i is ... for i in index):
            return function(*args)
        x = x[tuple(slice(None) if torch.is_tensor(i) else i for i in index)]
        kept = (i for i in index if isinstance(i, Tensor | slice))
        return torch.ops.aten.index(x, [None if isinstance(i, slice) else i for i in kept])


def _for_each_score(function: Callable[..., Tensor], captures: Sequence[Any], tiles: int) -> Any:
    """A function of scalars, as one of `tiles` tensors of scores and a vector for each axis."""

    def mapped(*scalars: Tensor) -> Tensor:
        return function(*scalars, *captures)

    for axis in reversed(range(4)):
        mapped = torch.vmap(mapped, (*[0] * tiles, *(0 if k == axis else None for k in range(4))))
    return mapped


def _for_each_block(block_mask: Sequence[Any], shape: Sequence[Any]) -> Tensor:
    """The table, spread over the scores. Indices past a row's count may hold anything."""
    _, keys, partial_counts, partial, full_counts, full, *_ = block_mask
    (height, width), lists = map(int, block_mask[-3:-1]), [(partial_counts, partial, 1)]
    lists += [] if full is None else [(full_counts, full, FULL)]
    blocks, kinds = [], []
    for counts, indices, kind in lists:
        is_listed = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
        blocks.append(torch.where(is_listed, indices, 0).long())
        kinds.append(is_listed.int() * kind)
    table = kinds[0].new_zeros(*partial_counts.shape, (keys + width - 1) // width)
    table = table.scatter_add(-1, torch.cat(blocks, -1), torch.cat(kinds, -1))
    table = table[(None,) * (4 - table.ndim)]
    for axis in (0, 1):  # as in torch's kernel, a mask of another size repeats
        if table.size(axis) not in (1, shape[axis]):
            steps = torch.arange(shape[axis], device=table.device)
            table = table.index_select(axis, steps % table.size(axis))
    spread = table.repeat_interleave(height, 2).repeat_interleave(width, 3)
    return spread.narrow(2, 0, shape[2]).narrow(3, 0, shape[3])


class _LogSumExp(torch.autograd.Function):
    """Each row's log-sum-exp, whose gradient is the weights that the backward has anyway."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        return row_statistic(scores, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradient[..., None], None
