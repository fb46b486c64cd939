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

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.random_programs.rules import BACKWARD, FORWARD, SKIPPING

MOST_NOISY_RUNS = 48
MARGIN = 4
# In units of the last place. A 16-bit op computes in fp32, and so errs only by its last rounding.
NOISE = {torch.float64: 16, torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}
ROUNDED_ONCE = {"add", "sub", "rsub", "mul"}  # but a backward may be spelt in any way
EXACT = set(
    """
    _to_copy _unsafe_view abs amax amin cat clamp clone constant_pad_nd copy embedding empty_like
    fill flip floor full_like gather index index_copy index_select masked_fill max maximum minimum
    neg new_empty new_empty_strided new_full new_zeros ones_like relu repeat roll round scatter
    sign slice_scatter sort stack tril triu where zero zeros_like
    """.split()
)


def run(function, case, call, device="cpu", noise=None):
    """The outputs, then the gradients, then the inputs as the call has left them."""
    arguments = case.arguments(call, device)
    with noise or contextlib.nullcontext():
        outputs = list(function(*arguments))
        if case.gradients:
            if noise:
                noise.exact = EXACT
            wanted = [x for x, each in zip(arguments, case.inputs) if each.name in case.gradients]
            outputs += _gradients(outputs[0], wanted, arguments[-1])
    return [x.detach() for x in (*outputs, *arguments)]


def _gradients(output, wanted, upstream):
    if not output.requires_grad:
        return [torch.zeros_like(x) for x in wanted]
    return torch.autograd.grad(output, wanted, upstream, materialize_grads=True)


class Oracle:
    def __init__(self, case, call):
        self._run = functools.partial(run, case.function(), case, call)
        self.wanted = self._run()
        self.moved = [torch.zeros(x.shape, dtype=torch.float64) for x in self.wanted]
        self._gradients = range(len(case.outputs), len(case.outputs) + len(case.gradients))
        self._noisy_runs = 0
        self._has_flat_steps = re.search(r"\b(floor|round|sign)\(", "".join(case.lines))
        self._input_dtypes = {x.dtype for x in self.wanted[-len(case.inputs) :]} & NOISE.keys()

    def difference(self, results, fired=()):
        """The first result that noise cannot explain, in words. Noise is tried only as needed."""
        heads = self._input_dtypes if FORWARD in fired or BACKWARD in fired else ()
        is_merged = heads or "add_in_the_accumulator" in fired
        for position, (got, want) in enumerate(zip(results, self.wanted, strict=True)):
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return (
                    f"result {position} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
                )
            got = got.cpu()
            distance = _distance(got, want)
            if position in self._gradients:  # whether inf or NaN comes out depends on the formula
                distance[~got.isfinite() & ~want.isfinite()] = 0
                if self._has_flat_steps:  # the builder has no gradient there, and eager a zero
                    distance[want.isnan()] = 0
            # Attention spreads no NaN from a block that it skips, and one op overflows only once.
            if SKIPPING in fired or (is_merged and torch.float16 in self._input_dtypes):
                distance[~want.isfinite()] = 0
            while (wrong := distance > self._allowed(position, got)).any():
                if self._noisy_runs == MOST_NOISY_RUNS:
                    at = tuple(wrong.nonzero()[0].tolist())
                    return (
                        f"result {position} at {list(at)} is {got[at]}, eager's {want[at]}, "
                        f"which noise moves by {self.moved[position][at]:.3g} "
                        f"({int(wrong.sum())} of {wrong.numel()} elements differ)"
                    )
                self._add_noisy_run(heads)
        return None

    def _allowed(self, position, got):
        """Where noise alone doubles an element, its program is singular, and may overflow."""
        moved, want = self.moved[position], self.wanted[position]
        return torch.where(
            ~got.isfinite() & (moved > want.double().abs().clamp(min=1)), math.inf, MARGIN * moved
        )

    def _add_noisy_run(self, dtypes):
        self._noisy_runs += 1
        results = self._run(noise=_Noise(self._noisy_runs, dtypes))
        self.moved = list(map(torch.maximum, self.moved, map(_distance, results, self.wanted)))


def _distance(a, b):
    """0 only if they are the same, and endless between a number and what is none."""
    gap = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf)
    gap = gap if a.is_floating_point() else gap.clamp(min=1)
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


class _Noise(TorchDispatchMode):
    """Each inexact op gives what float64 makes of slightly changed operands, slightly changed."""

    def __init__(self, seed, dtypes):
        """Attention is one op, as coarse as its heads are: one of `dtypes`."""
        super().__init__()
        self.least = max(map(_noise_of, dtypes), default=0)
        self.generator, self.exact = torch.Generator().manual_seed(seed), EXACT | ROUNDED_ONCE

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        is_assignment = name == "index_put" and not any(args[3:4])
        if op.is_view or name in self.exact or is_assignment:
            return op(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(self._widened, (args, kwargs))
        results = op(*args, **kwargs)
        if any(map(_is_float, tree_leaves(results))):
            precise = op(*wide_args, **wide_kwargs)
            for result, value in zip(tree_leaves(results), tree_leaves(precise)):
                if _is_float(result) and 0 not in result.stride():
                    slack = self._slack(name, args, value, result.dtype)
                    result.copy_(self._shaken(value, result.dtype) + slack * self._unit(value))
        return results

    def _slack(self, name, args, value, dtype):
        """The error that changing operands and result by a fraction does not show."""
        # A formula may cancel inside, as 1 + erf(x) does, and a long sum's roundings add up.
        terms = max((x.numel() for x in args if _is_float(x)), default=1) / max(value.numel(), 1)
        unit = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        slack = unit * (1 + value.abs().nan_to_num(0, 0) * math.sqrt(terms))
        # Attention's backward takes each row's sum from the forward's rounded output.
        if name == "_softmax_backward_data":
            return slack + self.least * args[1]
        return slack + self.least * (name == "sum" and self.exact is EXACT)

    def _widened(self, x):
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        if isinstance(x, torch.Tensor):
            return self._shaken(x, x.dtype) if x.is_floating_point() else x.clone()
        return x

    def _shaken(self, x, dtype):
        return x.double() * (1 + max(_noise_of(dtype), self.least) * self._unit(x))

    def _unit(self, like):
        return torch.empty_like(like, dtype=torch.float64).uniform_(-1, 1, generator=self.generator)


def _noise_of(dtype):
    return NOISE[dtype] * torch.finfo(dtype).eps


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()
