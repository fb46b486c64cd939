"""An infinite weight reaches only the pixels that its tap touches, and never the padding."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, assert_same, compiled, sample

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU multiplies by the padding")

# The channels, the groups, the window, and the keywords.
FORMS = {
    "strided": (32, 1, 3, {"stride": 2, "padding": 0}),
    "padded": (20, 1, 3, {"stride": 1, "padding": 1}),
    "dilated groups": (32, 2, 2, {"stride": 2, "padding": 1, "dilation": 3}),
    "few channels": (3, 1, 5, {"stride": 3, "padding": 2}),
    "depthwise": (6, 6, 3, {"stride": 2, "padding": 1}),
    "wide depthwise": (4, 4, 5, {"stride": 1, "padding": 2}),
}


def tap_by_tap(x, w, groups, stride, padding, dilation=1):
    """A convolution that multiplies only the pixels that exist."""
    y = F.conv2d(x.detach(), w.detach(), None, stride, padding, dilation, groups).zero_()
    for i, j, a, b in itertools.product(*map(range, (*y.shape[2:], *w.shape[2:]))):
        row, column = (k * stride + tap * dilation - padding for k, tap in ((i, a), (j, b)))
        if row in range(x.size(2)) and column in range(x.size(3)):
            pixel = x[:, :, row, column].unflatten(1, (groups, 1, -1))
            y[:, :, i, j] += (pixel * w[:, :, a, b].unflatten(0, (groups, -1))).sum(3).flatten(1)
    return y


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled(7)
def test_in_a_convolution_and_its_inputs_gradient(name, engine):
    channels, groups, window, keywords = FORMS[name]
    x = sample(2, channels, 7, 5, grad=True)
    w = sample(channels, channels // groups, window, window) / 8
    w[1, 0, 0, 0], w[-1, -1, -1, 1] = torch.inf, -torch.inf
    run = compiled(lambda x, w: F.conv2d(x, w, groups=groups, **keywords), convolution="triton")
    results = run(x, w), tap_by_tap(x, w, groups, **keywords)
    upstream = torch.randn_like(results[0])
    assert_same(*([y, *torch.autograd.grad(y, x, upstream)] for y in results))


@pytest.mark.parametrize("groups", [1, 16])
def test_an_infinite_gradient_reaches_only_the_weights_that_made_its_pixel(groups, native):
    (x, upstream), w = sample(2, 2, 16, 4, 4), sample(16, 16 // groups, 3, 3, grad=True)
    upstream[1, 3, 0, 0] = torch.inf
    run = compiled(lambda x, w: F.conv2d(x, w, padding=1, groups=groups), convolution="triton")
    results = run(x, w), tap_by_tap(x, w, groups, 1, 1)
    assert_same(*(torch.autograd.grad(y, w, upstream) for y in results))
