"""Checks of values for contenders that all read the same tensors."""

from collections.abc import Callable

import torch

from benchmarks.harness import steps
from benchmarks.harness.contenders import INDUCTOR
from benchmarks.harness.steps import Run, Step, WrongValues
from benchmarks.workloads.cpu import with_fewer_tokens
from benchmarks.workloads.gpu import Workload

Settle = Callable[[Run], None]


def check(step: Step, run: Run, workload: Workload, settle: Settle) -> float:
    """Check on new inputs, and put the old ones back, since their scale affects the time."""
    inputs = [x.detach().clone() for x in step.tensors]
    try:
        if steps.trains_through_relu(workload):
            return steps.check_through_relu(step, workload)
        return steps.check(step, run, workload, settle)
    finally:
        for x, before in zip(step.tensors, inputs):
            x.detach().copy_(before)


def check_two_lengths(step: Step, run: Run, workload: Workload, settle: Settle) -> float:
    """Check at a second length too, for which only Inductor may compile again."""
    error, shorter = check(step, run, workload, settle), with_fewer_tokens(workload)
    again = Step(shorter._replace(function=step.function), shares=True)
    stance = "default" if step.backend == INDUCTOR.backend else "fail_on_recompile"
    with torch.compiler.set_stance(stance):
        return max(error, check(again, again, shorter, settle))


def check_tokens(step: Step, run: Run, workload: Workload, settle: Settle) -> float:
    """Check that a `Generator` gives the tokens that its own model gives in eager."""
    if not torch.equal(*run(), step.function.in_eager(*step.inputs)):
        raise WrongValues("its tokens are not eager's")
    return 0.0
