"""`scaled_dot_product_attention`: a library call, or decomposed to become Triweld's kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from triweld.graph.symbolic.indexing import inverse_order
from triweld.graph.types import widened
from triweld.support.compat.of_torch import example_value

_SDPA = (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default)


def route_attention(module: GraphModule, takes_the_kernel: Callable[[Node], bool]) -> None:
    """Change Dynamo's graph, since a forward and its backward have to go the same way."""
    for graph_module in [child for child in module.modules() if isinstance(child, GraphModule)]:
        calls = [node for node in graph_module.graph.nodes if _is_attention(node)]
        for node in calls:
            result = node.meta["example_value"]
            if node.target not in _SDPA:
                node.target = _decomposed_multi_head if takes_the_kernel(node) else node.target
            elif takes_the_kernel(node):
                node.target = decomposed_sdpa
                node.update_kwarg("order", memory_order_of(result))
            elif result.is_meta and result.ndim == 4:
                node.target = fused_attention
        if calls:
            graph_module.recompile()


def _is_attention(node: Node) -> bool:
    if node.op != "call_function" or node.target not in (*_SDPA, F.multi_head_attention_forward):
        return False
    result = node.meta.get("example_value")
    return result is not None and not getattr(result, "is_nested", False)


def decomposed_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    order: Sequence[int] = (),
) -> Tensor:
    """The result's axes lie in memory in `order`, as the code after it was traced to expect."""
    if attn_mask is not None:
        attn_mask = _as_autocast_makes_it(attn_mask)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    products = query @ key.mT
    scores = products.to(widened(products.dtype))
    scores = (
        scores * scale if scale is not None else scores / torch.sym_sqrt(max(query.size(-1), 1))
    )
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights = F.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p)
    result = weights.to(products.dtype) @ value
    return in_memory_order(result, order) if order else result


def memory_order_of(traced: Tensor) -> list[int]:
    """Its axes, from the outermost to the innermost."""
    return sorted(range(traced.ndim), key=lambda axis: -example_value(traced.stride(axis), 1))


def in_memory_order(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(*order).contiguous().permute(inverse_order(order))


def _as_autocast_makes_it(mask: Tensor) -> Tensor:
    """Autocast narrows Q, K and V at their matmuls, but a sum would leave the mask as it is."""
    device = mask.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    is_narrowed = is_on and mask.is_floating_point() and mask.dtype != torch.float64
    return mask.to(torch.get_autocast_dtype(device)) if is_narrowed else mask


def _decomposed_multi_head(*args: Any, **kwargs: Any) -> Any:
    """Dynamo keeps this function whole, so torch is asked to decompose the call inside it."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.multi_head_attention_forward(*args, **kwargs)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A GPU has a fused kernel, but on the meta device torch would decompose it in fp32."""
    if (attn_mask is not None and attn_mask.requires_grad) or query.size(-1) != value.size(-1):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    # This one has a gradient and takes grouped heads; with no data, its device does not matter.
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
