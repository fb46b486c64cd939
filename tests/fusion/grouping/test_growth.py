"""Programs whose code, traffic or planning could grow faster than they do."""

import re

import pytest
import torch

import triweld as tw
from benchmarks.growth import JOBS
from tests.helpers import assert_same, compiled, sample


def longest_kernel(report):
    return max(len(kernel.source) for kernel in report.kernels)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(4)
def test_the_values_are_right(name):
    function, shapes = JOBS[name].build(JOBS[name].smallest_split)
    inputs = [sample(*shape) for shape in shapes]
    if name != "layers with dropout":
        assert_same(compiled(function)(*inputs), function(*inputs))
    assert not tw.explain(function, *inputs).fallbacks


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(3)
def test_three_times_the_job_takes_no_more_than_about_three_times_the_plan(name):
    job = JOBS[name]
    small, large = (job.plan(job.smallest_split * times) for times in (1, 3))
    assert large.bytes < 4 * small.bytes and large.launches <= 4 * small.launches
    assert longest_kernel(large) < 1.5 * longest_kernel(small)


def test_assignments_that_overlap_skip_and_read_back():
    def function(buffer, rows):
        buffer = buffer.clone()
        for k in range(40):
            buffer[k * 7 % 30 : k * 7 % 30 + 3] = buffer[k % 9 : k % 9 + 3] + rows[k]
            buffer[k % 5 :: 11, 1:4] *= 0.5 if k % 13 == 0 else 1
            buffer[35 - k // 8, k % 6] += 1
        return buffer

    inputs = sample(36, 6), sample(40, 6)
    assert_same(compiled(function)(*inputs), function(*inputs))


def test_a_wide_concat_of_concats_with_symbolic_sizes_trains():
    def function(x):
        return torch.cat([torch.cat([x * k, x[:, :1], x + k], 1) for k in range(20)], 1).sin()

    x = sample(5, 3, grad=True)
    got, want = (
        (y := run(x), *torch.autograd.grad(y.sum(), x))
        for run in (compiled(function, dynamic=True), function)
    )
    assert_same(got, want, atol=1e-3)


@pytest.mark.parametrize("target", ["sm_90", "cpu"])
def test_equal_layers_with_dropout_share_their_kernels_but_not_their_draws(target):
    def distinct(count):
        function, shapes = JOBS["layers with dropout"].build(count)
        inputs = [torch.empty(shape, requires_grad=True) for shape in shapes]
        kernels = tw.explain(function, *inputs, train=True, target=target).kernels
        return len({x.c_source or re.sub(r"#.*\n|def \w+", "", x.source) for x in kernels})

    assert distinct(8) == distinct(4)
    first, second = compiled(lambda x: [torch.dropout(x, 0.5, True) for _ in "ab"])(sample(999))
    assert not torch.equal(first, second)
