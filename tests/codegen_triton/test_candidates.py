"""The candidate configs of kernels that are bound by memory. Timing may pick any of them."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from tests.ptx.engine import simulating
from triweld.fusion.schedule.scheduler import Scheduler

MOST_CANDIDATES = 8


def rows_and_columns(x):
    y = x * x.sum(1, keepdim=True)
    return y, y.sum(0)


def depthwise(x, weight):
    return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=2, groups=24)


def scatter(x, updates):
    return x.index_add(0, torch.arange(len(updates), device=x.device) * 7 % len(x), updates)


CASES = {
    "pointwise": (lambda x, y: x * y + 1, [(33, 301), (301,)]),
    "transpose": (lambda x, y: x + y.T, [(70, 130), (130, 70)]),
    "scatter": (scatter, [(50, 33), (90, 33)]),
    "short rows": (lambda x: x.softmax(1), [(301, 37)]),
    "long rows": (lambda x: F.layer_norm(x, (9001,)), [(3, 9001)]),
    "columns": (lambda x: x.logsumexp(0), [(130, 75)]),
    "rows and columns": (rows_and_columns, [(70, 50)]),
    "scan": (lambda x: (x / 50).cumsum(1), [(3, 2500)]),
    "window sum": (depthwise, [(2, 9, 11, 24), (24, 1, 5, 5)]),
}


@pytest.fixture
def offered(monkeypatch):
    """Each list of candidates that a scheduler gives."""
    lists, configs = [], Scheduler.configs
    monkeypatch.setattr(Scheduler, "configs", lambda self: lists.append(x := configs(self)) or x)
    return lists


@pytest.mark.parametrize("target", ["sm_90", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_has_a_few_that_print_differently(name, target, offered):
    function, shapes = CASES[name]
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    tw.explain(function, *inputs, target=target, convolution="triton")
    assert 2 <= max(map(len, offered)) <= MOST_CANDIDATES
    assert all(len(set(map(str, each))) == len(each) for each in offered)


def test_a_row_is_offered_both_resident_and_looped(offered):
    for length in (4096, 20_000):
        tw.explain(lambda x: x.softmax(1), torch.empty(4096, length, device="meta"), target="sm_90")
        assert {config.blocks["r"] >= length for config in offered[-1][:3]} == {True, False}


@pytest.mark.parametrize(
    ("name", "rank", "chip"),
    [*itertools.product(CASES, range(1, MOST_CANDIDATES), ("gpu", "cpu"))],
)
@pytest.mark.sampled(10)
@pytest.mark.usefixtures("native")
def test_each_gives_the_same_values(name, rank, chip, monkeypatch):
    configs = Scheduler.configs
    monkeypatch.setattr(Scheduler, "configs", lambda self: [(x := configs(self))[rank % len(x)]])
    function, shapes = CASES[name]
    inputs = [sample(*shape).to(DEVICE if chip == "gpu" else "cpu") for shape in shapes]
    with simulating() if chip == "gpu" else contextlib.nullcontext():
        got = compiled(function, convolution="triton")(*inputs)
    assert_same(got, function(*inputs), rtol=1e-4, atol=1e-4)
