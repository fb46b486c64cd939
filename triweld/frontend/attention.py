"""Keeping `scaled_dot_product_attention` one library call when a plan is made from meta tensors.

A GPU has a fused kernel for it, but on the meta device torch would spell it out in fp32.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch.fx import GraphModule


def keep_attention_whole(module: GraphModule) -> None:
    for graph_module in [child for child in module.modules() if isinstance(child, GraphModule)]:
        for node in graph_module.graph.find_nodes(
            op="call_function", target=F.scaled_dot_product_attention
        ):
            result = node.meta.get("example_value")
            if isinstance(result, torch.Tensor) and result.is_meta and result.ndim == 4:
                node.target = fused_attention
                graph_module.recompile()


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if (attn_mask is not None and attn_mask.requires_grad) or query.size(-1) != value.size(-1):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    # This one has a gradient and takes grouped heads; with no data, its device does not matter.
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
