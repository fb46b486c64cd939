"""Dense tensors past 2**31 elements, with every instance run and every element compared.

Under the interpreter that takes minutes, so only `make test-large` collects this file.
"""

import pytest
import torch

import triweld as tw
from tests.codegen_triton.test_large import COLUMNS, ROWS, program_of, weights
from tests.helpers import DEVICE

BAND = 2000  # rows that eager takes at a time


@pytest.fixture(autouse=True)
def _unchecked():
    """The checked mode's shadows of so much memory would take far longer than the kernels."""
    with tw.checked(False):
        yield


def drawn(dtype):
    generator = torch.Generator(DEVICE).manual_seed(0)
    x = torch.empty(ROWS, COLUMNS, dtype=dtype, device=DEVICE)
    return x.random_(0, 4 if dtype.is_floating_point else 256, generator=generator)


def product(band):
    w = (torch.arange(COLUMNS * 16, device=DEVICE) % 5 - 2).view(COLUMNS, 16)
    return (band.float() @ w.float()).half()


@pytest.mark.parametrize(
    ("rows", "dtype", "function", "eager"),
    [
        (ROWS, torch.uint8, lambda b, x: b.flip(x, 1) + 1, lambda x: x.flip(1) + 1),
        (
            "rows",
            torch.uint8,
            lambda b, x: x - b.reduce_max(x, 1, True),
            lambda x: x - x.amax(1, True),
        ),
        (ROWS, torch.uint8, lambda b, x: b.reduce_sum(x, 1), lambda x: x.sum(1)),
        ("rows", torch.float16, lambda b, x: x @ weights(b, COLUMNS, 16), product),
    ],
    ids=["pointwise", "rows", "row sums", "matmul"],
)
def test_each_row(rows, dtype, function, eager):
    x = drawn(dtype)
    got = tw.compile(program_of(function, (rows, COLUMNS), dtype))(x)
    for ours, band in zip(got.split(BAND), x.split(BAND), strict=True):
        assert torch.equal(ours, eager(band))


@pytest.mark.parametrize(("rows", "axes"), [("rows", [0]), (ROWS, [0, 1])])
def test_sums_over_all_the_rows(rows, axes):
    x = drawn(torch.uint8)
    got = tw.compile(program_of(lambda b, x: b.reduce_sum(x, axes), (rows, COLUMNS), x.dtype))(x)
    assert torch.equal(got, sum(band.sum(axes) for band in x.split(BAND)))
