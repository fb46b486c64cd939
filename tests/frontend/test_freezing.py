"""The option `freezing`: work on weights is done once, and again when they change."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.runtime import setup


class Scaled(nn.Module):
    """It has work on a parameter and on a buffer, and none on its bias."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(sample(32, 16)), nn.Parameter(sample(32))
        self.register_buffer("gain", sample(16))

    def forward(self, x):
        return x @ (self.weight * self.gain.exp()).T + self.bias


@pytest.fixture
def setups(monkeypatch, native):
    """For each run of a setup, a weak reference to its first result."""
    runs = []

    class Noted(setup.Kept):
        def __init__(self, tensors, device):
            super().__init__(tensors, device)
            runs.append(weakref.ref(tensors[0]))

    monkeypatch.setattr(setup, "Kept", Noted)
    with torch.no_grad():
        yield runs


def replace_the_data(model):
    for _ in range(2):  # the second may get the first address again
        model.weight.data = model.weight.data + 1


CHANGES = [
    lambda model: model.weight.mul_(2),
    lambda model: model.gain[3:].neg_(),
    lambda model: model.load_state_dict(Scaled().state_dict()),
    lambda model: setattr(model, "weight", nn.Parameter(model.weight.data.mul_(2))),
    lambda model: setattr(model, "gain", sample(16)),
    replace_the_data,
]


def test_work_on_weights_is_done_once_for_each_change(setups):
    model, x = Scaled(), sample(4, 16)
    run = compiled(model, freezing=True)
    for count, change in enumerate([lambda model: None, *CHANGES], 1):
        change(model)
        for _ in range(2):
            assert_same(run(x), model(x))
            model.bias.data.add_(1)
            model.bias.add_(1)
        assert len(setups) == count
    assert [kept() is not None for kept in setups] == [False] * len(CHANGES) + [True]


def test_without_freezing_any_change_is_seen(setups):
    model, x = Scaled(), sample(4, 16)
    (run := compiled(model))(x)
    model.weight.data.mul_(2)
    assert_same(run(x), model(x))
    assert not setups


def test_instances_that_share_a_graph_each_keep_their_work_while_they_live(setups):
    models, x = [Scaled(), Scaled()], sample(4, 16)
    run = compiled(lambda model, x: model(x), freezing=True)
    run(copy.deepcopy(models[0]), x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for k in (0, 1, 0, 1):
            assert_same(run(models[k], x), models[k](x))
    weight = weakref.ref(models.pop().weight)
    gc.collect()
    assert weight() is None
    assert [kept() is not None for kept in setups] == [False, True, False]


def test_graphs_for_other_sizes_share_the_work(setups):
    run = compiled(model := Scaled(), dynamic=None, freezing=True)
    for rows in (4, 9, 70):
        assert_same(run(x := sample(rows, 16)), model(x))
    assert len(setups) == 1


def test_a_graph_with_a_backward_is_not_frozen(setups):
    model, x = Scaled(), sample(4, 16)
    run = compiled(model, freezing=True)
    with torch.enable_grad():
        got, want = (torch.autograd.grad(f(x).square().sum(), model.weight) for f in (run, model))
    assert_same(got, want, atol=1e-3)
    assert not setups


@pytest.mark.parametrize("has_a_break", [False, True])
def test_a_buffer_that_the_model_writes_is_followed(setups, has_a_break):
    class Counting(Scaled):
        def forward(self, x):
            self.gain.add_(0.25)
            if has_a_break:
                torch._dynamo.graph_break()
            return super().forward(x)

    with torch.inference_mode():  # so that no write is counted
        model, x = Counting(), sample(4, 16)
        run, eager = compiled(model, fullgraph=False, freezing=True), copy.deepcopy(model)
        for _ in range(3):
            assert_same(run(x), eager(x))


def test_a_result_that_only_the_weights_decide_is_the_callers_own(setups):
    model = Scaled()
    run = compiled(lambda: model.weight.exp(), freezing=True)
    run().zero_()
    assert_same(run(), model.weight.exp())


def test_weights_are_cast_once_under_autocast():
    model, x = nn.Linear(64, 64, device="meta"), torch.empty(8, 64)
    model.to_empty(device=DEVICE)

    def cast(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return model(x)

    plain, frozen = (tw.explain(cast, x.to(DEVICE), freezing=on) for on in (False, True))
    assert frozen.setup and not plain.setup
    assert frozen.bytes < 0.6 * plain.bytes


def test_quantised_weights_stay_narrow():
    codes = nn.Parameter(torch.empty(4096, 2048, dtype=torch.uint8, device="meta"), False)
    scales = nn.Parameter(torch.empty(4096, 1, dtype=torch.bfloat16, device="meta"))

    def linear(x):
        fields = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        return x @ ((fields.to(x.dtype) - 8) * scales).T

    report = tw.explain(linear, scales.new_empty(16, 4096), freezing=True)
    assert not report.setup
    assert report.bytes < 1.1 * codes.nbytes
