"""Special functions, running extremes and searches, on the inputs that tests/opinfo lacks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.frontend.aten import reductions

NAMES = "digamma erfcx i0 i0e i1 i1e log_ndtr modified_bessel_i1 ndtri spherical_bessel_j0".split()


def every_function(x):
    return [getattr(special, name)(x) for name in NAMES] + [x.polygamma(n) for n in (2, 3, 8)]


def hard_numbers():
    """Poles, their neighbours, and every magnitude."""
    halves = torch.arange(0, 12, 0.5)
    parts = halves, halves + 2**-12, torch.logspace(-44, 38, 300), torch.linspace(0, 12, 501)
    sizes = torch.cat([*parts, torch.tensor([1 - 2**-24, math.inf, math.nan])])
    return torch.cat([sizes, -sizes]).to(DEVICE)


def with_ties(*shape):
    x = sample(*shape).mul(3).round()
    x[0, 20] = x[0, 40] = x[3, 0] = math.nan
    x[1, :19], x[2, 5], x[2, 50] = -math.inf, math.inf, math.inf
    return x


def test_special_functions_agree_with_eager(engine):
    x = hard_numbers()
    got, want = compiled(every_function)(x), every_function(x)
    assert_same(got, want)
    is_normal = (x > 2) & (x < 9)  # no zeros or underflows, so the error is relative
    for k in (0, 1, 2, 3, 4, 5, -3, -2, -1):
        assert_same(got[k][is_normal], want[k][is_normal], rtol=2e-6, atol=0)


def test_bessel_functions_are_close_to_fp64(native):
    def function(x):
        kinds = "bessel_j", "bessel_y", "modified_bessel_k", "scaled_modified_bessel_k"
        return [getattr(special, f"{kind}{n}")(x) for kind in kinds for n in (0, 1)]

    x = hard_numbers()
    got, want = compiled(function)(x), [y.float() for y in function(x.double())]
    assert_same(got[:4], want[:4], rtol=1e-6, atol=1e-6)
    assert_same(got[4:], want[4:], rtol=1e-6, atol=1e-38)


def test_ldexp_and_nextafter_are_exact(native):
    def function(x, goals, exponents):
        return x.nextafter(goals), x.expand(-1, 6).ldexp(exponents)

    x = hard_numbers()[:, None]
    goals = torch.tensor([0.0, -0.0, 1, math.inf, -math.inf, math.nan], device=DEVICE)
    args = x, goals, torch.tensor([-(2**30), -260, -127, 0, 200, 2**30], device=DEVICE)
    for got, want in zip(compiled(function)(*args), function(*args)):
        assert_same(got, want, rtol=0, atol=0)
        assert_same(got.signbit() & (got == 0), want.signbit() & (want == 0))


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (19, 13)), ("bicubic", (12, 30))])
@pytest.mark.sampled(1)
def test_antialiasing_spreads_an_infinity_no_further_than_eager(mode, size, native):
    def function(x):
        return F.interpolate(x, size, mode=mode, antialias=True)

    x = sample(2, 3, 19, 17)
    x[0, 0, 9, 8], x[1, 1, 0, 16] = math.inf, math.nan
    assert_same(compiled(function)(x), function(x))


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.sampled(0)
def test_masks_place_rows_and_are_searched(size, native):
    def function(x, row):
        y, mask = x.clone(), x[..., 0] > 0
        y[mask] = row
        y[:, mask[0]] = row * x[:, :1]
        return y, mask.nonzero_static(size=size, fill_value=9)

    args = sample(4, 9, 5), sample(5)
    assert_same(compiled(function)(*args), function(*args))


def test_distances_of_points_treat_a_nan_as_eager_does(native):
    def function(x):
        return F.pdist(x), *(
            y for p in (0, math.inf) for y in (F.pdist(x, p), torch.cdist(x, x, p))
        )

    x = sample(37, 3).round()
    x[5, 1] = math.nan
    assert_same(compiled(function)(x), function(x))


def test_rrelu_trains_with_the_slopes_that_it_drew(native):
    x = sample(1000, grad=True)
    y = compiled(lambda x: F.rrelu(x, 0.1, 0.3, training=True))(x)
    (slopes,) = torch.autograd.grad(y.sum(), x)
    assert_same(y, x * slopes)
    assert (slopes[x > 0] == 1).all()
    assert 0.1 <= slopes[x < 0].min() < 0.11 and 0.29 < slopes[x < 0].max() <= 0.3


def test_trigamma_frexp_and_angle_agree_with_eager(native):
    def function(x):
        return *x.frexp(), x.angle(), x.clamp(min=-12).polygamma(1)

    assert_same(compiled(function)(hard_numbers()), function(hard_numbers()))


def test_fp64_keeps_its_precision():
    x = sample(9, dtype=torch.float64)
    assert_same(compiled(every_function, fallback="allow")(x), every_function(x))


def test_a_kl_divergence_of_dirichlets_trains_with_no_fallback(native):
    def function(a):
        return a.sum(1).lgamma() + ((a - 1) * (a.digamma() - a.sum(1, True).digamma())).sum(1)

    a = sample(5, 7).exp().requires_grad_()
    assert_same(*(torch.autograd.grad(f(a).sum(), a) for f in (compiled(function), function)))


@pytest.mark.parametrize("length", [77, 20_001])
def test_running_extremes_pass_nans_on_and_take_the_last_of_a_tie(length, engine, monkeypatch):
    monkeypatch.setattr(reductions, "LONG_ROW", 1 << 30)

    def function(x, counts):
        sums = x.logcumsumexp(-1), x.logcumsumexp(0)
        return *x.cummax(1), *x.cummin(0), *counts.cummin(-1), *sums

    args = with_ties(4, length), sample(2, length, dtype=torch.int64) << 33
    assert_same(compiled(function, dynamic=length == 77)(*args), function(*args))


def test_logcumsumexp_keeps_small_terms():
    x = torch.tensor([0.0, -30, -31], device=DEVICE)
    assert_same(compiled(torch.logcumsumexp)(x, 0), x.logcumsumexp(0), atol=0)


def test_searchsorted_places_ties_and_nans_as_eager_does(engine):
    def function(x, rows, order):
        shared = torch.searchsorted(rows[1], x, right=True, out_int32=True)
        return torch.searchsorted(rows, x), shared, torch.searchsorted(x, x, sorter=order)

    x = with_ties(4, 64)
    assert_same(compiled(function)(x, *x.sort()), function(x, *x.sort()))


def test_a_large_bilinear_layer_keeps_eagers_loop():
    def fallbacks(batch):
        x, weight = (
            torch.empty(batch, 256, device="meta"),
            torch.empty(256, 256, 256, device="meta"),
        )
        return tw.explain(F.bilinear, x, x, weight, target="sm_90").fallbacks

    assert not fallbacks(64) and fallbacks(4096)
