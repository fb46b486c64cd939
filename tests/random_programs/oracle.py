"""What eager gives, and for each element how far from that a right answer may lie.

No one tolerance suits a random program: a sum may cancel, and a comparison may turn on the last
bit. So eager runs again with noise of a few units in the last place around each op that does not
promise its bits, and each element may be off by a few times as much as the noise has moved it.
An element that no such op reaches has to be exact. That bound is loose for errors that all lean one
way, so a whole result is also held to eager's distance from a run in fp64.

Every excuse follows from the program's dataflow, and none from what the compiler has done.
"""

import collections
import contextlib
import functools
import math
import re
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.random_programs.dataflow import Dataflow
from tests.random_programs.noise import NOISE, Noise
from tests.random_programs.unread import EvenNoise, MaskedIsUnread
from triweld.graph.types import QUARTER_FLOATS
from triweld.tools.check.precision import InFp64, widen_in_place

# Strong noise finds how far a value can move. Weak noise stays near it, for steps close by.
STRENGTHS = (*[1] * 48, *(2.0**-k for k in (1, 2, 3, 4, 6, 8, math.inf) for _ in range(2)))
MARGIN, RUNS_WITH_MASKS_UNREAD = 4, 16
TIMES_EAGERS_ERROR, FEWEST_FOR_A_MEAN = 2, 16
OF_A_GRADIENT_RULE = 2**-7  # the error that a few roundings to fp16 leave
FLAT_STEP = re.compile(r"\b(floor|round|sign)\(")


def run(function, case, call, device="cpu", noise=None):
    return run_on(function, case, case.arguments(call, device), noise)


