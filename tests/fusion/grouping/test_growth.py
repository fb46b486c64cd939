"""Programs whose code, traffic or planning could grow faster than they do."""

import re

import pytest
import torch

import triweld as tw
from benchmarks.growth import JOBS
from tests.helpers import assert_same, compiled, sample
from triweld.runtime.interpreter.checking import checked


def longest_kernel(report):
    return max(len(kernel.source) for kernel in report.kernels)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(4)
def test_the_values_are_right(name):
    function, shapes = JOBS[name].build(JOBS[name].smallest_split)
    inputs = [sample(*shape) for shape in shapes]
    if name != "layers with dropout":
        twins = [x.clone() for x in inputs]
        assert_same((compiled(function)(*inputs), inputs), (function(*twins), twins))
    assert not tw.explain(function, *inputs).fallbacks


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(3)
def test_three_times_the_job_takes_no_more_than_about_three_times_the_plan(name):
    job = JOBS[name]
    small, large = (job.plan(job.smallest_split * times) for times in (1, 3))
    assert large.bytes < 4 * small.bytes and large.launches <= 4 * small.launches
    assert longest_kernel(large) < 1.5 * longest_kernel(small)


def chain_of(step, count, dtype="float32", size=1 << 20):
    b = tw.NetBuilder()
    y = x = b.create_input(dtype, (size,))
    for _ in range(count):
        y = step(b, y, x)
    return b.build(y)


@pytest.mark.parametrize(
    ("step", "dtype", "inlined"),
    [
        (lambda b, y, x: b.sin(y) * 0.9 + x, "float32", "sin_f32("),
        (lambda b, y, x: b.tanh(y) + x, "float64", "SLEEF("),
        (lambda b, y, x: (y + 1000) % (x | 1), "int32", "remainder_i32("),
    ],
)
def test_a_long_chain_inlines_no_more_functions_than_a_short_one(step, dtype, inlined):
    def count(length):
        (kernel,) = tw.explain(chain_of(step, length, dtype), target="cpu").kernels
        return kernel.c_source.count(inlined)

    assert 0 < count(60) == count(20)
    program, x = chain_of(step, 20, dtype, 99), sample(99, dtype=getattr(torch, dtype))
    with checked(False):
        assert_same(tw.compile(program)(x), tw.evaluate(program, x), atol=1e-4)


def test_a_gpus_thread_takes_fewer_elements_of_a_long_chain():
    def calls_in_a_program(length):
        (kernel,) = tw.explain(chain_of(lambda b, y, x: b.sin(y) + x, length)).kernels
        return length * kernel.config["X_BLOCK"]

    assert calls_in_a_program(128) == calls_in_a_program(32) > calls_in_a_program(16)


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
