"""Values that ordinary samples do not reach: infinities beside padding, NaNs and exact steps."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, assert_same, compiled, sample


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.sampled(5)
def test_grid_sample_spreads_no_pixel_over_its_padding(mode, padding, align_corners, native):
    def function(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners)

    x, grid = sample(2, 3, 5, 6), sample(2, 6, 7, 2) * 1.5
    x[0, 0, 0, 0] = torch.nan
    assert_same(compiled(function)(x, grid), function(x, grid))


def test_the_last_nan_in_a_window_wins_max_pooling(engine):
    def function(x):
        return *F.max_pool2d(x, 3, 2, 1, return_indices=True), *F.adaptive_max_pool2d(x, 3, True)

    x = sample(2, 3, 8, 7).round()
    x[x.abs() > 1] = torch.nan
    assert_same(compiled(function)(x), function(x))


def test_an_integer_linspace_lands_on_eagers_side_of_whole_numbers(native):
    def function():
        spans = [(-26, 22, 16), (23, -39, 45), (26, -48, 27), (-37, 5, 31)]
        return [torch.linspace(*span, dtype=torch.int64, device=DEVICE) for span in spans]

    assert_same(compiled(function)(), function())
