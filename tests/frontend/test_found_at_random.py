"""What random programs have found, each with its right value."""

import pytest
import torch

from tests.helpers import assert_same, compiled, sample


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_lays_its_result_out_by_the_indices_too(dynamic):
    def function(x, index):
        return x[0, 0][index], x[:, index], x[index, :, index], x.mT[index, index], x[..., index]

    x, index = sample(3, 4, 5), (sample(7, 2, dtype=torch.int64) % 3).T
    got, want = compiled(function, dynamic)(x, index), function(x, index)
    assert_same(got, want, check_stride=True)


@pytest.mark.parametrize("fuse", [False, True])
def test_an_input_is_written_by_a_kernel_that_reads_none_of_it(fuse):
    def function(x, new):
        x[::2] = new * 2

    x, new = sample(1, 3), sample(1, 3)
    compiled(function, fuse=fuse)(x, new)
    assert_same(x, new * 2)
