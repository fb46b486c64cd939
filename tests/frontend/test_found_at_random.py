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
