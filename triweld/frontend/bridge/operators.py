"""A layer's forward and backward as torch operators, which any compiler of torch's can call.

An operator takes only tensors and plain values, so a layer goes by a key.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triweld.frontend.bridge.layer import CompiledLayer, Layer, Usage
from triweld.frontend.fx.symbolic import traced_size
from triweld.fusion.memory.layout import strides_of
from triweld.graph.nodes import Value
from triweld.support.calling.arguments import check_all_known
from triweld.support.errors import TriweldError

_LAYERS: weakref.WeakValueDictionary[str, Layer] = weakref.WeakValueDictionary()


def register(layer: Layer) -> str:
    """A key for a layer. None recurs, so no cache of graphs can take one layer for another."""
    _LAYERS[key := uuid.uuid4().hex] = layer
    return key


def _layer(key: str) -> Layer:
    if (layer := _LAYERS.get(key)) is None:
        raise TriweldError(
            "this graph calls a module of `as_module` that is not in this process now"
        )
    return layer


def _number_of(key: str, tensors: Sequence[Tensor], trained: Sequence[bool], *state: Any) -> int:
    device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    usage = Usage(device, tuple(x.dtype for x in tensors), tuple(trained), *state)
    return _layer(key).number_of(usage, tensors)


def _compiled(key: str, *usage: Any) -> CompiledLayer:
    return _layer(key).compiled[_number_of(key, *usage)]


@torch.library.custom_op("triweld::program", mutates_args=())
def run_program(
    key: str,
    tensors: list[Tensor],
    trained: list[bool],
    dtype: torch.dtype,
    is_training: bool,
    autocast: torch.dtype | None,
) -> list[Tensor]:
    return _compiled(key, tensors, trained, dtype, is_training, autocast).forward(tensors)


@torch.library.custom_op("triweld::program_backward", mutates_args=())
def run_backward(
    key: str, number: int, used: list[int], tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    compiled = _layer(key).compiled[number]
    return compiled.backward(used, tensors, dict(zip(compiled.symbols, sizes)))


@run_program.register_fake
def _traced_results(key: str, tensors: list[Tensor], *usage: Any) -> list[Tensor]:
    compiled = _compiled(key, tensors, *usage)
    check_all_known(compiled.conditions, sizes := compiled.sizes_in(tensors))
    return _empty(compiled.halves.forward.outputs, sizes, compiled.usage.device)


@run_backward.register_fake
def _traced_gradients(
    key: str, number: int, used: list[int], tensors: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    compiled = _layer(key).compiled[number]
    outputs = compiled.backward_from(used).program.outputs
    return _empty(outputs, dict(zip(compiled.symbols, sizes)), compiled.usage.device)


def _remember(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    key, tensors, *_ = inputs
    ctx.key, ctx.number = key, _number_of(*inputs)
    ctx.compiled = compiled = _compiled(*inputs)  # which keeps the layer until the backward has run
    ctx.sizes = compiled.sizes_in(tensors)
    ctx.devices = [x.device for x in tensors]
    ctx.save_for_backward(*([*tensors, *output][k] for k in compiled.halves.saved))
    ctx.mark_non_differentiable(
        *(y for k, y in enumerate(output) if k not in compiled.differentiable)
    )
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        hint = "b.grad differentiates a program twice"
        raise TriweldError("a module of `as_module` has no double backward", hint=hint)
    compiled, found = ctx.compiled, {}
    given = {
        k: dy for k, at in enumerate(compiled.differentiable) if (dy := upstream[at]) is not None
    }
    if reached := compiled.backward_from(list(given)).reached:
        sizes, tensors = (
            [ctx.sizes[x] for x in compiled.symbols],
            [*ctx.saved_tensors, *given.values()],
        )
        results = run_backward(ctx.key, ctx.number, list(given), tensors, sizes)
        found = {k: dx.to(ctx.devices[k]) for k, dx in zip(reached, results)}
    return None, [found.get(k) for k in range(len(ctx.devices))], None, None, None, None


run_program.register_autograd(_differentiate, setup_context=_remember)


def _empty(values: Sequence[Value], sizes: Mapping[str, Any], device: torch.device) -> list[Tensor]:
    layouts = (
        [[traced_size(n, sizes) for n in x] for x in (y.shape, strides_of(y))] for y in values
    )
    return [torch.empty_strided(*x, dtype=y.dtype, device=device) for y, x in zip(values, layouts)]
