"""The two matmuls of attention. In 16 bits, the scores and their gradient are made in fp32.

So they neither overflow nor round, whether or not the matmuls become one kernel. The operands stay
in 16 bits, as they do in torch's fused kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triweld.frontend.aten.attention import bmm_in_fp32
from triweld.graph.types import HALF_FLOATS


def scores_of(query: Tensor, key: Tensor) -> Tensor:
    """`query @ key.mT`, in at least fp32."""
    return _batched(_Scores.apply, query, key.mT) if key.dtype in HALF_FLOATS else query @ key.mT


def weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`, with the weights rounded to the dtype of the values."""
    if value.dtype in HALF_FLOATS:
        return _batched(_WeightedSum.apply, weights, value)
    return weights @ value


def _batched(multiply: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Broadcast the batch axes, and make them one."""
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
