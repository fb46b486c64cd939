"""A call that is like an earlier one takes only a generated guard, and no other call passes it."""

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same
from triweld.compiler.executable import Executable


@pytest.fixture
def look_ups(native, monkeypatch):
    found, look_up = [], Executable._look_up
    monkeypatch.setattr(Executable, "_look_up", lambda *call: found.append(1) or look_up(*call))
    return found


def warmed(*inputs):
    run = tw.compile(tw.parse("x: f32[n, 4]; y: f32[n, 4]; return subtract(exp(x), y)"))
    run(*inputs), run(*inputs)
    return run


def test_like_calls_need_no_look_up(look_ups):
    x, row = torch.randn(4, 4), torch.randn(1, 4)
    run = warmed(x, x)
    with torch.inference_mode():
        x, row = x + 0, row + 0
        run(x, x), run(row, row), run(row, row)
        look_ups.clear()
        for like in (x + 1, row + 1, x + 2, torch.randn(1, 12)[:, :4]):
            assert_same(run(like, like), like.exp() - like)
    assert not look_ups


@pytest.mark.parametrize(
    "other",
    [torch.clone, torch.t, lambda x: torch.randn(17)[1:].view(4, 4)],
    ids=["untied", "transposed", "misaligned"],
)
def test_an_unlike_call_is_looked_up(look_ups, other):
    x = torch.randn(4, 4)
    run, y = warmed(x, x), other(x + 1)
    pair = (x, y) if other is torch.clone else (y, y)
    look_ups.clear()
    assert_same(run(*pair), pair[0].exp() - y)
    assert look_ups


def test_a_tensor_whose_storage_was_freed_reaches_no_kernel(native):
    x, y = torch.randn(4, 4), torch.randn(4, 4)
    run = warmed(x, y)
    y.untyped_storage().resize_(0)
    with pytest.raises(tw.TriweldError, match="has no memory"):
        run(x, y)
