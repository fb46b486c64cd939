"""Layers that need more than dense kernels: experts, recurrences and block masks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def experts(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    """The rows of `x` are sorted by expert, and `ends` has where each expert's stop."""
    gates, values = (torch._grouped_mm(x, weights.mT, ends) for weights in (gate, up))
    return torch._grouped_mm(F.silu(gates) * values, down.mT, ends)


def uneven_ends(rows: int, groups: int) -> Tensor:
    """The last group is about three times as large as the first."""
    shares = (1 + 2 * torch.arange(groups) / max(groups - 1, 1)).cumsum(0)
    return (shares / shares[-1] * rows).round().int()


def linear_recurrence(decay: Tensor, x: Tensor) -> Tensor:
    def combine(earlier: tuple[Tensor, Tensor], later: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return associative_scan(combine, (decay.sigmoid(), x), 1)[1]


class DocumentAttention:
    """Causal attention within each of several packed documents."""

    def __init__(self, tokens: int, documents: int) -> None:
        ids = (torch.arange(tokens)[:, None] >= uneven_ends(tokens, documents)).sum(1)

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (ids[query] == ids[key]) & (key <= query)

        self.mask = create_block_mask(is_visible, None, None, tokens, tokens, ids.device)
        with torch.device("cpu"):
            lengths = uneven_ends(tokens, documents).diff(prepend=torch.zeros(1))
        self.keys_each = float((lengths * (lengths + 1) / 2).sum()) / tokens

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, block_mask=self.mask)


def flops_by_formula(function: Callable[..., Tensor], first: Tensor) -> int | None:
    """For the functions that call a higher-order op, which a dispatch mode cannot follow."""
    if isinstance(function, DocumentAttention):
        return round(4 * first.numel() * function.keys_each)
    return 0 if function is linear_recurrence else None
