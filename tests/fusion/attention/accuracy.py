"""Attention with its backward is one op, which may err twice as much as eager against fp64."""

import torch


def with_gradients(function, inputs, dtype=None):
    leaves = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]
    y = function(*leaves)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return y, *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], upstream)


def assert_errs_like_eager(compiled, function, inputs, exact=None):
    """`exact` stands in for a function that names its dtypes."""
    got, eager = (with_gradients(each, inputs) for each in (compiled, function))
    for ours, theirs, true in zip(
        got, eager, with_gradients(exact or function, inputs, torch.float64), strict=True
    ):
        assert ours.dtype == theirs.dtype
        assert (ours - true).norm() <= 2 * (theirs - true).norm()
