"""Running a plan beside eager, with a clock on each launch."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.compiler.engines import Interpreter
from triweld.frontend.backend import through_autograd
from triweld.frontend.fx.runner import GraphRunner
from triweld.frontend.sdpa.choice import CHOICES
from triweld.fusion.targets.cpu import CpuTarget
from triweld.graph.eager.interface import evaluate
from triweld.runtime.clock import timing_launches
from triweld.support.compat.of_torch import compiling_everything_at_once, noting_graph_breaks
from triweld.support.errors import TriweldError
from triweld.support.tensors import as_device, per_tensor
from triweld.tools.arguments import fastest_device
from triweld.tools.check.state import leaves_of, leaves_only_where, own_copy, same_random_numbers
from triweld.tools.eager_work import EagerWork
from triweld.tools.explain.records import Launches
from triweld.tools.explain.restoring import Restorer
from triweld.tools.tracing import Trace, compile_afresh, refuse_eager_work

FEWEST_ROUNDS, MOST_ROUNDS, SECONDS_IN_ALL = 5, 100, 1.0
Run = Callable[..., Any]


@dataclass
class Times:
    """For each round: a call, eager's call, and the seconds of the launches of each name."""

    compiled: list[float] = field(default_factory=list)
    eager: list[float] = field(default_factory=list)
    launches: list[dict[str, list[float]]] = field(default_factory=list)

    def add_to(self, plan: Launches) -> None:
        """Launches of one name come in the same order in the plan and in a run."""
        rounds = [defaultdict(list, each) for each in self.launches]
        for k, step in enumerate(plan.steps):
            taken = [each[step.name].pop(0) for each in rounds if each[step.name]]
            plan.steps[k] = replace(step, measured_seconds=statistics.median(taken or [0.0]))
        plan.measured_seconds = statistics.median(self.compiled)
        plan.eager_seconds = statistics.median(self.eager)


def device_to_measure_on(held: Any, options: Options) -> torch.device:
    devices = [x.device for x in leaves_of(held) if torch.is_tensor(x)]
    if any(x.type == "meta" for x in devices):
        raise TriweldError("meta tensors have no data, so nothing can be measured on them")
    if not devices:
        wants_the_cpu = isinstance(options.target_for(fastest_device()), CpuTarget)
        return as_device(options.device or ("cpu" if wants_the_cpu else fastest_device()))
    return max(devices, key=lambda device: device.type != "cpu")


def options_to_measure_with(options: Options, device: torch.device) -> Options:
    """Without CUDA graphs, whose launches cannot be timed one by one."""
    engine = Pipeline(options).engine_for(device)
    if isinstance(engine, Interpreter):
        raise TriweldError("the interpreter's times say nothing; measuring needs compiled kernels")
    target = engine.target if options.target is None else options.target_for(device)
    if engine.chip_for(target) is None:
        hint = "leave the target out"
        raise TriweldError(f"a plan for {target.name} cannot be measured on {device}", hint=hint)
    mode = "default" if options.tuning_budget is None else "max-autotune-no-cudagraphs"
    return replace(options, target=target, mode=mode, device=device)


def time_program(compiled: CompiledProgram, inputs: Sequence[Any], device: torch.device) -> Times:
    """It sets the parameters of `compiled`, which should therefore be a copy."""
    program = compiled.program
    other = program.replace(parameters=per_tensor(torch.clone, program.parameters))
    eager = functools.partial(evaluate, other)
    with same_random_numbers(), torch.no_grad():
        return _timed(compiled, compiled, eager, lambda: own_copy(inputs), device)


def time_function(
    function: Run,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    pipeline: Pipeline,
    device: torch.device,
    *,
    train: bool,
    dynamic: bool,
) -> tuple[Trace, Times]:
    """The trace is of a real run, so it takes the branches that the inputs' values take."""
    function, found = own_copy(function), Trace([], [], {})
    restorer, watch = Restorer(), EagerWork(found.steps.append)

    def compile_graph(half: GraphModule, name: str) -> Callable[[list[Any]], list[Any]]:
        runner = GraphRunner(half, name, pipeline)

        def run(arguments: list[Any]) -> list[Any]:
            found.steps.append(runner)
            return runner(arguments)

        return run

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Run:
        compiled = through_autograd(module, inputs, compile_graph, pipeline)
        found.attention_choices.update(module.meta.get(CHOICES, {}))
        return compiled

    def step(run: Run, around: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = leaves_of((args, kwargs))
        with around:
            results = leaves_of(run(*args, **kwargs))
        if train:
            _differentiate(results, [*given, *restorer.met])

    def fresh() -> Any:
        return leaves_only_where((args, kwargs), own_copy((args, kwargs)))

    compiled = compile_afresh(function, watch.beside(backend), dynamic)
    plain, watched = (functools.partial(step, compiled, x) for x in (_AS_IT_IS, watch))
    with same_random_numbers(), torch.set_grad_enabled(train), restorer.restoring():
        step(function, restorer, *fresh())
        with noting_graph_breaks(found.note_break):
            watched(*fresh())
        first = found._replace(steps=list(found.steps))
        refuse_eager_work(first.steps, pipeline.options)
        eager = functools.partial(step, function, _AS_IT_IS)
        with compiling_everything_at_once():
            return first, _timed(plain, watched, eager, fresh, device)


_AS_IT_IS = contextlib.nullcontext()


def _differentiate(results: Sequence[Any], sources: Sequence[Any]) -> None:
    """No `.grad` is written."""
    ends, sources = (
        list({id(x): x for x in each if torch.is_tensor(x) and x.requires_grad}.values())
        for each in (results, sources)
    )
    if ends and sources:
        upstream = [torch.ones_like(y) for y in ends]
        torch.autograd.grad(ends, sources, upstream, allow_unused=True)


def _timed(
    plain: Run, watched: Run, eager: Run, fresh: Callable[[], Sequence[Any]], device: torch.device
) -> Times:
    """In alternating rounds, after one that warms up. Clocks on launches would slow a call."""
    wait = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else int

    def seconds(run: Run) -> float:
        inputs = fresh()
        wait()
        start = time.perf_counter()
        run(*inputs)
        wait()
        return time.perf_counter() - start

    times = Times()
    for run in (plain, eager):
        seconds(run)
    for _ in _rounds():
        times.eager.append(seconds(eager))
        times.compiled.append(seconds(plain))
        with timing_launches(before=wait, wait=wait) as laps:
            seconds(watched)
        times.launches.append(by_name := defaultdict[str, list[float]](list))
        for lap in laps:
            by_name[lap.name].append(lap.seconds)
    return times


def _rounds() -> Iterator[int]:
    end = time.perf_counter() + SECONDS_IN_ALL
    return (k for k in range(MOST_ROUNDS) if k < FEWEST_ROUNDS or time.perf_counter() < end)
