"""Whether a call of `scaled_dot_product_attention` takes Triweld's kernel or stays torch's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from triweld.compiler import Options, Pipeline, executable
from triweld.compiler.engines import Native
from triweld.frontend.aten.decompositions import decompositions
from triweld.frontend.fx.queries import tensors_in
from triweld.frontend.fx.runner import GraphRunner
from triweld.frontend.sdpa.routing import Route, decomposed_sdpa
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.runtime.autotune.search import Chip
from triweld.runtime.cuda.gpu import Gpu
from triweld.support import cache
from triweld.support.compat.of_torch import example_value, make_fx
from triweld.support.flags import Flags
from triweld.support.tensors import random_tensor

FEW_QUERIES, FEW_ROWS, MANY_KEYS = 4, 16, 512


@dataclasses.dataclass(frozen=True)
class _Like:
    """A tensor, without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def route_of(node: Node, options: Options) -> Route:
    """On a GPU the kernel also stands in for torch's math backend, which computes in fp32."""
    result = tensors_in(node.meta["example_value"])[0]
    device = result.device
    target, chip = Pipeline(options).target_for(device), _chip_at(device, options)
    is_interpreted = device.type == "cpu" and chip is None and options.target is None
    gpu = target if isinstance(target, GpuTarget) and not is_interpreted else None
    if options.attention != "auto":
        return Route("always" if options.attention == "kernel" else "never", gpu)
    if options.fuses_attention if is_interpreted else _is_faster(node, options, target, chip):
        return Route("always", gpu)
    if hasattr(result, "__tensor_flatten__"):  # a subclass, such as DTensor, has rules of its own
        return Route("never")
    return Route("instead of math" if gpu and options.fuses_attention else "never", gpu)


def _chip_at(device: torch.device, options: Options) -> Chip | None:
    """What could time a call on that device."""
    gpu = executable.gpu_of(device)
    is_for_a_cpu = options.target is None or isinstance(options.target_for(device), CpuTarget)
    if gpu is not None or device.type != "cpu" or not is_for_a_cpu:
        return gpu
    engine = Pipeline(options).engine_for(device)
    return engine.processor if isinstance(engine, Native) else None


def _is_faster(node: Node, options: Options, target: Target, chip: Chip | None) -> bool:
    """Than torch's own kernel: as timed under max-autotune, and else on a GPU only for decoding."""
    result = tensors_in(node.meta["example_value"])[0]
    by_default = isinstance(target, CpuTarget) and options.fuses_attention
    if node.target is F.multi_head_attention_forward:
        return by_default
    examples = map_arg((node.args, node.kwargs), lambda x: x.meta["example_value"])
    call = map_aggregate(examples, functools.partial(_described, trains=result.requires_grad))
    if options.tuning_budget is not None and not (flags := Flags.now()).deterministic:
        times = cache.read(key := cache.key_of("attention", call, result.dtype, target, flags))
        if times is None and chip is not None and result.dtype == tensors_in(examples)[0].dtype:
            # torch keeps the state of a trace for each thread, and this is another trace.
            with ThreadPoolExecutor(1) as thread, contextlib.suppress(torch.OutOfMemoryError):
                times = thread.submit(_timed, call, chip, options).result()
                cache.write(key, times)
        if times is not None:
            return bool(times["kernel"] < times["library"])
    if isinstance(target, CpuTarget):
        return by_default and not _library_is_faster(node, call, result, target)
    return options.fuses_attention and _decodes_faster(node, call, result, target)


def _by_name(args: Any, kwargs: Any) -> dict[str, Any]:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    return dict(zip(names, args)) | dict(kwargs)


