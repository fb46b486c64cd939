"""Turning a generated module into Python objects: its kernels, and the steps that torch runs."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.fusion.memory.layout import strides_of
from triweld.graph.eager.checks import as_planned
from triweld.graph.eager.evaluate import concrete, run_node
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.memory import alias
from triweld.runtime import clock
from triweld.support.compat.of_torch import is_profiling
from triweld.support.compat.of_triton import let_go

HostFunction = Callable[[list[Any], Mapping[str, int], torch.device], list[torch.Tensor]]
DirectFunction = Callable[..., list[torch.Tensor]]
_SERIAL_NUMBERS = itertools.count()


class _Lifeline:
    """It lives in a generated module, so it dies with the last of the module's functions."""


def execute(source: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run a generated module. Its source stays visible to `inspect` and in tracebacks."""
    name = f"triweld_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    namespace |= {"__name__": name, "__lifeline__": (lifeline := _Lifeline())}
    file = f"<{name} {next(_SERIAL_NUMBERS)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    weakref.finalize(lifeline, linecache.cache.pop, file, None)
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    let_go(namespace)
    return namespace


@functools.lru_cache(maxsize=64)
def load_kernel(source: str, name: str) -> Any:
    return execute(source, {})[name]


def direct_function(
    module: Module, launchers: Sequence[Callable[..., None]], **names: Any
) -> DirectFunction:
    """The module's host function. While torch's profiler is on, a copy that reports to it runs."""
    names["eager"] = eager_steps(module)
    source, kernels = module.direct_source, [launch.name for launch in module.launches]
    plain = execute(source, names | {"launch": launchers})["run"]

    @functools.cache
    def reporting() -> DirectFunction:
        return execute(source, names | {"launch": list(map(profiled, kernels, launchers))})["run"]

    @functools.cache
    def timing() -> DirectFunction:
        calls = (display_name(step) for step in module.steps if not isinstance(step, Launch))
        timed = {
            "launch": list(map(clock.clocked, kernels, launchers, module.launches)),
            "eager": list(map(clock.clocked, calls, names["eager"])),
        }
        return execute(source, names | timed)["run"]

    clocks = clock.RUNNING
    return lambda *call: (reporting() if is_profiling() else timing() if clocks else plain)(*call)


def profiled(kernel_name: str, launcher: Callable[..., None]) -> Callable[..., None]:
    def launch(*arguments: Any, **keywords: Any) -> None:
        with torch.profiler.record_function(f"triweld::{kernel_name}"):
            launcher(*arguments, **keywords)

    return launch


def eager_steps(module: Module) -> list[HostFunction]:
    return [_eager_step(step) for step in module.steps if not isinstance(step, Launch)]


def _eager_step(node: Node) -> HostFunction:
    layouts: Any = [value.shape for value in node.results], list(map(strides_of, node.results))
    dtypes = [value.dtype for value in node.results]
    names = [f"the result of {display_name(node)}"] * len(dtypes)
    kept: list[torch.Tensor] = []  # a constant's

    def step(
        operands: list[Any], sizes: Mapping[str, int], device: torch.device
    ) -> list[torch.Tensor]:
        if kept:
            return kept
        results = list(run_node(node, operands, sizes, device))
        shapes, strides = concrete(layouts, sizes) if sizes else layouts
        if node.op is not alias:
            results = list(map(as_planned, names, results, dtypes, shapes, strides))
        if node.op is constant:
            kept[:] = results
        return results

    return step
