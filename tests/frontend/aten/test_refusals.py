"""What eager refuses on a CPU is an error, and lanes that are only padding raise none."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, INTEGERS, assert_same, compiled, sample

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="an assertion ends a CUDA context")

INDEXED = {
    "index_add": lambda x, at: x.index_add(1, at, x[:, :2], alpha=3),
    "index_add_": lambda x, at: x.clone().index_add_(-2, at, x[:2]),
    "index_copy": lambda x, at: x.index_copy(0, at, x[:2] * 2),
    "index_select": lambda x, at: x.index_select(0, at),
    "gather": lambda x, at: x[0].gather(0, at),
    "scatter": lambda x, at: x[0].scatter(0, at, x[1]),
    "embedding": lambda x, at: F.embedding(at, x),
    "nll_loss": lambda x, at: F.nll_loss(x[:2], at),
    "max_unpool": lambda x, at: F.max_unpool1d(x[None, :2, :2], at.expand(1, 2, 2).flip(1), 2),
}
DIVISIONS = {
    "floor": lambda a, b: a // b,
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


@pytest.mark.parametrize("name", INDEXED)
def test_a_negative_index_is_refused(name, native):
    run, x, good = compiled(INDEXED[name]), sample(3, 4), torch.tensor([2, 0])
    assert_same(run(x, good), INDEXED[name](x, good))
    with pytest.raises(tw.TriweldError, match="out of range"):
        run(x, torch.tensor([0, -1]))


def test_index_fill_counts_a_negative_index_from_the_end():
    x, at = sample(3, 4), torch.tensor([-1, 1])
    assert_same(compiled(lambda x, at: x.index_fill(1, at, 2.5))(x, at), x.index_fill(1, at, 2.5))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.sampled(8)
def test_an_integer_division_by_zero_is_refused(name, dtype, engine):
    def with_padding(a, b):
        y = DIVISIONS[name](a, b)
        return F.pad(y, (2, 3)), torch.cat([a, y]), y.sum(1), y[:, a[0].long() % 37]

    run, a, b = compiled(with_padding), sample(3, 37, dtype=dtype), sample(3, 37, dtype=dtype) | 1
    assert_same(run(a, b), with_padding(a, b))
    b[2, 36] = 0
    with pytest.raises(tw.TriweldError, match="division by zero"):
        run(a, b)


@pytest.mark.parametrize("result", ["x", "fill_constant(shape=(3,), value=7, dtype=i64)"])
def test_a_constant_divisor_of_zero_is_refused(result, engine):
    with pytest.raises(tw.TriweldError, match="division by zero"):
        program = tw.parse(f"x: i64[3]; return floor_divide({result}, 0)")
        tw.compile(program)(torch.ones(3, dtype=torch.int64))
