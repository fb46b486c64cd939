"""Text in, text out; then both programs are run and compared."""

import math

import torch

import triweld as tw
from tests.helpers import assert_round_trips, assert_same, sample
from triweld.graph.eager.evaluate import concrete

AWKWARD = (-0.0, 0.0, math.nan, math.inf, -math.inf, 1e-40, 3e38)
NAMED_SIZE = 9


def inputs_for(program, awkward=False):
    sizes = dict.fromkeys(program.symbols, NAMED_SIZE)
    inputs = [sample(*concrete(x.shape, sizes), dtype=x.dtype) for x in program.inputs]
    for x in inputs:
        if awkward and x.is_floating_point():
            first = x.view(-1)[: len(AWKWARD)]
            first.copy_(torch.tensor(AWKWARD[: len(first)]))
    return inputs


def seeded(run, *inputs):
    torch.manual_seed(1)
    results = run(*inputs)
    return results if isinstance(results, tuple) else (results,)


def assert_same_bits(got, want):
    """But for the bits of a NaN."""
    assert_same(got, want, rtol=0, atol=0)
    for one, other in zip(got, want):
        if other.is_floating_point():
            one, other = one.double(), other.double()
            assert torch.equal(one.signbit() | one.isnan(), other.signbit() | other.isnan())


def assert_rewrites(passes, given, expect, exact=True):
    """An `exact` rewrite keeps every bit, even of infinities and signed zeros."""
    before = tw.parse(given)
    after = tw.PassManager(passes).run(before)
    assert str(after) == str(tw.parse(expect))
    assert_round_trips(after)
    inputs = inputs_for(before, awkward=exact)
    want, got = (seeded(tw.evaluate, program, *inputs) for program in (before, after))
    (assert_same_bits if exact else assert_same)(got, want)
    inputs = inputs_for(before)
    assert_same(seeded(tw.compile(after), *inputs), seeded(tw.evaluate, before, *inputs))


def assert_unchanged(passes, given):
    program = tw.parse(given)
    assert str(tw.PassManager(passes).run(program)) == str(program)
