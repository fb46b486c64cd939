"""Whether a call of `scaled_dot_product_attention` takes Triweld's kernel or stays torch's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from triweld.compiler import Options, Pipeline
from triweld.frontend.aten.decompositions import decompositions
from triweld.frontend.attention import spelt_out
from triweld.frontend.fx_nodes import tensors_in
from triweld.frontend.fx_runner import GraphRunner
from triweld.graph.storage import random_tensor
from triweld.internals.of_torch import example_value, make_fx
from triweld.runtime import cache, executable
from triweld.runtime.gpu import Gpu


@dataclasses.dataclass(frozen=True)
class _Like:
    """A tensor, without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def takes_the_kernel(node: Node, options: Options) -> bool:
    """On a CPU it does. On a GPU, and in a plan for one, only if max-autotune finds it faster."""
    if options.attention != "auto":
        return options.attention == "kernel"
    result = tensors_in(node.meta["example_value"])[0]
    gpu = executable.gpu_of(result.device)
    if gpu is None and result.is_cpu and options.target is None:
        return options.fuses_attention
    if options.tuning_budget is None or node.target is F.multi_head_attention_forward:
        return False
    examples = map_arg((node.args, node.kwargs), lambda x: x.meta["example_value"])
    call = map_aggregate(examples, functools.partial(_described, trains=result.requires_grad))
    key = cache.key_of("attention", call, result.dtype, options.target_for(result.device))
    times = cache.read(key)
    if times is None and gpu is not None and result.dtype == tensors_in(examples)[0].dtype:
        # torch keeps the state of the trace in progress for each thread, and this is another trace.
        with ThreadPoolExecutor(1) as thread, contextlib.suppress(torch.OutOfMemoryError):
            times = thread.submit(_timed, call, gpu, options).result()
            cache.write(key, times)
    return times is not None and times["kernel"] < times["library"]


def _described(x: Any, trains: bool) -> Any:
    if isinstance(x, torch.Tensor):
        shape, strides = (
            tuple(example_value(n, 1) for n in sizes) for sizes in (x.shape, x.stride())
        )
        return _Like(shape, strides, x.dtype, trains and x.requires_grad)
    return example_value(x, 1)


def _timed(call: Any, gpu: Gpu, options: Options) -> dict[str, float]:
    """Both ways on made-up tensors, with the backward if there is one."""
    likes: list[_Like] = []
    map_aggregate(call, lambda x: likes.append(x) if isinstance(x, _Like) else None)

    def step(attend: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        args, kwargs = map_aggregate(call, lambda x: next(given) if isinstance(x, _Like) else x)
        result, trained = attend(*args, **kwargs), [x for x in tensors if x.requires_grad]
        return [result, *(torch.autograd.grad(result, trained, result) if trained else ())]

    devices = [gpu.device] * (gpu.device.type == "cuda")
    # Autograd's own thread may be the one that waits for this, in a checkpoint's backward.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with gpu.as_current(), torch.random.fork_rng(devices), on_this_thread:
        tensors = [_drawn(like, gpu.device) for like in likes]
        tracer = make_fx(lambda *xs: step(spelt_out, *xs), decompositions(), tracing_mode="fake")
        plain = dataclasses.replace(options, mode="max-autotune-no-cudagraphs", fallback="allow")
        graph = tracer(*tensors)
        graph.graph.eliminate_dead_code()
        ours = GraphRunner(graph, "attention", Pipeline(plain))
        with torch.no_grad():
            ours(tensors.copy())
            kernel = gpu.seconds(lambda: ours(tensors.copy()))
        library = gpu.seconds(lambda: step(F.scaled_dot_product_attention, *tensors))
    return {"kernel": kernel, "library": library}


def _drawn(like: _Like, device: torch.device) -> torch.Tensor:
    x = random_tensor(like.shape, like.strides, like.dtype, torch.Generator(device))
    return x.requires_grad_(like.requires_grad)
