"""One step of a workload, and whether its values are right."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.workloads.gpu import Workload
from benchmarks.workloads.whole_models import matmul_precision

Run = Callable[[], list[torch.Tensor]]
MOST_TIMES_EAGERS_ERROR = 3
LEAST_ALLOWED_ERROR = 1e-4  # fp32 sums in another order
MOST_DRAWS = 100


class WrongValues(ArithmeticError):
    pass


class Step:
    """Runs on its own copy of the workload, and gives the output and the gradients.

    For a workload that returns nothing it gives the inputs. With `shares`, nothing is copied.
    `options` go to `torch.compile`.
    """

    def __init__(
        self, workload: Workload, backend: Any = None, *, shares: bool = False, **options: Any
    ) -> None:
        self.workload = workload if shares else copy.deepcopy(workload)
        self.function, self.inputs, self.train = self.workload
        self.tensors = list(filter(torch.is_tensor, tree_leaves(self.inputs)))
        self._uses_tf32 = getattr(self.function, "tf32", False)
        is_module = isinstance(self.function, torch.nn.Module)
        self.parameters = list(self.function.parameters()) if is_module else []
        self.leaves = [x for x in self.tensors + self.parameters if x.requires_grad]
        self.upstream: list[torch.Tensor] = []
        self.backend = backend
        if backend is not None:
            torch.compiler.reset()
            options.setdefault("dynamic", False)
            self.function = torch.compile(self.function, backend=backend, **options)

    def __call__(self) -> list[torch.Tensor]:
        if not self._uses_tf32:  # the shortest steps would feel a context manager
            return self._results()
        with matmul_precision(self.workload):
            return self._results()

    def _results(self) -> list[torch.Tensor]:
        with torch.set_grad_enabled(self.train):
            output = self.function(*self.inputs)
        if not self.train:
            return self.tensors if output is None else [output]
        self.upstream = self.upstream or [_upstream_gradient(output)]
        return [output, *torch.autograd.grad(output, self.leaves, self.upstream)]


def _upstream_gradient(output: torch.Tensor) -> torch.Tensor:
    """The same for every step, whatever its dtype."""
    generator = None if output.is_meta else torch.Generator(output.device).manual_seed(0)
    drawn = torch.randn(output.shape, generator=generator, device=output.device)
    return drawn.bfloat16().to(output.dtype)


def relative_error(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor]) -> float:
    """The worst over the tensors, of the whole tensor's norm. A NaN on either side makes it NaN."""
    pairs = ((a.detach().float(), b.detach().float()) for a, b in zip(got, want, strict=True))
    return float(torch.stack([(a - b).norm() / b.norm().clamp_min(1e-30) for a, b in pairs]).max())


def check(step: Step, run: Run, workload: Workload, settle: Callable[[Run], None]) -> float:
    """Draw new inputs for `step`, and give the error of `run` against `workload` in fp32.

    `run` goes first, so neither a replayed result nor one left in freed memory can pass.
    """
    references = Step(workload), Step(_widened(workload, torch.float32))
    settle(run)
    _draw_inputs(step, *references)
    got, eager, exact = (side() for side in (run, *references))
    for position, (mine, theirs, right) in enumerate(zip(got, eager, exact, strict=True)):
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            raise WrongValues(f"result {position} is {mine.dtype} {list(mine.shape)}")
        error, eagers = relative_error([mine], [right]), relative_error([theirs], [right])
        rounding = max(torch.finfo(mine.dtype).eps, LEAST_ALLOWED_ERROR)
        if not error <= MOST_TIMES_EAGERS_ERROR * eagers + rounding:
            raise WrongValues(f"result {position} errs by {error:.1e}, and eager by {eagers:.1e}")
    return relative_error(got, exact)


def trains_through_relu(workload: Workload) -> bool:
    layers = workload.function.modules() if isinstance(workload.function, torch.nn.Module) else ()
    return workload.train and any(isinstance(layer, torch.nn.ReLU) for layer in layers)


def check_through_relu(step: Step, workload: Workload) -> float:
    """The error of an fp32 training step against fp64, on inputs where no ReLU flips.

    Among millions of activations a few round to the other side of zero, and each moves the
    gradients by up to a percent, in eager too. So the output has to be right on every draw, and
    all the gradients on one.
    """
    exact = Step(_widened(workload, torch.float64))
    for _ in range(MOST_DRAWS):
        _draw_inputs(step, exact)
        got, want = step(), exact()
        if not (error := relative_error(got[:1], want[:1])) <= LEAST_ALLOWED_ERROR:
            raise WrongValues(f"the output errs by {error:.1e}")
        if (error := relative_error(got, want)) <= LEAST_ALLOWED_ERROR:
            return error
    raise WrongValues(f"a gradient errs on each of {MOST_DRAWS} draws, at last by {error:.1e}")


@torch.no_grad()
def _draw_inputs(step: Step, *references: Step) -> None:
    for x, *copies in zip(step.tensors, *(side.tensors for side in references)):
        drawn = x.normal_() if _is_data(x) else x
        for each in copies:
            each.copy_(drawn)


def _is_data(x: torch.Tensor) -> bool:
    """Integers and fp8 are codes, which stay as they are."""
    return x.is_floating_point() and x.itemsize > 1


def _widened(workload: Workload, dtype: torch.dtype) -> Workload:
    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if _is_data(x) else x

    function, inputs, train = workload
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(dtype)
    return Workload(function, tree_map_only(torch.Tensor, widened, inputs), train)
