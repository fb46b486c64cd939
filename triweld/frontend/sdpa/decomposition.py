"""`scaled_dot_product_attention` in plain ops of torch's, in which `fusion` finds attention.

In 16 bits, the scores and their gradient are made in fp32. So they neither overflow nor round,
whether or not the matmuls become one kernel. The operands stay in 16 bits, as they do in torch's
fused kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triweld.frontend.aten.attention import bmm_in_fp32
from triweld.frontend.sdpa.backends import SdpaCall
from triweld.graph.symbolic.indexing import inverse_order
from triweld.graph.types import HALF_FLOATS
from triweld.support.compat.of_torch import example_value
from triweld.support.tensors import without_autocast


def decomposed_sdpa(*args: Any, widens: bool = False, **kwargs: Any) -> Tensor:
    """It takes the arguments of torch's function.

    With `widens`, the second matmul of 16-bit values gives fp32 too, as in the math backend. A
    backward gets its row sums from that result, whose rounding would triple the error under a sharp
    softmax.
    """
    call = SdpaCall(*args, **kwargs).under_autocast()
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    if enable_gqa:
        key, value = with_heads_of(query, key), with_heads_of(query, value)
    scores = _wide_matmul(query, key.mT) if widens else scores_of(query, key)
    scores = scores * (1 / torch.sym_sqrt(max(query.size(-1), 1)) if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = F.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p)
    if widens:
        return _wide_matmul(weights.to(value.dtype), value).to(value.dtype)
    return weighted_sum(weights, value)


def with_heads_of(query: Tensor, x: Tensor) -> Tensor:
    """Keys or values with each head repeated for the query heads that share it."""
    repeats = query.size(-3) // x.size(-3)
    return x.repeat_interleave(repeats, -3) if repeats > 1 else x


def scores_of(query: Tensor, key: Tensor) -> Tensor:
    """`query @ key.mT`, in at least fp32."""
    return _batched(_Scores.apply, query, key.mT) if key.dtype in HALF_FLOATS else query @ key.mT


def weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`, with the weights rounded to the dtype of the values."""
    if value.dtype in HALF_FLOATS:
        return _batched(_WeightedSum.apply, weights, value)
    return weights @ value


def memory_order_of(traced: Tensor) -> list[int]:
    """Its axes, from the outermost to the innermost."""
    return sorted(range(traced.ndim), key=lambda axis: -example_value(traced.stride(axis), 1))


def in_memory_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes lying in `order`, as the code after it was traced to expect."""
    return x.permute(*order).contiguous().permute(inverse_order(order)) if order else x


def _wide_matmul(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y` in fp32. Its gradient is rounded, so `narrow_operands` can drop all the casts."""
    dtype = x.dtype
    with without_autocast(x.device):
        product = x.float() @ y.float()
    if product.requires_grad:
        product.register_hook(lambda gradient: gradient.to(dtype).float())
    return product


def _batched(multiply: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """A product of matrices with one batch axis, for operands whose batch axes broadcast."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    flat = (z.expand(*batch, -1, -1).reshape(math.prod(batch), *z.shape[-2:]) for z in (x, y))
    return multiply(*flat).view(*batch, x.size(-2), y.size(-1))


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        x, y = inputs
        ctx.save_for_backward(x, y)


class _Scores(_Product):
    @staticmethod
    def forward(x: Tensor, y: Tensor) -> Tensor:
        return bmm_in_fp32(x, y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        gradient = gradient.to(x.dtype)
        return gradient.bmm(y.mT), x.mT.bmm(gradient)


class _WeightedSum(_Product):
    @staticmethod
    def forward(weights: Tensor, value: Tensor) -> Tensor:
        return weights.to(value.dtype).bmm(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        weights, value = ctx.saved_tensors
        return bmm_in_fp32(gradient, value.mT), weights.to(value.dtype).mT.bmm(gradient)
