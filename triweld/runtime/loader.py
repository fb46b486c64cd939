"""Turning a plan's generated Python into functions."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triweld.runtime import clock
from triweld.runtime.host import DirectHost
from triweld.runtime.plan import Plan
from triweld.support import torch_calls
from triweld.support.compat.of_eager import is_profiling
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


def host_function(plan: Plan, source: str, device: torch.device, **names: Any) -> DirectFunction:
    """`run` of that source, with the plan's constants on `device`."""
    constants = [
        x.to(device, memory_format=torch.contiguous_format, copy=True) for x in plan.constants
    ]
    return execute(source, names | {"constants": constants, "functions": plan.functions})["run"]


def direct_function(
    plan: Plan, device: torch.device, launchers: Sequence[Callable[..., None]], **names: Any
) -> DirectFunction:
    """The host function over a launcher for each kernel. Profilers and clocks see each launch."""
    launches = plan.launches
    kernels = [plan.kernels[launch.kernel].name for launch in launches]
    each = [launchers[launch.kernel] for launch in launches]
    plain: Any = host_function(plan, DirectHost(plan).source, device, launch=each, **names)

    def with_names(**changed: Any) -> DirectFunction:
        return types.FunctionType(plain.__code__, plain.__globals__ | changed)

    @functools.cache
    def reporting() -> DirectFunction:
        return with_names(launch=list(map(profiled, kernels, each)))

    @functools.cache
    def timing() -> DirectFunction:
        calls = types.SimpleNamespace(**vars(torch_calls))
        calls.call = lambda name, *rest: clock.clocked(name, torch_calls.call)(name, *rest)
        return with_names(
            launch=list(map(clock.clocked, kernels, each, launches)), torch_calls=calls
        )

    clocks = clock.RUNNING
    return lambda *call: (reporting() if is_profiling() else timing() if clocks else plain)(*call)


def profiled(kernel_name: str, launcher: Callable[..., None]) -> Callable[..., None]:
    def launch(*arguments: Any, **keywords: Any) -> None:
        with torch.profiler.record_function(f"triweld::{kernel_name}"):
            launcher(*arguments, **keywords)

    return launch
