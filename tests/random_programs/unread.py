"""Eager, as if it never read what a mask rules out, nor a convolution's padding."""

import itertools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.random_programs.dataflow import PRODUCTS, name_of
from tests.random_programs.noise import Noise

MASKED = -8000  # a score at or below it is ruled out


class MaskedIsUnread(TorchDispatchMode):
    """In the ops with the numbers `ops`, a weight of zero or a mask wins over a NaN or an infinity.

    No finite result changes. A row whose weights are NaN stays so, unless this is `for_gradients`:
    it adds nothing to the gradients of the keys and values that it does not see.
    """

    def __init__(self, ops, for_gradients):
        super().__init__()
        self.ops, self.for_gradients, self._numbers = ops, for_gradients, itertools.count()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        """The modes beneath count ops, so they see only this one."""
        name, kwargs = name_of(op), kwargs or {}
        if next(self._numbers) not in self.ops or not _are_floats(args[:1]):
            return op(*args, **kwargs)
        with _disable_current_modes():
            given = [x.clone() if torch.is_tensor(x) else x for x in args]
            if name in (*PRODUCTS, "convolution"):
                args = *(x.nan_to_num(0, 0, 0) for x in args[:2]), *args[2:]
            elif name in ("_softmax_backward_data", "_log_softmax_backward_data"):
                is_unseen = args[1] == (0 if name == "_softmax_backward_data" else -math.inf)
                args = args[0].masked_fill(is_unseen & ~args[0].isfinite(), 0), *args[1:]
        result = op(*args, **kwargs)
        with _disable_current_modes():
            if name in PRODUCTS:
                result += _sum_of_what_is_not_finite(op, *given)
            elif name == "convolution":  # only its padding is unread
                convolve = lambda x, weight: op(x, weight, None, *args[3:])  # noqa: E731
                result += _sum_of_what_is_not_finite(convolve, *given[:2], reads_zeros=True)
            for is_unread, value in self._winners(name, *given):
                result.copy_(torch.where(is_unread & ~result.isfinite(), value, result))
        return result

    def _winners(self, name, x, y=None, *rest):
        """Where an operand decides the result alone, and that result."""
        if name == "mul":
            yield (x == 0) | (y == 0), 0
        elif name in ("add", "sub") and _are_floats([y]):
            y = y if name == "add" else -y
            yield (y <= MASKED) & ~x.isfinite() & (x != -math.inf), y
            if name == "add" or self.for_gradients:
                yield (x <= MASKED) & ~y.isfinite() & (y != -math.inf), x
        elif name == "_softmax_backward_data":
            yield y == 0, 0
        elif name == "_log_softmax_backward_data":
            yield y == -math.inf, 0
        elif self.for_gradients and name == "div":
            yield x == 0, 0
        elif self.for_gradients and name in ("_softmax", "_safe_softmax", "_log_softmax"):
            yield x <= MASKED, -math.inf if name == "_log_softmax" else 0


class EvenNoise(Noise):
    """For a run in fp64: sums and products err too, and a weight of zero stays zero."""

    def __init__(self, seed, coarse):
        super().__init__(seed, 1, coarse, (), {})
        self.is_in_backward = True

    def _slack(self, name, args, value, dtype):
        return super()._slack(name, args, value, dtype) * (value != 0)


def _sum_of_what_is_not_finite(product, a, b, reads_zeros=False):
    """Of the terms in which a NaN or an infinity meets anything but zero, or that too."""

    def meet(left, right):
        return product(left.to(a.dtype), right.to(a.dtype)) > 0

    def reach(sign):
        pairs = (((a * s).isposinf(), b * s * sign > 0) for s in (1, -1))
        others = ((a * s > 0, (b * s * sign).isposinf()) for s in (1, -1))
        is_reached = sum(meet(*pair) for pair in (*pairs, *others)) > 0
        return torch.where(is_reached, sign * math.inf, 0)

    is_nan = meet(a.isnan(), b != 0) | meet(a != 0, b.isnan())
    if reads_zeros:
        is_nan |= meet(~a.isfinite(), b == 0) | meet(a == 0, ~b.isfinite())
    return reach(1) + reach(-1) + torch.where(is_nan, math.nan, 0)


def _are_floats(operands):
    return bool(operands) and all(torch.is_tensor(x) and x.is_floating_point() for x in operands)
