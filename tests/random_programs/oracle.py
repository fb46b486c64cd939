"""What eager gives, and for each element how far from that a right answer may lie.

No one tolerance suits a random program: a sum may cancel, and a comparison may turn on the last
bit. So eager runs again with noise of a few units in the last place around each op that does not
promise its bits, and each element may be off by a few times as much as the noise has moved it.
An element that no such op reaches has to be exact.
"""

import contextlib
import functools
import math
import re
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.random_programs.noise import EXACT, NOISE, Noise
from tests.random_programs.rules import BACKWARD, DROPPING, FORWARD, SKIPPING
from triweld.tools.precision import InFp64, widen_in_place

# Strong noise finds how far a value can move. Weak noise stays near it, for steps close by.
STRENGTHS = (*[1] * 48, *(2.0**-k for k in (1, 2, 3, 4, 6, 8, math.inf) for _ in range(2)))
MARGIN = 4
OF_A_GRADIENT_RULE = 2**-7  # the error that a few roundings to fp16 leave
FLAT_STEP = re.compile(r"\b(floor|round|sign)\(")


def run(function, case, call, device="cpu", noise=None):
    return run_on(function, case, case.arguments(call, device), noise)


def run_on(function, case, arguments, noise=None):
    """The outputs, then the gradients, then the inputs as the call has left them."""
    promotion = _AsOnAGpu() if case.frontend == "builder" else contextlib.nullcontext()
    with noise or contextlib.nullcontext(), promotion:
        outputs = list(function(*arguments))
        if case.gradients:
            if noise:
                noise.exact = EXACT
            wanted = [x for x, each in zip(arguments, case.inputs) if each.name in case.gradients]
            outputs += _gradients(outputs[0], wanted, arguments[-1])
    return [x.detach() for x in (*outputs, *arguments)]


class _AsOnAGpu(TorchDispatchMode):
    """A builder's program means the same anywhere, but a CPU does not round a lone factor."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mul", "div", "floor_divide") and torch.is_tensor(
            args[1]
        ):
            args = [x.to(torch.result_type(*args)) if torch.is_tensor(x) else x for x in args]
        return op(*args, **kwargs or {})


def _gradients(output, wanted, upstream):
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in wanted]
    return torch.autograd.grad(output, wanted, upstream, materialize_grads=True)


class Oracle:
    def __init__(self, case, call):
        self._case, self._call = case, call
        self._run = functools.partial(run, case.function(), case, call)
        with mock.patch.object(torch, "slice_scatter", wraps=torch.slice_scatter) as assign:
            self.wanted = self._run()
        replaces_all = any(x.shape == new.shape for (x, new, *_), _ in assign.call_args_list)
        self.moved = [torch.zeros(x.shape, dtype=torch.float64) for x in self.wanted]
        self._gradients = range(len(case.outputs), len(case.outputs) + len(case.gradients))
        self._noisy_runs, self._gaps = 0, {}
        self._has_flat_steps = replaces_all or any(map(FLAT_STEP.search, case.lines))
        self._input_dtypes = {x.dtype for x in self.wanted[-len(case.inputs) :]} & NOISE.keys()

    def difference(self, results, fired=()):
        """The first result that noise cannot explain, in words. Noise is tried only as needed."""
        heads = self._input_dtypes if FORWARD in fired or BACKWARD in fired else ()
        for position, (got, want) in enumerate(zip(results, self.wanted, strict=True)):
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return (
                    f"result {position} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
                )
            got = got.cpu()
            distance = _distance(got, want)
            if position in self._gradients:  # whether inf or NaN comes out depends on the formula
                distance[~got.isfinite() & ~want.isfinite()] = 0
                if (overflowed := ~want.isfinite() & got.isfinite()).any():  # on eager's way there
                    is_right = got.double().isclose(self._in_fp64[position], OF_A_GRADIENT_RULE)
                    distance[overflowed & is_right] = 0
                if self._has_flat_steps:  # the builder has no gradient there, and eager a zero
                    distance[want.isnan()] = 0
                if {BACKWARD, DROPPING} <= set(fired) and not self.wanted[0].isfinite().all():
                    distance[~got.isfinite()] = 0  # each row's sum is taken from that result
            # Attention spreads no NaN from a block that it skips, and its scores are fp32.
            if SKIPPING in fired or torch.float16 in heads:
                distance[~want.isfinite()] = 0
            while (wrong := distance > self._allowed(position, got)).any():
                if self._noisy_runs == len(STRENGTHS):
                    at = tuple(wrong.nonzero()[0].tolist())
                    return (
                        f"result {position} at {list(at)} is {got[at]}, eager's {want[at]}, "
                        f"which noise moves by {self.moved[position][at]:.3g} "
                        f"({int(wrong.sum())} of {wrong.numel()} elements differ)"
                    )
                self._add_noisy_run(heads, "add_in_the_accumulator" in fired)
        return None

    @functools.cached_property
    def _in_fp64(self):
        case, arguments = self._case, self._case.arguments(self._call)
        widen_in_place(arguments)
        with InFp64():
            return run_on(case.function(), case, arguments)

    def _allowed(self, position, got):
        """Where noise alone doubles an element, its program is singular, and may overflow."""
        moved, want = self.moved[position], self.wanted[position]
        return torch.where(
            ~got.isfinite() & (moved > want.double().abs().clamp(min=1)), math.inf, MARGIN * moved
        )

    def _add_noisy_run(self, dtypes, may_merge):
        """Not every sum of matmuls has become one op, so only every other run makes it one."""
        strength, merges = STRENGTHS[self._noisy_runs], may_merge and self._noisy_runs % 2 == 0
        self._noisy_runs += 1
        results = self._run(noise=Noise(self._noisy_runs, strength, dtypes, merges, self._gaps))
        self.moved = list(map(torch.maximum, self.moved, map(_distance, results, self.wanted)))


def _distance(a, b):
    """0 only if they are the same, and endless between a number and what is none."""
    gap = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf)
    gap = gap if a.is_floating_point() else gap.clamp(min=1)
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
