"""A GEMM of values that were widened from 16 bits multiplies the narrow ones on a GPU."""

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, compiled

BF16, FP16 = torch.bfloat16, torch.float16


def is_in_fp32(function, *dtypes, **options):
    inputs = [torch.empty(64, 64, dtype=x, device="meta", requires_grad=True) for x in dtypes]
    report = tw.explain(function, *inputs, gemm="triton", **{"target": "sm_90"} | options)
    assert "tl.dot" in report.source
    return "input_precision" in report.source


def through_views(x, y):
    wide = y.float() * 0.25 if y.dtype == FP16 else y.float()
    return x.float().view(2, 32, 64)[:, 1:] @ wide.mT


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_through_views_and_powers_of_two(dtype, simulated):
    assert not is_in_fp32(through_views, dtype, dtype)
    x, y = ((torch.randn(64, 64) * 200).to(dtype) for _ in "xy")  # the sums outgrow fp16
    assert_same(compiled(through_views)(x, y), through_views(x, y), atol=0.05)


@pytest.mark.parametrize(
    ("function", "dtypes", "options"),
    [
        (lambda x, y: (x.float() * 0.3) @ y.float(), (BF16, BF16), {}),
        (lambda x, y: (x.float() * 0.25) @ y.float(), (BF16, BF16), {}),
        (lambda x, y: x.float() @ y.float(), (BF16, FP16), {}),
        (lambda x, y: x.float() @ y, (BF16, torch.float32), {}),
        (through_views, (BF16, BF16), {"target": "cpu"}),
    ],
    ids=[
        "rounded in fp32",
        "the unscaled sum could overflow",
        "two dtypes",
        "truly fp32",
        "on a CPU",
    ],
)
def test_what_stays_in_fp32(function, dtypes, options):
    assert is_in_fp32(function, *dtypes, **options)


def test_a_backward_is_given_the_narrow_values():
    def layer(x, w):
        return (x.sin().float() @ w.float()).to(x.dtype)

    assert not is_in_fp32(layer, BF16, BF16, train=True)
    leaves = [torch.randn(24, 24).bfloat16().requires_grad_() for _ in "xw"]
    got, want = (
        (y := run(*leaves), *torch.autograd.grad(y, leaves, torch.ones_like(y)))
        for run in (compiled(layer, target="sm_90"), layer)
    )
    assert_same(got, want)


@pytest.mark.parametrize(("depth", "by_blocks"), [(256, False), (520, True)])
def test_a_deep_sum_is_added_outside_the_tensor_cores(depth, by_blocks, simulated):
    """They truncate, and over many terms of one sign that would add up."""
    x, y = (torch.rand(shape).bfloat16() for shape in [(64, depth), (depth, 64)])

    def product(x, y):
        return x.float() @ y.float()

    kernel = tw.explain(product, x, y, target="sm_90").kernels[0]
    assert ("tl.fma(tl.dot(" in kernel.source, "mma" in kernel.compile().ptx) == (by_blocks, True)
    assert_same(compiled(product)(x, y), product(x, y))
