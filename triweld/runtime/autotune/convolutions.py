"""The times of a convolution as Triweld's kernel and as the library's, each with an activation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from triweld.fusion.memory.order import likely_steps
from triweld.fusion.settings import FusionSettings
from triweld.graph.eager.evaluate import concrete
from triweld.graph.nodes import Input, Node, Value
from triweld.graph.ops.convolution import convolution_weight_grad
from triweld.graph.ops.memory import materialize
from triweld.graph.ops.pointwise import maximum
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import symbol, symbols_of
from triweld.graph.symbolic.indexing import channels_last_strides, dense_strides
from triweld.graph.types import TensorType
from triweld.runtime.autotune.search import Chip
from triweld.runtime.cuda.gpu import Gpu
from triweld.runtime.loader import HostFunction
from triweld.support import cache
from triweld.support.tensors import random_tensor

# From a program, its inputs' strides and a value of the option `convolution`.
Compiler = Callable[[Program, dict[Value, Any], str], HostFunction]


def convolution_times(
    node: Node, settings: FusionSettings, chip: Chip | None, compile: Compiler
) -> Sequence[float] | None:
    """From the cache. With a `chip`, what is not there is measured."""
    if settings.flags.deterministic:
        return None
    model = settings.model
    shapes = [tuple(map(model.guess, x.shape)) for x in node.operands[:2]]
    has_weights = node.op is not convolution_weight_grad
    is_last = not has_weights or likely_steps(node.operands[1], settings.strides, model)[1] == 1
    strides = (
        channels_last_strides(shapes[0]),
        (channels_last_strides if is_last else dense_strides)(shapes[1]),
    )
    sizes = {name: model.guess(symbol(name)) for name in symbols_of(node.result.shape)}
    attrs = {name: concrete(x, sizes | dict(model.hints)) for name, x in node.attrs.items()}
    facts = node.op.name, shapes, strides, attrs, node.result.dtype, settings.flags, model.target
    times = cache.read(key := cache.key_of("convolution", *facts))
    if times is None and chip is not None and all(map(all, shapes)):
        inputs = [Input(name, TensorType(node.result.dtype, n)) for name, n in zip("ab", shapes)]
        y = node.op(*inputs, **attrs)
        y = materialize(maximum(y, 0) if has_weights else y, strides=channels_last_strides(y.shape))
        program = Program("convolution", inputs, [y])
        # torch keeps the state of a trace for each thread, and one may be under way.
        with ThreadPoolExecutor(1) as thread, contextlib.suppress(torch.OutOfMemoryError):
            times = thread.submit(
                _timed, program, dict(zip(inputs, strides)), chip, compile
            ).result()
            cache.write(key, times)
    return times


def _timed(
    program: Program, strides: dict[Value, Any], chip: Chip, compile: Compiler
) -> list[float]:
    def seconds(run: HostFunction) -> float:
        run(tensors.copy(), {}, chip.device)
        return chip.seconds(lambda: run(tensors.copy(), {}, chip.device))

    with chip.as_current() if isinstance(chip, Gpu) else contextlib.nullcontext():
        generator = torch.Generator(chip.device)
        tensors = [
            random_tensor(concrete(x.shape, {}), strides[x], x.dtype, generator) for x in strides
        ]
        return [seconds(compile(program, strides, way)) for way in ("triton", "library")]
