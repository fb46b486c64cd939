"""A layer's forward and backward as torch operators, which any compiler of torch's can call.

An operator takes only tensors and plain values, so a layer goes by a key.
"""

from __future__ import annotations

import math
import operator
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triweld.frontend.bridge.layer import Layer, Usage, Variant
from triweld.fusion.memory.layout import strides_of
from triweld.graph.eager.arguments import size_name
from triweld.graph.nodes import Value
from triweld.graph.symbolic.expressions import Atom, Size
from triweld.support.calling.arguments import check_all_known
from triweld.support.errors import TriweldError

_LAYERS: weakref.WeakValueDictionary[str, Layer] = weakref.WeakValueDictionary()
_OPERATIONS = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def register(layer: Layer) -> str:
    """No key recurs, so no cache of compiled graphs can take one layer for another."""
    _LAYERS[key := uuid.uuid4().hex] = layer
    return key


def _layer(key: str) -> Layer:
    if (layer := _LAYERS.get(key)) is None:
        raise TriweldError(
            "this graph calls a module of `as_module` that is not in this process now"
        )
    return layer


def _number_of(key: str, tensors: Sequence[Tensor], trained: Sequence[bool], *state: Any) -> int:
    return _layer(key).number_of(Usage(tuple(x.dtype for x in tensors), tuple(trained), *state))


def _variant(key: str, *usage: Any) -> Variant:
    return _layer(key).variants[_number_of(key, *usage)]


@torch.library.custom_op("triweld::program", mutates_args=())
def run_program(
    key: str,
    tensors: list[Tensor],
    trained: list[bool],
    dtype: torch.dtype,
    is_training: bool,
    autocast: torch.dtype | None,
) -> list[Tensor]:
    return _variant(key, tensors, trained, dtype, is_training, autocast).forward(tensors)


@torch.library.custom_op("triweld::program_backward", mutates_args=())
def run_backward(
    key: str,
    number: int,
    used: list[int],
    tensors: list[Tensor],
    sizes: list[int],
    device: torch.device,
) -> list[Tensor]:
    variant = _layer(key).variants[number]
    return variant.backward(used, tensors, dict(zip(variant.symbols, sizes)), device)


@run_program.register_fake
def _traced_results(key: str, tensors: list[Tensor], *usage: Any) -> list[Tensor]:
    variant = _variant(key, tensors, *usage)
    return _empty(variant.halves.forward.outputs, _sizes_in(variant, tensors), _device_of(tensors))


@run_backward.register_fake
def _traced_gradients(
    key: str,
    number: int,
    used: list[int],
    tensors: list[Tensor],
    sizes: list[int],
    device: torch.device,
) -> list[Tensor]:
    variant = _layer(key).variants[number]
    outputs = variant.backward_from(used).program.outputs
    return _empty(outputs, dict(zip(variant.symbols, sizes)), device)


def _remember(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    key, tensors, *_ = inputs
    ctx.key, ctx.number, ctx.device = key, _number_of(*inputs), _device_of(tensors)
    ctx.variant = variant = _variant(*inputs)  # which keeps the layer until the backward has run
    ctx.sizes = _sizes_in(variant, tensors)
    ctx.devices = [x.device for x in tensors]
    ctx.save_for_backward(*([*tensors, *output][k] for k in variant.halves.saved))
    ctx.mark_non_differentiable(
        *(y for k, y in enumerate(output) if k not in variant.differentiable)
    )
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: list[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        hint = "b.grad differentiates a program twice"
        raise TriweldError("a module of `as_module` has no double backward", hint=hint)
    variant, found = ctx.variant, {}
    given = {
        k: dy for k, at in enumerate(variant.differentiable) if (dy := upstream[at]) is not None
    }
    if reached := variant.backward_from(list(given)).reached:
        sizes, tensors = (
            [ctx.sizes[x] for x in variant.symbols],
            [*ctx.saved_tensors, *given.values()],
        )
        results = run_backward(ctx.key, ctx.number, list(given), tensors, sizes, ctx.device)
        found = {k: dx.to(ctx.devices[k]) for k, dx in zip(reached, results)}
    return None, [found.get(k) for k in range(len(ctx.devices))], None, None, None, None


run_program.register_autograd(_differentiate, setup_context=_remember)


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))


def _sizes_in(variant: Variant, tensors: Sequence[Tensor]) -> dict[Any, Any]:
    axes = (pair for value, x in zip(variant.inputs, tensors) for pair in zip(value.shape, x.shape))
    sizes = {size_name(size): length for size, length in reversed(list(axes))}
    check_all_known(variant.conditions, sizes)
    return sizes


def _empty(values: Sequence[Value], sizes: Mapping[str, Any], device: torch.device) -> list[Tensor]:
    layouts = ([[_traced(n, sizes) for n in x] for x in (y.shape, strides_of(y))] for y in values)
    return [torch.empty_strided(*x, dtype=y.dtype, device=device) for y, x in zip(values, layouts)]


def _traced(size: Size, sizes: Mapping[str, Any]) -> Any:
    """Its value, where the named sizes may be torch's symbolic integers."""

    def factor(atom: Atom) -> Any:
        if atom.kind == "symbol":
            return sizes[atom.name]
        return _OPERATIONS[atom.kind](*(_traced(x, sizes) for x in atom.args))

    if isinstance(size, int):
        return size
    return sum(math.prod(map(factor, atoms), start=count) for atoms, count in size.terms.items())
