"""Measuring the time model's rates on the chip at hand.

Each probe is a small program whose time depends mostly on one rate. That rate is then moved until
the model's estimate for the probe's kernels equals their measured time.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from triweld.compiler import CompiledProgram, Options, Pipeline
from triweld.compiler.engines import Cuda, Engine, Interpreter
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.target import Target
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.eager.evaluate import concrete
from triweld.graph.text.parser import parse
from triweld.runtime.clock import timing_launches
from triweld.support.errors import TriweldError
from triweld.support.flags import Flags
from triweld.support.progress import with_progress

GPU_ROUNDS, CPU_ROUNDS = 3, 31
FLUSHED_BYTES = 1 << 27
FARTHEST_MOVE = 16.0  # of a rate in one fit, as a factor


class _Probe(NamedTuple):
    run: Callable[[], object]
    works: list[Work]
    inputs: list[torch.Tensor]


def measure_rates(device: torch.device, scale: float = 1) -> tuple[Target, dict[str, Any]]:
    """The device's target, and new values for its fields. `scale` shrinks the probes."""
    engine = Pipeline(Options()).engine_for(device)
    if isinstance(engine, Interpreter):
        hint = "it takes a GPU, or a C compiler outside the checked mode"
        raise TriweldError("interpreted kernels have no speed to measure", hint=hint)
    target, texts = engine.target, _programs(isinstance(engine.target, CpuTarget), scale)
    probes = {
        name: _probe(texts[name], name != "launches", device, target)
        for name in with_progress(texts, "compiling", len(texts))
    }
    runs = {name: probe.run for name, probe in probes.items()}
    runs |= {f"library {x}": functools.partial(torch.mm, *probes[x].inputs) for x in _GEMMS}
    seconds = _least_seconds(runs, engine)
    fitted = _FITTED_ON_A_CPU if isinstance(target, CpuTarget) else _FITTED_ON_A_GPU
    result = target
    for field, name in [*fitted.items()] * 3:  # the rates depend a little on each other
        result = _fit(result, field, probes[name].works, seconds[name])
    rates = {field: getattr(result, field) for field in fitted}
    if isinstance(target, CpuTarget):
        speedups = tuple(seconds[name] / seconds[f"library {name}"] for name in _GEMMS)
        return target, rates | {"library_speedups": speedups}
    model = TimeModel(result, tf32=Flags.now().tf32)
    shares = (model.roofline_seconds(probes[x].works[0]) / seconds[f"library {x}"] for x in _GEMMS)
    return target, rates | {"library_efficiencies": tuple(shares)}


_GEMMS = ("bf16 gemm", "fp32 gemm")
# The probe that decides each of a target's fields.
_FITTED_ON_A_GPU = {
    "launch_seconds": "launches",
    "bandwidth": "traffic",
    "scalar_rate": "fp32 gemm",
    "matrix_rate": "bf16 gemm",
}
_FITTED_ON_A_CPU = {
    "launch_seconds": "launches",
    "bandwidth": "traffic",
    "page_rate": "writing",
    "scalar_rate": "arithmetic",
    "matrix_rate": "fp32 gemm",
}


def _programs(is_a_cpu: bool, scale: float) -> dict[str, str]:
    rows, side, few = (max(int(n * scale), 16) for n in (16384, 1280 if is_a_cpu else 6144, 256))
    streamed = rows // 16 if is_a_cpu else rows  # on a CPU, the result takes no fresh pages

    def gemm(dtype: str, size: int) -> str:
        return f"x: {dtype}[{size}, {size}]; y: {dtype}[{size}, {size}]; return matmul(x, y)"

    def chain(step: str, length: int, shape: str) -> str:
        steps = (f"x{k + 1} = {step.format(f'x{k}')}" for k in range(length))
        return "; ".join([f"x0: f32[{shape}]", *steps, f"return x{length}"])

    found = {
        "launches": chain("exp(negative({0}))", 2 if is_a_cpu else 64, "8192"),
        "traffic": f"x: f32[{streamed}, 4096]; y: f32[{streamed}, 4096]; return add(x, y)",
        # Without its own instructions for bf16, a CPU's library is very slow.
        "bf16 gemm": gemm("bf16", side // 2 if is_a_cpu else side),
        "fp32 gemm": gemm("f32", side),
    }
    if is_a_cpu:
        found["writing"] = f"x: f32[{rows // 2}, 4096]; return add(x, 1)"
        found["arithmetic"] = chain(
            "multiply(exp(subtract({0}, 3)), erf({0}))", 2, f"{few * 4}, 1024"
        )
    return found


def _probe(text: str, fuse: bool, device: torch.device, target: Target) -> _Probe:
    program, generator = parse(text), torch.Generator(device).manual_seed(0)
    inputs = [
        torch.randn(concrete(x.shape, {}), dtype=x.dtype, device=device, generator=generator)
        for x in program.inputs
    ]
    compiled = CompiledProgram(program, Pipeline(Options(gemm="triton", fuse=fuse, tuning=False)))
    compiled(*inputs)
    executable = compiled.executable({}, device)
    module, _ = executable.module([x.stride() for x in inputs], {}, target)
    works = [launch.work(TimeModel(target)) for launch in module.launches]
    return _Probe(lambda: executable(inputs.copy(), {}, device), works, inputs)


def cache_flusher() -> Callable[[], object]:
    """What fills a CPU's caches with other data, on all of torch's threads."""
    return torch.ones(FLUSHED_BYTES // 4).sum


def _least_seconds(runs: dict[str, Callable[[], object]], engine: Engine) -> dict[str, float]:
    """From cold caches, as the model assumes. The least counts, since other work only adds time."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    rounds = GPU_ROUNDS if isinstance(engine, Cuda) else CPU_ROUNDS
    flush = cache_flusher()
    for name in with_progress([*runs] * rounds, "measuring", len(runs) * rounds):
        if isinstance(engine, Cuda):
            with engine.gpu.as_current():
                times[name].append(engine.gpu.seconds(runs[name]))
            continue
        flush()
        with timing_launches(before=flush) as laps:
            start = time.perf_counter()
            runs[name]()
            whole = time.perf_counter() - start
        times[name].append(sum(lap.seconds for lap in laps) or whole)
    return {name: min(taken) for name, taken in times.items()}


def _fit(target: Target, field: str, works: list[Work], seconds: float) -> Target:
    """By bisection. If no value within reach explains the time, the field stays as it is."""

    def moved(factor: float) -> Target:
        changes: dict[str, Any] = {field: getattr(target, field) * factor}
        return dataclasses.replace(target, **changes)

    def is_slower(factor: float) -> bool:
        return sum(map(TimeModel(moved(factor), tf32=Flags.now().tf32).seconds, works)) > seconds

    low, high = 1 / FARTHEST_MOVE, FARTHEST_MOVE
    if is_slower(low) == is_slower(high):
        return target
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if is_slower(middle) == is_slower(low) else (low, middle)
    return moved(low)
