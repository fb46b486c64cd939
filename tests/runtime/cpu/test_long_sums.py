"""The rounding error of a sum does not grow with its length. Equal terms make it grow fastest."""

import pytest
import torch

from tests.helpers import assert_same, compiled

SUMS = {
    "everything": ((3_000_001,), lambda x: x.mean()),
    "rows in the cache": ((16, 60_001), lambda x: x.sum(1)),
    "long rows": ((16, 300_001), lambda x: x.sum(1)),
    "columns in one tile": ((8001, 64), lambda x: x.sum(0)),
    "many columns": ((2001, 3000), lambda x: x.sum(0)),
    "channels last": ((16, 224, 224, 3), lambda x: x.mean((0, 1, 2))),
    "rows with gaps": ((16, 3, 100, 100), lambda x: x[..., 1:].mean((0, 2, 3))),
    "columns beside rows": ((50_001, 64), lambda x: (x * x.sum(1, keepdim=True)).sum(0)),
    "a scan in parts": ((3_000_001,), lambda x: x.cumsum(0)),
    "a scan of columns": ((2001, 2048), lambda x: x.cumsum(0)),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_errs_by_a_few_units(name):
    shape, function = SUMS[name]
    x = torch.full(shape, 0.1)
    assert_same(compiled(function)(x), function(x.double()).float(), rtol=1e-6, atol=0)


def test_infinities_and_symbolic_lengths_pass_through_the_stretches():
    run = compiled(lambda x: (x.sum(0), x.sum(1)), dynamic=True)
    for rows, columns in (4100, 300), (9, 200_003), (70, 1025):
        x = torch.randn(rows, columns)
        x[3, 5], x[7, 5], x[-1, -1] = torch.inf, -torch.inf, torch.inf
        assert_same(run(x), (x.sum(0), x.sum(1)), atol=1e-3)