def _decodes_faster(node: Node, call: Any, result: torch.Tensor, gpu: Target) -> bool:
    """By the time model, for so few queries that the time goes to reading keys and values.

    The library needs those in memory, and under a mask it gives each query head one program.
    """
    given, nodes, model = _by_name(*call), _by_name(node.args, node.kwargs), TimeModel(gpu)
    *batch, queries, _ = given["query"].shape
    widest = max(given[name].shape[-1] for name in ("key", "value"))
    is_decoding = 0 < queries <= FEW_ROWS and widest <= gpu.widest_head
    if not is_decoding or result.requires_grad or given.get("dropout_p"):
        return False
    sizes = {x: math.prod(given[x].shape) * given[x].dtype.itemsize for x in ("key", "value")}
    streamed, heads = sum(sizes.values()), math.prod(batch)
    programs = heads if given.get("attn_mask") is not None else None
    library = [Work(streamed, programs=programs)]
    library += [Work(size) for name, size in sizes.items() if _is_made_to_be_read(nodes[name])]
    kernel = [Work(streamed), *[Work()] * gpu.is_starved_by(heads)]
    return sum(map(model.seconds, kernel)) < sum(map(model.seconds, library))


def _is_made_to_be_read(node: Node) -> bool:
    """Whether a K or V is a copy, such as of expanded heads, rather than a view of a cache."""
    graph_inputs = node.graph.find_nodes(op="placeholder")
    cached = (x for each in graph_inputs for x in tensors_in(each.meta.get("example_value")))
    own = node.meta["example_value"].untyped_storage()
    return len(node.users) == 1 and all(x.untyped_storage() is not own for x in cached)


def _library_is_faster(node: Node, call: Any, result: torch.Tensor, cpu: Any) -> bool:
    """The cases in which it was measured to be, on a CPU. docs/attention.md has the figures."""
    given = _by_name(*call)
    queries, keys = given["query"].shape[-2], given["key"].shape[-2]
    if keys < MANY_KEYS or given.get("dropout_p"):
        return False
    if result.requires_grad:  # the kernels make the scores twice, unless a mask spares them half
        return cpu.vector_bytes < 64 and not given.get("is_causal")
    # The kernel would read fewer bytes if heads share keys, or if a mask may spare it blocks.
    is_whole = given["key"].shape[:-2] == given["query"].shape[:-2] and not given.get("attn_mask")
    is_plain = is_whole and not _is_made_to_be_read(_by_name(node.args, node.kwargs)["key"])
    return queries <= FEW_QUERIES and result.dtype == torch.float32 and is_plain


def _described(x: Any, trains: bool) -> Any:
    if isinstance(x, torch.Tensor):
        shape, strides = (
            tuple(example_value(n, 1) for n in sizes) for sizes in (x.shape, x.stride())
        )
        return _Like(shape, strides, x.dtype, trains and x.requires_grad)
    return example_value(x, 1)


def _timed(call: Any, chip: Chip, options: Options) -> dict[str, float]:
    """Both ways on made-up tensors, with the backward if there is one."""
    likes: list[_Like] = []
    map_aggregate(call, lambda x: likes.append(x) if isinstance(x, _Like) else None)

    def step(attend: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        args, kwargs = map_aggregate(call, lambda x: next(given) if isinstance(x, _Like) else x)
        result, trained = attend(*args, **kwargs), [x for x in tensors if x.requires_grad]
        return [result, *(torch.autograd.grad(result, trained, result) if trained else ())]

    devices = [chip.device] if chip.device.type == "cuda" else []
    on_the_chip = chip.as_current() if isinstance(chip, Gpu) else contextlib.nullcontext()
    # Autograd's own thread may be the one that waits for this, in a checkpoint's backward.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_the_chip, torch.random.fork_rng(devices), on_this_thread:
        tensors = [_drawn(like, chip.device) for like in likes]
        tracer = make_fx(
            lambda *xs: step(decomposed_sdpa, *xs), decompositions(), tracing_mode="fake"
        )
        plain = dataclasses.replace(options, mode="max-autotune-no-cudagraphs", fallback="allow")
        graph = tracer(*tensors)
        graph.graph.eliminate_dead_code()
        ours = GraphRunner(graph, "attention", Pipeline(plain))
        with torch.no_grad():
            ours(tensors.copy())
            kernel = chip.seconds(lambda: ours(tensors.copy()))
        library = chip.seconds(lambda: step(F.scaled_dot_product_attention, *tensors))
    return {"kernel": kernel, "library": library}


def _drawn(like: _Like, device: torch.device) -> torch.Tensor:
    x = random_tensor(like.shape, like.strides, like.dtype, torch.Generator(device))
    return x.requires_grad_(like.requires_grad)
