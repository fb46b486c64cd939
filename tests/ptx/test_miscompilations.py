"""Programs that the interpreter gets right, and that a release of Triton has compiled wrongly."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_same, compiled

pytestmark = pytest.mark.usefixtures("simulated")


def check(function, *inputs, **options):
    assert_same(compiled(function, **options)(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_negative_positions_divide_rightly(dtype):
    """Triton issue 7749: a dividend that rises by one is taken not to be negative."""

    def divided(x):
        at = torch.arange(512, dtype=dtype) - 64
        truncated = torch.div(at, 32, rounding_mode="trunc")
        results = at % 8, at % -8, at // 8, at.fmod(32), truncated
        return [x + y for y in results], x[:, at % 16], x.masked_fill(at % 8 < 4, 1)

    check(divided, torch.randn(64, 512))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_the_lowest_integer_divides_rightly(dtype):
    ends = torch.iinfo(dtype)
    numbers = torch.tensor([ends.min, ends.min + 1, -7, -2, 2, 3, ends.max], dtype=dtype)
    check(
        lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
        numbers[:, None],
        numbers,
    )


def test_an_index_that_is_negative_only_in_masked_lanes():
    check(lambda x: F.pad(x.permute(0, 2, 1).flatten(1), (64, 8)) + 1, torch.randn(64, 8, 56))
    check(lambda x: F.pad(x[:, :, :8].flatten(1), (64, 0)) + 1, torch.randn(64, 56, 16))


def test_a_remainder_by_rising_divisors_is_not_taken_to_be_aligned():
    """Triton issues 7425 and 11544."""

    def gathered(x):
        steps = torch.arange(256)
        return x[:, 64 % (steps + 32)], x[:, (steps + 32) % (steps + 4)], x[:, steps * 2 % 48]

    check(gathered, torch.randn(64, 512))


def test_falling_positions_are_not_taken_to_rise():
    def reversed_(x):
        falling = 255 - torch.arange(256)
        return x[:, falling], x.flip(1) * (falling < 64), x + falling // 4, x * (falling > 63)

    check(reversed_, torch.randn(128, 256))


MASKS = {
    "causal": lambda i, j: i >= j,
    "two runs": lambda i, j: (i >= j) & ((i - j < 64) | (j < 4)),
    "stripes of negative positions": lambda i, j: (j - 448) // 64 % 3 != 1,
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled(1)
def test_attention_visits_each_run_of_blocks(mask):
    """Triton pull request 9036: a carried value that only an inner loop's bounds read was lost."""

    def attend(q, k, v):
        at = torch.arange(q.size(1))
        scores = (q @ k.mT / 8).masked_fill(~MASKS[mask](at[:, None], at), -torch.inf)
        return scores.softmax(-1) @ v

    *heads, upstream = torch.randn(4, 1, 448, 64).bfloat16()
    heads = [x.clone().requires_grad_() for x in heads]
    got, want = (
        (y := run(*heads), *torch.autograd.grad(y, heads, upstream))
        for run in (compiled(attend), attend)
    )
    assert_same(got, want, atol=0.06, rtol=0.06)


def test_an_update_in_place_of_an_element_that_many_warps_hold():
    """Triton issue 1615: a warp could load what another has already stored."""

    def update(mean, x):
        centred = x - mean[:, None]
        mean.add_(centred.mean(1))
        return centred

    x, mean, want = torch.randn(3, 4096), torch.ones(3), torch.ones(3)
    assert_same((compiled(update)(mean, x), mean), (update(want, x), want))


def test_bools_are_loaded_added_and_stored_as_bools():
    """Triton issue 2151: a load through a pointer to bools gives bytes."""
    a, b = torch.rand(2, 33, 70) < 0.5
    check(lambda a, b: (~a, a + b, a ^ b, a.sum(1), a > b, a.int() * -1, a.cumsum(1)), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_product_is_rounded_before_it_is_added(dtype):
    x = (torch.rand(1000) + 1).to(dtype)
    assert not compiled(lambda x, y: x * x - y)(x, x * x).any()


def test_signed_zeros_and_subnormals_survive():
    x = torch.tensor([0.0, -0.0, 1e-40, -1e-40, 1.0])
    function = lambda x: (-x, x * -0.0, x + 0.0, x / 3, x.sqrt(), x.floor())  # noqa: E731
    for got, want in zip(compiled(function)(x), function(x)):
        is_number = ~want.isnan()
        assert torch.equal(got[is_number].view(torch.int32), want[is_number].view(torch.int32))
