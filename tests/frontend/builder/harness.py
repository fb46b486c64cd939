"""Runs many cases as the outputs of one program, and reports every one that differs from torch."""

import contextlib
import functools
import math
import warnings

import torch

import triweld as tw
from tests.frontend.builder.cases import OPERANDS
from tests.frontend.builder.reference import AS_COMPILED, METHODS
from tests.helpers import DEVICE, assert_same, sample

ODD = {"m": 5, "n": 7, "k": 3}
NAMED = {name: name for name in ODD}


@functools.cache
def _code(case):
    return compile(case, case, "eval")


def names_in(case):
    return _code(case).co_names


def operands_of(*cases):
    return list(dict.fromkeys(n for case in cases for n in names_in(case) if n in OPERANDS))


def shape_of(operand, sizes):
    return tuple(sizes[word] if word in sizes else int(word) for word in operand.shape.split())


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def ordinary(name, shape, dtype):
    between = OPERANDS[name].between
    if between is None or dtype == torch.bool:
        return sample(*shape, dtype=dtype)
    if not dtype.is_floating_point:
        return torch.randint(1, 5, shape).to(DEVICE, dtype)
    return torch.empty(shape).uniform_(*between).to(DEVICE, dtype)


def draw(cases, dtype, sizes, values=ordinary):
    """A tensor for each operand of the cases. `dtype` may be a function of the operand's name."""
    tensors = {}
    for name in operands_of(*cases):
        operand = OPERANDS[name]
        shape = shape_of(operand, sizes)
        if operand.distinct:
            tensor = torch.rand(shape).argsort()
        elif operand.below:
            (limit,) = shape_of(operand._replace(shape=operand.below), sizes)
            tensor = torch.randint(max(limit, 1), shape, dtype=operand.dtype)
        else:
            own = operand.dtype or (dtype(name) if callable(dtype) else dtype)
            tensor = values(name, shape, own)
        if operand.nonzero and not tensor.is_floating_point():
            tensor = tensor.masked_fill((tensor == 0) | (tensor == -1), 1)
        tensors[name] = tensor.to(DEVICE)
    return tensors


def in_torch(case, tensors, sizes):
    """The case's results, or None where torch refuses it."""
    if any(OPERANDS[name].below in sizes and _dangles(name, sizes) for name in operands_of(case)):
        return None  # not left to torch, which would fail an assertion on the GPU
    refusals = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(*refusals):
        return as_list(eval(_code(case), METHODS | tensors | sizes))
    return None


def _dangles(name, sizes):
    return sizes[OPERANDS[name].below] == 0 and math.prod(shape_of(OPERANDS[name], sizes)) > 0


class Draft:
    """A builder with an input for each tensor. With `NAMED` sizes, those are symbolic."""

    def __init__(self, tensors, sizes):
        self.builder = b = tw.NetBuilder("cases")
        self.inputs = {
            name: b.create_input(tensor.dtype, shape_of(OPERANDS[name], sizes), name)
            for name, tensor in tensors.items()
        }
        self.sizes = b.create_input("bool", list(sizes.values()), "sizes")
        methods = {name: getattr(b, name) for name in METHODS}
        self.scope = methods | self.inputs | dict(zip(sizes, self.sizes.shape))
        self.outputs = {}

    def add(self, case):
        self.outputs[case] = as_list(eval(_code(case), self.scope))
        return self.outputs[case]

    def build(self):
        return self.builder.build([y for results in self.outputs.values() for y in results])

    def run(self, runner, tensors, sizes):
        """The results of each case."""
        anchor = torch.zeros((), dtype=torch.bool, device=DEVICE).expand(*sizes.values())
        results = iter(runner(sizes=anchor, **tensors))
        return {case: [next(results) for _ in ys] for case, ys in self.outputs.items()}

    def runners(self, **options):
        program = self.build()
        return {
            "evaluated": functools.partial(tw.evaluate, program),
            "compiled": tw.compile(program, fallback="error", **options),
        }


def differences(how, got, expected, compare=assert_same):
    found = []
    for case, results in got.items():
        try:
            compare(results, expected[case])
        except AssertionError as error:
            found.append(f"{case}, {how}: {' '.join(str(error).split())}")
    return found


def assert_none(problems):
    assert not problems, "\n".join(["", *problems])


def draft_of(cases, tensors, sizes):
    """A draft of the cases that torch takes, and torch's results. The builder has to take them."""
    draft = Draft(tensors, sizes)
    expected = {case: ys for case in cases if (ys := in_torch(case, tensors, sizes)) is not None}
    refused = []
    for case in expected:
        try:
            draft.add(case)
        except tw.TriweldError as error:
            refused.append(f"{case} is refused: {error.message}")
    return draft, expected, refused


def assert_agrees(cases, tensors, sizes, compare=assert_same, **options):
    draft, expected, problems = draft_of(cases, tensors, sizes)
    assert expected, "torch takes none of the cases"
    once_rounded = {
        case: in_torch(case, tensors | AS_COMPILED, sizes)
        for case in expected
        if case.startswith(tuple(AS_COMPILED))
    }
    for how, runner in draft.runners(**options).items():
        wanted = expected | once_rounded if how == "compiled" else expected
        problems += differences(how, draft.run(runner, tensors, sizes), wanted, compare)
    assert_none(problems)
