"""`scaled_dot_product_attention`: a library call, or decomposed to become Triweld's kernel."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from triweld.frontend.sdpa.backends import SdpaCall, is_fused_on_a_gpu
from triweld.frontend.sdpa.products import scores_of, weighted_sum
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.symbolic.indexing import inverse_order
from triweld.graph.types import HALF_FLOATS
from triweld.support.compat.of_torch import example_value, multi_head_attention_with

_SDPA = (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default)


class Route(NamedTuple):
    """How one call is to run. `gpu` is the GPU that it is compiled or planned for, if any."""

    kernel: Literal["always", "instead of math", "never"]
    gpu: GpuTarget | None = None


def route_attention(module: GraphModule, route_of: Callable[[Node], Route], is_run: bool) -> None:
    """Change Dynamo's graph, since a forward and its backward have to go the same way.

    Unless the graph `is_run`, it is only planned, and may hold calls that its device cannot make.
    """
    for graph_module in [child for child in module.modules() if isinstance(child, GraphModule)]:
        calls = [node for node in graph_module.graph.nodes if _is_attention(node)]
        for node in calls:
            _reroute(node, route_of(node), is_run)
        if calls:
            graph_module.recompile()


def _reroute(node: Node, route: Route, is_run: bool) -> None:
    is_direct = node.target in _SDPA
    if route.gpu is None and route.kernel == "never":
        return
    if route.gpu is None:
        node.target = decomposed_sdpa if is_direct else _decomposed_multi_head
    else:
        node.target = _sdpa_for_a_gpu if is_direct else _multi_head_for_a_gpu
        node.kwargs = {**node.kwargs, "route": (route.kernel, route.gpu.capability, is_run)}
    if is_direct:
        node.update_kwarg("order", memory_order_of(node.meta["example_value"]))


def _sdpa_for_a_gpu(
    *args: Any, route: tuple[str, int, bool], order: Sequence[int] = (), **kwargs: Any
) -> Tensor:
    """This chooses as the graph is traced, when autocast and `sdpa_kernel` are as the user's."""
    kernel, capability, is_run = route
    call = SdpaCall(
        *map(_as_autocast_makes_it, args),
        **{name: _as_autocast_makes_it(x) for name, x in kwargs.items()},
    )
    is_fused = is_fused_on_a_gpu(call, capability)
    if kernel == "always" or (kernel == "instead of math" and not is_fused):
        is_half = call.query.dtype in HALF_FLOATS
        return decomposed_sdpa(*call, order=order, widens=is_half and not is_fused)
    if call.query.is_cuda or (is_run and not call.query.is_meta):
        return call.by_torch()
    if is_fused:
        return fused_attention(*call)
    with sdpa_kernel(SDPBackend.MATH):
        result = call.by_torch()
    return in_memory_order(result, order) if order else result


def _multi_head_for_a_gpu(*args: Any, route: tuple[str, int, bool], **kwargs: Any) -> Any:
    attend = functools.partial(_sdpa_for_a_gpu, route=route)
    return multi_head_attention_with(attend)(*args, **kwargs)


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
    widens: bool = False,
) -> Tensor:
    """The result's axes lie in memory in `order`, as the code after it was traced to expect.

    With `widens`, the second matmul of 16-bit values gives fp32 too, as in the math backend. A
    backward gets its row sums from that result, whose rounding would triple the error under a sharp
    softmax.
    """
    query, key, value, attn_mask = map(_as_autocast_makes_it, (query, key, value, attn_mask))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = _wide_matmul(query, key.mT) if widens else scores_of(query, key)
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
    if widens:
        result = _wide_matmul(weights.to(value.dtype), value).to(value.dtype)
    else:
        result = weighted_sum(weights, value)
    return in_memory_order(result, order) if order else result


def _wide_matmul(x: Tensor, y: Tensor) -> Tensor:
    """Its gradient is rounded to 16 bits, so `narrow_operands` takes the casts out of all three."""
    device, dtype = x.device.type, x.dtype
    has_autocast = torch.amp.is_autocast_available(device)
    with torch.autocast(device, enabled=False) if has_autocast else contextlib.nullcontext():
        product = x.float() @ y.float()
    if product.requires_grad:
        product.register_hook(lambda gradient: gradient.to(dtype).float())
    return product


def memory_order_of(traced: Tensor) -> list[int]:
    """Its axes, from the outermost to the innermost."""
    return sorted(range(traced.ndim), key=lambda axis: -example_value(traced.stride(axis), 1))


def in_memory_order(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(*order).contiguous().permute(inverse_order(order))


def _as_autocast_makes_it(argument: Any) -> Any:
    """An argument as torch's function would receive it: autocast narrows all its floats."""
    if not (isinstance(argument, Tensor) and argument.is_floating_point()):
        return argument
    device = argument.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    is_narrowed = is_on and argument.dtype != torch.float64
    return argument.to(torch.get_autocast_dtype(device)) if is_narrowed else argument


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
    """A fused library call for tensors with no data, where torch would not make one itself."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    if (attn_mask is None or not attn_mask.requires_grad) and query.size(-1) == value.size(-1):
        # This one has a gradient and takes grouped heads; with no data, its device does not matter.
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.size(-2))
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]
