"""A layer's forward and backward as torch operators, which any compiler of torch's can call.

An operator takes only tensors and plain values, so a layer goes by a key. Plain eager calls skip
the operators, which take longer than a small layer.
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
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Value
from triweld.support.calling.arguments import check_all_known
from triweld.support.compat.of_eager import is_awaited, is_intercepted, version_of
from triweld.support.errors import TriweldError

_LAYERS: weakref.WeakValueDictionary[str, Layer] = weakref.WeakValueDictionary()
_PLAIN = Tensor, torch.nn.Parameter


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


class _Watched:
    """A tensor that is not saved, so that its owner may still change it, or free it if not held."""

    def __init__(self, x: Tensor, is_held: bool) -> None:
        self.held, self._reference = x if is_held else None, weakref.ref(x)
        self._version = None if x.is_inference() else version_of(x)

    def unchanged(self, name: str) -> Tensor:
        if (x := self._reference()) is None:
            message = f"a second derivative needs the input {name!r}, which has been freed"
            raise TriweldError(message, hint="make the module with as_module(save_inputs=True)")
        if self._version is not None and version_of(x) != self._version:
            message = f"a second derivative needs {name!r}, which has changed since the forward"
            raise TriweldError(message, hint="change a copy of it")
        return x


def _remember(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    key, tensors, *_ = inputs
    ctx.key, ctx.number = key, _number_of(*inputs)
    ctx.compiled = compiled = _layer(key).compiled[ctx.number]  # which keeps the layer alive
    ctx.sizes = compiled.sizes_in(tensors)
    ctx.devices = [x.device for x in tensors]
    ctx.saved = compiled.halves.saved + compiled.unsaved * compiled.layer.saves_inputs
    ctx.save_for_backward(*([*tensors, *output][k] for k in ctx.saved))
    inputs = len(compiled.layer.interface.program.inputs)
    ctx.watched = {
        k: _Watched(tensors[k], is_held=k >= inputs or not tensors[k].ndim)
        for k in compiled.unsaved
    }
    visible = enumerate(output[: compiled.results])  # a second derivative may reach the others
    ctx.mark_non_differentiable(*(y for k, y in visible if k not in compiled.differentiable))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstream: Sequence[Tensor | None]) -> tuple[Any, ...]:
    compiled, found = ctx.compiled, {}
    given = {
        k: dy for k, at in enumerate(compiled.differentiable) if (dy := upstream[at]) is not None
    }
    reached = compiled.backward_from(list(given)).reached
    is_second = any(dy is not None for dy in upstream[compiled.results :])
    if is_second or (reached and torch.is_grad_enabled()):
        edges = enumerate(ctx.next_functions)
        wanted = [(is_second or k in reached) and is_awaited(x) for k, (x, _) in edges]
        seeds = {compiled.differentiable[k]: dy for k, dy in given.items()}
        reused = enumerate((upstream[k] for k in compiled.reused), compiled.results)
        seeds |= {k: dy for k, dy in reused if dy is not None}
        found = dict(enumerate(compiled.differentiable_backward(_operands_of(ctx), seeds, wanted)))
    elif reached:
        sizes = [ctx.sizes[x] for x in compiled.symbols]
        tensors = [*ctx.saved_tensors[: len(compiled.halves.saved)], *given.values()]
        if _is_plain(tensors):
            results = compiled.backward(list(given), tensors, ctx.sizes)
        else:
            results = run_backward(ctx.key, ctx.number, list(given), tensors, sizes)
        found = {k: dx.to(ctx.devices[k]) for k, dx in zip(reached, results)}
    return None, [found.get(k) for k in range(len(ctx.devices))], None, None, None, None


def _operands_of(ctx: Any) -> list[Tensor]:
    """The forward's inputs and reused values. Inputs that no gradient reads are expanded zeros."""
    known, inputs = dict(zip(ctx.saved, ctx.saved_tensors)), []
    for k, (x, device) in enumerate(zip(ctx.compiled.inputs, ctx.devices)):
        if k in known:
            inputs.append(known[k])
        elif k in ctx.watched:
            inputs.append(ctx.watched[k].unchanged(x.name))
            if ctx.compiled.reused:  # the gradients of those will come back here
                ctx.watched[k].held = inputs[-1]
        else:
            zero = torch.zeros((), dtype=x.dtype, device=device)
            inputs.append(zero.expand(concrete(x.shape, ctx.sizes)))
    return [*inputs, *(known[len(inputs) + k] for k in ctx.compiled.reused)]


run_program.register_autograd(_differentiate, setup_context=_remember)


class _Program(torch.autograd.Function):
    """`run_program` without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, key: str, usage: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _compiled(key, tensors, *usage).forward(tensors)
        _remember(ctx, (key, tensors, *usage), results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        return None, None, *_differentiate(ctx, upstream)[1]


def call(key: str, tensors: list[Tensor], trained: list[bool], *state: Any) -> Sequence[Tensor]:
    """A layer's results, by its operator if anything may have to see that."""
    if not _is_plain(tensors):
        return run_program(key, tensors, trained, *state)  # type: ignore[no-any-return]
    if any(trained):
        return _Program.apply(key, (trained, *state), *tensors)  # type: ignore[no-any-return]
    return _compiled(key, tensors, trained, *state).forward(tensors)


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these hold their data, and nothing traces or transforms the ops on them."""
    if torch.compiler.is_compiling() or is_intercepted():
        return False
    are_real = all(type(x) in _PLAIN and not x.is_meta for x in tensors)
    return are_real and not torch.overrides.has_torch_function(tensors)


def _empty(values: Sequence[Value], sizes: Mapping[str, Any], device: torch.device) -> list[Tensor]:
    layouts = (
        [[traced_size(n, sizes) for n in x] for x in (y.shape, strides_of(y))] for y in values
    )
    return [torch.empty_strided(*x, dtype=y.dtype, device=device) for y, x in zip(values, layouts)]
