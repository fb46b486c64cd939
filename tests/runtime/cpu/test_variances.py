"""On a CPU a variance is as eager's, which sums in fp64."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import assert_same, compiled


def spreads(x, axes):
    return x.std(axes), x.var(axes, correction=0), *torch.std_mean(x, axes, keepdim=True)


@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 100), 1), ((300, 70), 0), ((400_001,), None), ((6, 5, 9), (0, 2))]
)
def test_squares_neither_overflow_nor_vanish(shape, axes):
    run, noise = compiled(spreads), torch.randn(shape)
    with_an_outlier = noise.index_fill(0, torch.tensor(0), 1e6)
    for x in (noise * 1e19, noise * 1e30, noise * 1e-25, noise + 1e6, noise * 1e36 + 3e38):
        want = [y.float() for y in spreads(x.double(), axes)]
        assert_same(run(x, axes), want, rtol=3e-7, atol=0)
    assert_same(run(with_an_outlier, axes), spreads(with_an_outlier, axes), rtol=1e-6)


def test_an_infinity_makes_its_rows_variance_nan_and_its_mean_infinite():
    x = torch.ones(4, 20)
    x[0, 0], x[1, 7], x[2, 0] = torch.inf, -torch.inf, torch.nan
    assert_same(
        compiled(lambda x: (x.var(1), x.mean(1, keepdim=True)))(x), (x.var(1), x.mean(1, True))
    )


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_builders_variance_takes_any_length():
    b = tw.NetBuilder()
    run = tw.compile(b.build(b.reduce_var(b.create_input("float32", (3, "n")), 1)))
    for length in (200, 1, 0):
        x = torch.randn(3, length) * 1e19
        assert_same(run(x), x.var(1))


def test_a_variance_is_one_kernel_and_a_norm_stays_in_fp32():
    def norms(x):
        return F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)

    x = torch.randn(8, 4, 50)
    scaled = tw.explain(lambda x: (x - x.mean(2, True)) / x.std(2, keepdim=True), x, target="cpu")
    assert scaled.launches == 1
    assert "float64" not in tw.explain(norms, x, target="cpu").source
