"""The attention workloads as `scaled_dot_product_attention` and FlexAttention spell them."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads import models
from benchmarks.workloads.gpu import Workload

Mask = Callable[..., Tensor]


def is_not_later(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
    return query >= key


def _is_in_window(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) & (query - key < models.WINDOW)


def _capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return models.CAP * torch.tanh(score / models.CAP)


MASKS: dict[object, Mask] = {
    models.causal_attention: is_not_later,
    models.capped_window_attention: _is_in_window,
}
_SCORE_CHANGES = {models.capped_window_attention: _capped}


@functools.cache
def visible_share(mask: Mask, length: int) -> float:
    steps = torch.arange(length, device="cpu")
    return float(mask(None, None, steps[:, None], steps).float().mean())


def library_call(workload: Workload) -> Callable[..., Tensor] | None:
    """None where the scores are capped, which the library cannot do."""
    if workload.function in _SCORE_CHANGES:
        return None
    return functools.partial(F.scaled_dot_product_attention, is_causal=True)


def flex(workload: Workload) -> Callable[..., Tensor]:
    """The block mask is made here, once, as a model would make it for all its layers."""
    length, device = workload.inputs[0].size(-2), workload.inputs[0].device
    blocks = create_block_mask(MASKS[workload.function], None, None, length, length, device)
    change = _SCORE_CHANGES.get(workload.function)
    return lambda q, k, v: flex_attention(q, k, v, score_mod=change, block_mask=blocks)
