"""The rules of docs/numerics.md, in machine code."""

import math

import pytest
import torch

from tests.helpers import FLOATS, INTEGERS, assert_same, compiled

EDGES = [0.0, 1.0, 0.5, 1e-45, 1e-38, 88.7, 88.8, 103.9, 104.1, 3.4e38, math.inf, math.nan]
# The most units in the last place by which each may miss.
ULPS = dict.fromkeys(["exp", "exp2", "log", "sin", "cos", "log1p", "expm1", "rsqrt"], 2)
ULPS |= dict.fromkeys(["erf", "tanh", "log2", "log10", "sinh", "cosh", "asinh", "acosh", "erfc"], 3)
ULPS |= dict.fromkeys(["atan", "asin", "acos", "tan", "atanh", "erfinv"], 2)
ULPS |= dict.fromkeys(["sqrt", "reciprocal", "floor", "round"], 0.5)


def all_sizes_of_float():
    bits = torch.randint(-(2**31), 2**31, (200_000,)).int().view(torch.float32)
    near_one = torch.randn(200_000) * torch.tensor([0.3, 1, 3, 30]).repeat(50_000)
    edges = torch.tensor(EDGES)
    return torch.cat([bits, near_one, edges, -edges])


def test_functions_are_within_a_few_units_in_the_last_place():
    x = all_sizes_of_float()
    results = compiled(lambda x: [getattr(torch, name)(x) for name in ULPS])(x)
    for name, got in zip(ULPS, results):
        exact = getattr(torch, name)(x.double())
        want = exact.float()
        is_special = ~want.isfinite() | (exact == 0)
        torch.testing.assert_close(
            got[is_special], want[is_special], rtol=0, atol=0, equal_nan=True, msg=name
        )
        assert torch.equal(got[exact == 0].signbit(), want[exact == 0].signbit()), name
        unit = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
        misses = ((got - exact).abs() / unit)[~is_special]
        assert misses.max() <= ULPS[name], (name, x[~is_special][misses.argmax()])


def test_a_product_is_rounded_before_it_is_added():
    x = torch.rand(1000) + 1
    assert torch.equal(compiled(lambda x, y: x * x - y)(x, x * x), torch.zeros(1000))


def test_subnormals_are_kept_and_division_is_exact():
    x, y = all_sizes_of_float(), all_sizes_of_float()
    got = compiled(lambda x, y: (x / y, x * 1e-30, x + y))(x, y)
    assert_same(got, (x / y, x * 1e-30, x + y), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_widens_and_narrows_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = (every.float() + every.float().roll(1)) / 2
    wide = torch.cat([all_sizes_of_float(), ties])
    got = compiled(lambda x, y: (x.float(), y.to(dtype)))(every, wide)
    assert_same(got, (every.float(), wide.to(dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.int32])
def test_every_byte_shifts_and_converts_as_in_torch(dtype):
    def shifted(x):
        return [(x >> by).to(dtype) for by in (0, 1, 4, 7, 8)]

    x = torch.arange(256).to(torch.uint8)
    torch.testing.assert_close(compiled(shifted)(x), shifted(x), rtol=0, atol=0)


def test_an_element_has_the_same_bits_wherever_it_lies():
    run = compiled(lambda x: x.exp() * x.erf() / x.tanh().pow(x))
    assert run(torch.full((1003,), 0.7)).unique().numel() == 1


def test_the_same_inputs_give_the_same_bits_whichever_thread_runs_a_program():
    x = torch.randn(600, 700)
    run = compiled(lambda x: (x.sum(), x.sum(0), (x @ x.T).softmax(1)))
    first = run(x)
    assert all(all(map(torch.equal, first, run(x))) for _ in range(10))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_dividing_the_lowest_integer_never_stops_the_process(dtype):
    ends = torch.iinfo(dtype)
    x = torch.tensor([7, ends.min, ends.max], dtype=dtype)
    y = torch.tensor([1, -1, 2]).to(dtype)
    quotient, rest = compiled(lambda x, y: (x // y, x % y))(x, y)
    assert (quotient[2], rest[1], rest[2]) == (ends.max // 2, 0, 1)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool])
def test_the_last_vector_of_a_row_touches_nothing_beyond_it(dtype):
    def copy(to, source):
        to.copy_(source[:, ::2])

    run = compiled(copy, dynamic=True)
    for length in (2, 3, 7, 8, 9, 15, 16, 17, 31, 33):
        whole, source = torch.zeros(3, 40, dtype=dtype), torch.arange(1, 241).view(3, 80).to(dtype)
        want = whole.clone()
        copy(want[:, :length], source[:, : 2 * length - 1])
        run(whole[:, :length], source[:, : 2 * length - 1])
        assert torch.equal(whole, want)
