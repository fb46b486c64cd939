"""All contenders of one row, in one process: compiled, checked and only then timed."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.harness.contenders import TRIWELD, Contender
from benchmarks.harness.cpu.contenders import CLONE, COPIES, EAGER_FP32
from benchmarks.harness.cpu.rounds import Runs, alternate
from benchmarks.harness.cpu.rows import COPIED_SHAPE
from benchmarks.harness.steps import Step, check, check_through_relu, trains_through_relu
from benchmarks.harness.workers import attempt
from benchmarks.workloads.cpu import with_fewer_tokens
from benchmarks.workloads.gpu import Resize, Workload

Trials = dict[str, dict[str, Any]]  # by the contender's name
LEAST_ROUNDS = 6
SAMPLING_SECONDS = {"workloads": 3.0, "gemm": 0.6, "memory": 1.5, "bf16": 1.5, "dynamic": 1.5}
SAMPLING_SECONDS |= {"structured": 3.0, "images": 8.0, "narrow": 3.0}
THREAD_PASSES = 3  # thread counts alternate in subgraphs, since idle threads take time to wake


def time_steps(
    workload: Workload, contenders: Sequence[Contender], seconds: float, dynamic: bool
) -> Trials:
    return _timed(*_checked_steps(workload, contenders, dynamic), seconds)


def time_beside_copies(
    workload: Workload, contenders: Sequence[Contender], seconds: float, size: Resize
) -> Trials:
    """A copy's "bytes" are those that it reads and writes."""
    trials, steps = _checked_steps(workload, [each for each in contenders if each not in COPIES])
    source = torch.randn(*map(size, COPIED_SHAPE))
    runs: dict[str, Callable[[], object]] = {**steps}
    for copy in (each for each in contenders if each in COPIES):
        runs[copy.name] = source.clone if copy == CLONE else partial(source.clone().copy_, source)
        trials[copy.name] = {"bytes": 2 * source.nbytes}
    return _timed(trials, runs, seconds)


def time_by_threads(workload: Workload, contenders: Sequence[Contender], seconds: float) -> Trials:
    """On torch's usual number of threads, on two and on one. It compiles anew for each."""
    usual, trials, runs = torch.get_num_threads(), {}, {}
    for count in dict.fromkeys((usual, 2, 1)):
        with _threads(count):
            checked, steps = _checked_steps(workload, contenders)
        trials |= checked
        contenders = [each for each in contenders if each.name in steps]
        runs[count] = {name: partial(step.function, *step.inputs) for name, step in steps.items()}
    samples: dict[tuple[str, int], list[float]] = defaultdict(list)
    for count in [*runs] * THREAD_PASSES:
        with _threads(count):
            stretch = alternate(runs[count], LEAST_ROUNDS // THREAD_PASSES, seconds / THREAD_PASSES)
        for name, taken in stretch.items():
            samples[name, count] += taken
    for name in (each.name for each in contenders):
        by_threads = {str(count): statistics.quantiles(samples[name, count]) for count in runs}
        trials[name] |= {"seconds": {"wall": by_threads[str(usual)]}, "threads": by_threads}
    return trials


def _timed(trials: Trials, runs: Runs, seconds: float) -> Trials:
    for name, taken in alternate(runs, LEAST_ROUNDS, seconds).items():
        trials[name]["seconds"] = {"wall": statistics.quantiles(taken)}
    return trials


def _checked_steps(
    workload: Workload, contenders: Sequence[Contender], dynamic: bool = False
) -> tuple[Trials, dict[str, Step]]:
    """What each check found, and the steps that passed. They all read the same tensors."""
    # Making a step resets Dynamo, so all are made before any is called.
    steps = {}
    for each in contenders:
        function = each.respell(workload) if each.respell else workload.function
        respelt = workload._replace(function=function)
        steps[each.name] = Step(respelt, each.backend, shares=True, dynamic=dynamic)
    trials = {
        each.name: attempt(partial(_check, each, steps[each.name], workload, dynamic))
        for each in contenders
    }
    return trials, {name: step for name, step in steps.items() if "failed" not in trials[name]}


def _check(contender: Contender, step: Step, workload: Workload, dynamic: bool) -> dict[str, Any]:
    if not (contender.backend or contender.respell) or contender == EAGER_FP32:
        return {}  # it is the reference, or has other weights
    errors = [_error(step, workload)]
    if dynamic:
        shorter = with_fewer_tokens(workload)
        again = Step(shorter._replace(function=step.function), shares=True)
        is_ours = contender.name == TRIWELD.name
        with torch.compiler.set_stance("fail_on_recompile" if is_ours else "default"):
            errors.append(_error(again, shorter))
    return {"relative_error": max(errors)}


def _error(step: Step, workload: Workload) -> float:
    """The check draws new inputs. The old are put back, because their scale affects the time."""
    inputs = [x.detach().clone() for x in step.tensors]
    try:
        if trains_through_relu(workload):
            return check_through_relu(step, workload)
        return check(step, step, workload, settle=lambda run: run())
    finally:
        for x, before in zip(step.tensors, inputs):
            x.detach().copy_(before)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
