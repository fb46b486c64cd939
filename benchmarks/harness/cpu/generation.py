"""Timing greedy generation from a pretrained model, with a static cache."""

import copy
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.contenders import EAGER, TRIWELD, Contender
from benchmarks.harness.cpu.contenders import TRIWELD_INT8
from benchmarks.harness.cpu.rounds import alternate
from benchmarks.harness.steps import WrongValues
from benchmarks.harness.workers import attempt
from benchmarks.workloads.gpu import Workload
from benchmarks.workloads.inference import quantise

TOKENS, ROUNDS = 64, 6
Generate = Callable[[], Tensor]


def time_generation(workload: Workload, contenders: Sequence[Contender]) -> dict[str, Any]:
    """A call reads the prompt and makes all the tokens. None that is timed may compile anything."""
    model: Any = workload.function
    (prompt,), quantised = workload.inputs, copy.deepcopy(model)
    quantise(quantised)
    torch.compiler.reset()
    trials, runs = {}, {}
    for each in contenders:
        own = quantised if each == TRIWELD_INT8 else model
        run = _generator(own, prompt, each)
        trials[each.name] = attempt(functools.partial(_check, run, _generator(own, prompt, EAGER)))
        runs |= {} if "failed" in trials[each.name] else {each.name: run}
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, taken in alternate(runs, ROUNDS, 0).items():
            trials[name]["seconds"] = {"wall": statistics.quantiles(taken)}
    return trials


def _generator(model: Any, prompt: Tensor, contender: Contender) -> Generate:
    """The first call compiles two graphs: one for the prompt, and one for a token."""
    own = copy.copy(model)
    if contender.backend is not None:
        options = {"fallback": "error"} if contender.backend is TRIWELD.backend else None
        own.forward = torch.compile(
            model.forward, backend=contender.backend, dynamic=False, options=options
        )
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return functools.partial(
        own.generate, prompt, **lengths, do_sample=False, cache_implementation="static"
    )


def _check(run: Generate, eager: Generate) -> dict[str, Any]:
    if not torch.equal(run(), eager()):
        raise WrongValues("its tokens are not eager's")
    return {"relative_error": 0.0}
