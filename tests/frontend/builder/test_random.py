"""Random fills and dropout: their distributions, and when two draws are the same."""

import math

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, FLOATS, assert_round_trips, assert_same, sample

COUNT = 20_000
CLOSE = 5 / math.sqrt(COUNT)  # five standard errors of a mean of unit variance


def run(b, outputs, *inputs):
    return tw.compile(b.build(outputs), device=DEVICE)(*inputs)


def distance_from_uniform(unit):
    """The Kolmogorov-Smirnov statistic."""
    ordered = unit.double().flatten().sort().values
    return (ordered - torch.linspace(0, 1, len(ordered), device=DEVICE)).abs().max()


def correlation(one, other):
    return torch.corrcoef(torch.stack([one.flatten(), other.flatten()]).double())[0, 1].abs()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_and_gaussian_distributions(dtype):
    b = tw.NetBuilder()
    fills = [
        b.uniform_random((100, COUNT // 100), -1, 3, dtype=dtype),
        b.gaussian_random([COUNT], 1.0, 2.0, dtype=dtype),
    ]
    uniform, gaussian = run(b, fills)
    assert uniform.dtype == gaussian.dtype == dtype
    assert uniform.min() >= -1 and uniform.max() < 3
    assert distance_from_uniform((uniform.double() + 1) / 4) < CLOSE / 2
    assert distance_from_uniform(torch.special.ndtr((gaussian.double() - 1) / 2)) < CLOSE / 2
    assert correlation(uniform[:, 1:], uniform[:, :-1]) < CLOSE


def test_fp64_draws_have_more_bits_than_fp32():
    b = tw.NetBuilder()
    drawn = run(b, b.uniform_random((100,), 0, 1, dtype="float64"))
    assert (drawn != drawn.float()).sum() > 90


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-3, 4, "int64"), (250, 256, "uint8"), (2**50, 2**50 + 5, "int64")]
)
def test_randint_covers_its_range_evenly(low, high, dtype):
    b = tw.NetBuilder()
    values, counts = run(b, b.randint((COUNT,), low, high, dtype=dtype)).unique(return_counts=True)
    assert values.tolist() == list(range(low, high))
    assert (counts / COUNT - 1 / (high - low)).abs().max() < CLOSE / 2


def every_draw(shape):
    b = tw.NetBuilder()
    x = b.create_input("float32", shape, "x")
    floats = [
        fill(shape, dtype=dtype)
        for fill in (b.uniform_random, b.gaussian_random)
        for dtype in FLOATS
    ]
    return b.build([*floats, b.randint(shape, 0, 1000), b.dropout(x, 0.3)])


@pytest.mark.parametrize(
    ("shape", "actual"),
    [((5, 7), (5, 7)), ((), ()), ((0, 3), (0, 3)), (("n", 3), (4, 3)), (("n", 3), (0, 3))],
    ids=str,
)
def test_evaluated_and_compiled_draws_are_the_same(shape, actual):
    program, x = every_draw(shape), sample(*actual)
    assert_round_trips(program)
    torch.manual_seed(1)
    evaluated = tw.evaluate(program, x)
    for version in (program, tw.parse(str(program))):
        torch.manual_seed(1)
        assert_same(tw.compile(version)(x), evaluated)


def test_runs_differ_and_follow_the_seed_of_torch():
    compiled, x = tw.compile(every_draw((64,))), sample(64)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert all(map(torch.equal, compiled(x), first))
    assert not any(map(torch.equal, first, second))


def test_a_fixed_seed_repeats_whatever_the_seed_of_torch():
    b = tw.NetBuilder()
    compiled = tw.compile(b.build([b.uniform_random((64,), seed=seed) for seed in (7, 7, -8)]))
    first, second = compiled(), compiled()
    assert all(map(torch.equal, first, second))
    assert torch.equal(first[0], first[1]) and not torch.equal(first[0], first[2])


def test_equal_looking_draws_are_independent():
    b = tw.NetBuilder()
    ones = b.fill_constant((COUNT,), 1.0)
    draws = [b.uniform_random((COUNT,)) for _ in range(2)]
    draws += [b.gaussian_random((COUNT,)) for _ in range(2)] + [b.dropout(ones) for _ in range(2)]
    correlations = torch.corrcoef(torch.stack(run(b, draws))) - torch.eye(6, device=DEVICE)
    assert correlations.abs().max() < CLOSE


def test_every_reader_of_a_draw_sees_the_same_values():
    b = tw.NetBuilder()
    noise = b.gaussian_random((9, 9))
    readers = [noise.T * 1, b.reduce_sum(noise, 0), noise @ noise, noise[::2, 3] + 1]
    noise, *got = run(b, [noise, *readers])
    assert_same(got, [noise.T, noise.sum(0), noise @ noise, noise[::2, 3] + 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_dropout_drops_and_rescales_and_its_gradient_follows(p, dtype):
    b = tw.NetBuilder()
    x = b.create_input(dtype, (COUNT,), "x")
    y = b.dropout(x, p)
    x_value = sample(COUNT, dtype=dtype).abs() + 1
    y, dx = run(b, [y, b.grad(y, x)], x_value)
    assert abs((y == 0).double().mean() - p) <= CLOSE * math.sqrt(p * (1 - p))
    factor = (y != 0).double() * (0 if p == 1 else 1 / (1 - p))
    assert_same([y, dx], [(x_value * factor).to(dtype), factor.to(dtype)])


def test_dropout_does_nothing_outside_training():
    b = tw.NetBuilder()
    x = sample(10)
    assert_same(run(b, b.dropout(b.create_input("float32", (10,)), training=False), x), x)