def run_on(function, case, arguments, noise=None, *modes):
    """The outputs, then the gradients, then the inputs as the call has left them."""
    promotion = _AsOnAGpu() if case.frontend == "builder" else None
    with contextlib.ExitStack() as stack:
        for mode in filter(None, (noise, *modes, promotion)):
            stack.enter_context(mode)
        outputs = list(function(*arguments))
        if case.gradients:
            if noise:
                noise.is_in_backward = True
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
    def __init__(self, case, call, tf32=False):
        self._case, self._call, self._tf32 = case, call, tf32
        self._run = functools.partial(run, case.function(), case, call)
        with mock.patch.object(torch, "slice_scatter", wraps=torch.slice_scatter) as assign:
            self.wanted = self._run()
        replaces_all = any(x.shape == new.shape for (x, new, *_), _ in assign.call_args_list)
        self._has_flat_steps = replaces_all or any(map(FLAT_STEP.search, case.lines))
        self._gradients = range(len(case.outputs), len(case.outputs) + len(case.gradients))
        self._noisy_runs, self._gaps, self._unread = [], {}, {}
        self.moved = [torch.zeros(x.shape, dtype=torch.float64) for x in self.wanted]
        with (flow := Dataflow()).watching():
            results = self._run(noise=flow)
        self._dtypes = {dtype for _, dtype in flow.graph.nodes("dtype") if dtype in NOISE}
        self._writers = list(map(flow.writer_of, results))
        self._attentions = list(flow.attentions())
        self._after_convolutions = flow.reach_of(flow.convolutions())
        self._merged = flow.sums_of_products(results)
        self._after_zero_gradients = flow.reach_of_zero_gradients()

    def difference(self, results):
        """The first result that noise cannot explain, in words. Noise is tried only as needed."""
        for position, (got, want) in enumerate(zip(results, self.wanted, strict=True)):
            if want.dtype in QUARTER_FLOATS:  # only an input is
                continue
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return (
                    f"result {position} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
                )
            got = got.cpu()
            distance = _distance(got, want).masked_fill(self._excused(position, got), 0)
            while fault := self._stray(position, got, distance) or self._bias(
                position, got, distance
            ):
                if len(self._noisy_runs) == len(STRENGTHS):
                    return f"result {position} {fault}"
                self._add_noisy_run()
        return None

    def _excused(self, position, got):
        """The elements at which a number may stand for a NaN or an infinity, or the reverse."""
        want, writer = self.wanted[position], self._writers[position]
        attentions = [each for each in self._attentions if writer in each.reach]
        excused = torch.zeros(want.shape, dtype=torch.bool)
        # Attention spreads no NaN from a block that it skips, and its scores are fp32.
        may_differ = any(each.has_a_mask or torch.float16 in each.dtypes for each in attentions)
        may_differ |= writer in self._after_convolutions  # their padding is not read
        if may_differ and (differs := ~want.isfinite() & (_distance(got, want) > 0)).any():
            excused |= differs & self._is_as_if_unread(position, got)
        if position not in self._gradients:
            return excused
        excused |= ~got.isfinite() & ~want.isfinite()  # which comes out depends on the formula
        if (overflowed := ~want.isfinite() & got.isfinite()).any():  # on eager's way there
            excused |= overflowed & got.double().isclose(
                self._in_fp64[position], OF_A_GRADIENT_RULE
            )
        if self._has_flat_steps and writer in self._after_zero_gradients:
            excused |= want.isnan()  # the builder has no gradient there, and eager a zero
        if any(each.drops_weights for each in attentions) and not self.wanted[0].isfinite().all():
            excused |= ~got.isfinite()  # each row's sum is taken from that result
        return excused

    def _is_as_if_unread(self, position, got):
        """Where `got` is what fp64 gives if nothing that a mask rules out is read."""
        is_a_gradient = position in self._gradients
        if is_a_gradient not in self._unread:
            self._unread[is_a_gradient] = self._runs_with_masks_unread(is_a_gradient)
        exact, *noisy = (results[position] for results in self._unread[is_a_gradient])
        moved = functools.reduce(torch.maximum, (_distance(x, exact) for x in noisy))
        rounding = _distance(exact.to(got.dtype), exact)
        distance = torch.minimum(_distance(got, exact), _distance(got, exact.to(got.dtype)))
        return distance <= (MARGIN * moved).nan_to_num(0, 0) + rounding.nan_to_num(0, 0)

    def _runs_with_masks_unread(self, for_gradients):
        """An exact one, and then some in which every op errs as the coarsest dtype does."""
        with sdpa_kernel(SDPBackend.MATH):  # a fused kernel would hide its ops
            self._run_in_fp64(flow := Dataflow())
            ops = {op for each in flow.attentions() for op in each.ops} | flow.convolutions()
            ops |= {op for op, is_backward in flow.graph.nodes("backward") if is_backward}
            dtypes = self._dtypes | ({torch.float16} if self._tf32 else set())
            coarse = dict.fromkeys(range(flow.count), dtypes)
            noises = [None, *(EvenNoise(seed, coarse) for seed in range(RUNS_WITH_MASKS_UNREAD))]
            return [self._run_in_fp64(x, MaskedIsUnread(ops, for_gradients)) for x in noises]

    def _stray(self, position, got, distance):
        if not (wrong := distance > self._allowed(position, got)).any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        return (
            f"at {list(at)} is {got[at]}, eager's {self.wanted[position][at]}, "
            f"which noise moves by {self.moved[position][at]:.3g} "
            f"({int(wrong.sum())} of {wrong.numel()} elements differ)"
        )

    def _bias(self, position, got, distance):
        """In root mean square: twice eager's error against fp64, and the worst noisy run's."""
        want = self.wanted[position]
        if not want.is_floating_point() or not distance.any():
            return None
        exact = self._in_fp64[position]
        counts = (got.double() + want + exact + self.moved[position]).isfinite()
        if counts.sum() < FEWEST_FOR_A_MEAN:
            return None

        def error(x, reference):
            return torch.linalg.vector_norm((x.double() - reference)[counts]) / counts.sum().sqrt()

        noise = max((error(each[position], want) for each in self._noisy_runs), default=0)
        ours, eagers = error(got, exact), error(want, exact)
        if not ours > TIMES_EAGERS_ERROR * eagers + noise:
            return None
        return (
            f"errs by {ours:.3g} in root mean square, eager by {eagers:.3g}, noise by {noise:.3g}"
        )

    @functools.cached_property
    def _in_fp64(self):
        return self._run_in_fp64()

    def _run_in_fp64(self, *modes):
        case, arguments = self._case, self._case.arguments(self._call)
        widen_in_place(arguments)
        with InFp64():
            return run_on(case.function(), case, arguments, *modes)

    def _allowed(self, position, got):
        """Where noise alone doubles an element, its program is singular, and may overflow."""
        moved, want = self.moved[position], self.wanted[position]
        return torch.where(
            ~got.isfinite() & (moved > want.double().abs().clamp(min=1)), math.inf, MARGIN * moved
        )

    def _add_noisy_run(self):
        """A sum of matmuls need not become one op, so only every other run makes it one."""
        count, coarse = len(self._noisy_runs), collections.defaultdict(set)
        for attention in self._attentions:
            for op in attention.ops:
                coarse[op] |= attention.dtypes | ({torch.float16} if self._tf32 else set())
        merged = self._merged if count % 2 == 0 else ()
        noise = Noise(count + 1, STRENGTHS[count], coarse, merged, self._gaps, self._tf32)
        results = self._run(noise=noise)
        self._noisy_runs.append(results)
        self.moved = list(map(torch.maximum, self.moved, map(_distance, results, self.wanted)))


def _distance(a, b):
    """0 only if they are the same, and endless between a number and what is none."""
    a, b = (x.float() if x.dtype in QUARTER_FLOATS else x for x in (a, b))
    gap = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf)
    gap = gap if a.is_floating_point() else gap.clamp(min=1)
    return gap.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
