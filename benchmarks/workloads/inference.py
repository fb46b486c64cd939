"""Layers of a language model at inference: narrow weights, and one token against a cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import models

FP8 = torch.float8_e4m3fn


def int8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """With a scale for each output."""
    return scales * (x @ codes.to(x.dtype).T)


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        scales = _row_scales(weight, torch.iinfo(torch.int8).max)
        self.codes = nn.Buffer(torch.round(weight / scales).to(torch.int8))
        self.scales = nn.Buffer(scales.flatten())

    def forward(self, x: Tensor) -> Tensor:
        return int8_linear(x, self.codes, self.scales)


def quantise(model: nn.Module) -> None:
    """Give each linear layer without a bias int8 weights."""
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    for name in (name for name, layer in layers.items() if layer.bias is None):
        model.set_submodule(name, Int8Linear(layers[name].weight.detach()))


def int4_linear(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Two neighbouring codes share a byte, and each group of them a scale and a zero point."""
    codes = torch.stack((packed & 0xF, packed >> 4), dim=-1).view(*scales.shape[:2], -1)
    return x @ ((codes.to(x.dtype) - zeros) * scales).flatten(1).T


def _row_scales(x: Tensor, largest: float) -> Tensor:
    return torch.amax(x.abs(), dim=1, keepdim=True).to(torch.float32) / largest


def fp8_linear_gelu(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    rows = _row_scales(x, torch.finfo(FP8).max)
    product = torch._scaled_mm((x / rows).to(FP8), codes.T, rows, scales, out_dtype=x.dtype)
    return F.gelu(product)


def w8a8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    rows = _row_scales(x, torch.iinfo(torch.int8).max)
    product = torch._int_mm(torch.round(x / rows).to(torch.int8), codes.T)
    return (product * rows * scales).to(x.dtype)


def routed_token(
    x: Tensor, gates: Tensor, ups: Tensor, downs: Tensor, experts: Tensor, shares: Tensor
) -> Tensor:
    """One token through the `experts` that a router has picked."""
    gate, up = (torch.einsum("w,ehw->eh", x, weights[experts]) for weights in (gates, ups))
    outputs = torch.einsum("eh,ewh->ew", F.silu(gate) * up, downs[experts])
    return torch.sum(outputs * shares.unsqueeze(1), dim=0)


def long_cache_attention(q: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    scores = q @ keys.mT / math.sqrt(q.size(-1))
    is_empty = position < torch.arange(scores.size(-1), device=q.device)
    return torch.softmax(scores.masked_fill(is_empty, -math.inf), dim=-1) @ values


class DecodingLlamaBlock(models.LlamaBlock):
    """It writes a token's key and value into the caches, and expands those as Hugging Face does."""

    def forward(  # type: ignore[override]
        self, x: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, position: Tensor
    ) -> Tensor:
        q, k, v = self.heads(x, cos, sin)

        def updated(cache: Tensor, new: Tensor) -> Tensor:
            batch, heads, length, size = cache.index_copy_(2, position, new).shape
            copies = cache.unsqueeze(2).expand(batch, heads, q.size(1) // heads, length, size)
            return copies.reshape(batch, -1, length, size)

        is_filled = position.unsqueeze(1) >= torch.arange(keys.size(2), device=x.device)
        attended = F.scaled_dot_product_attention(
            q, updated(keys, k), updated(values, v), is_filled
        )
        return self.after_attention(x, attended)
