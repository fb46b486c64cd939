"""How often a row of several blocks is read, and that what is stored along it is right."""

import pytest
import torch

import triweld as tw
from tests.helpers import assert_fits_the_gpu, assert_same, sample


def beside_its_sum(x):
    y = torch.tanh(x)
    return y, y.sum(1)


def beside_a_log_sum_exp(x):
    y = torch.tanh(x)
    return y, y.logsumexp(1)


def over_its_sum(x):
    y = torch.sigmoid(x)
    return y, y / y.sum(1, keepdim=True)


def in_place(x):
    return x.sum(1), x.tanh_()


@pytest.mark.parametrize(
    ("function", "loops"),
    [(beside_its_sum, 1), (beside_a_log_sum_exp, 1), (over_its_sum, 2)],
)
def test_only_stores_that_need_the_reduction_read_the_row_again(function, loops):
    (kernel,) = tw.explain(function, torch.empty(4096, 40_001, device="meta")).kernels
    assert kernel.source.count("for start in") == loops


@pytest.mark.parametrize("function", [beside_its_sum, beside_a_log_sum_exp, over_its_sum, in_place])
def test_what_is_stored_along_a_row_is_right(function, every_engine):
    x = sample(3, 20_001)
    got = torch.compile(function, backend="triweld", options={"gpu_tiles": True})(x.clone())
    assert_same(got, function(x), rtol=1e-4, atol=1e-4)


def test_a_result_in_another_layout_is_stored_where_the_reduction_reads_it(every_engine):
    def function(x, dy):
        y = x.sigmoid() * dy
        return y, y.sum((2, 3))

    x = sample(2, 32, 48, 47).contiguous(memory_format=torch.channels_last)
    dy = sample(2, 32, 48, 47)
    got = torch.compile(function, backend="triweld", options={"gpu_tiles": True})(x, dy)
    assert_same(got, function(x, dy), rtol=1e-4, atol=1e-4)
    large = (torch.empty(64, 256, 56, 56, device="meta") for _ in range(2))
    x, dy = next(large).contiguous(memory_format=torch.channels_last), next(large)
    assert tw.explain(function, x, dy).kernels[0].source.count("tl.load(") == 2


def test_a_gpu_leaves_the_accumulator_alone_in_masked_lanes():
    """With a padded tile, Triton 3.9 crashes where the last block has an eighth of its columns."""

    def function(x):
        return (x - x.sum(0)).square().sum(0)

    report = tw.explain(function, torch.empty(12544, 16, device="meta"), target="sm_90")
    assert report.source.count("= tl.where(r_mask, acc") == 2
    assert_fits_the_gpu(report)


@pytest.mark.sampled(2)
def test_an_online_softmax_keeps_infinities_and_nans(every_engine):
    def function(x):
        return x.logsumexp(1), x.log_softmax(1)

    x = sample(5, 20_001) * 100
    x[0, 5000], x[1, :9000], x[2], x[3, 5000] = torch.inf, -torch.inf, -torch.inf, torch.nan
    got = torch.compile(function, backend="triweld", options={"gpu_tiles": True})(x)
    assert_same(got, function(x), rtol=1e-4, atol=1e-3)
