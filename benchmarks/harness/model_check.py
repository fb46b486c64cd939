"""Whether a whole model's values are right: as near to eager's in fp32 as eager's own are."""

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.steps import MOST_TIMES_EAGERS_ERROR, Run, Step, WrongValues
from benchmarks.workloads.gpu import Workload
from benchmarks.workloads.whole_models import Task

# One activation in millions that rounds to the other side of a ReLU moves a gradient by a quarter
# of this, in eager too.
LEAST_ALLOWED_ERROR = 2e-3


def check_model(step: Step, run: Run, workload: Workload, settle: Callable[[Run], None]) -> float:
    """Give `step` other inputs, and the error of all results of `run` together, against fp32.

    The references are copies of the step as it is by then, and not of `workload`, since a step may
    change its state.
    """
    settle(run)
    _rearrange_inputs(step)
    references = Step(step.workload), Step(_in_fp32(step.workload), shares=True)
    got, eager, exact = map(_outcome, (step, *references), (run, *references))
    unit = _unit_of_rounding(step)
    sizes = [_size(x) for x in exact]
    # A gradient that is zero in theory, like that of a key's bias, is all rounding.
    typical = statistics.median([size for size in sizes if size] or [0])
    for position, (mine, theirs, right) in enumerate(zip(got, eager, exact, strict=True)):
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            raise WrongValues(f"result {position} is {mine.dtype} {list(mine.shape)}")
        scale = max(sizes[position], typical, 1e-30)
        error, eagers = (_size(x - right) / scale for x in (mine, theirs))
        if not error <= MOST_TIMES_EAGERS_ERROR * eagers + unit:
            raise WrongValues(f"result {position} errs by {error:.1e}, and eager by {eagers:.1e}")
    return _norm([mine - right for mine, right in zip(got, exact)]) / _norm(exact)


@torch.no_grad()
def _rearrange_inputs(step: Step) -> None:
    """So that a replayed result cannot pass. Tokens, masks and labels all stay valid."""
    for x in step.tensors:
        x.copy_(x.roll(1))


def _outcome(step: Step, run: Run) -> list[Tensor]:
    """The results; or for a step that updates its inputs, such as an optimizer's, the changes."""
    before = {x: x.detach().clone() for x in step.tensors}
    return [x.detach() - before[x] if x in before else x.detach() for x in run()]


def _in_fp32(workload: Workload) -> Workload:
    """A copy with every tensor widened, also those in a cache, and with no autocast or tf32."""
    copies: dict[int, Any] = {}
    wide = copy.deepcopy(workload, copies)
    for x in copies.values():
        if torch.is_tensor(x) and x.is_floating_point():
            x.data = x.data.float()
        elif isinstance(x, Task):
            x.autocast, x.tf32 = None, False
    return wide


def _unit_of_rounding(step: Step) -> float:
    """That of the narrowest dtype that the model computes in. Its loss may be wider."""
    autocast = getattr(step.workload.function, "autocast", None)
    dtypes = {autocast or torch.float32, *(x.dtype for x in step.parameters)}
    return max(LEAST_ALLOWED_ERROR, *(torch.finfo(dtype).eps for dtype in dtypes))


def _size(x: Tensor) -> float:
    """The root of the mean square."""
    return _norm([x]) / x.numel() ** 0.5


def _norm(tensors: list[Tensor]) -> float:
    return float(torch.stack([x.float().norm() for x in tensors]).norm())
