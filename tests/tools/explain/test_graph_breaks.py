"""Reports and assertions see what Dynamo leaves in eager."""

import pytest
import torch

import triweld as tw
from tests.helpers import sample
from tests.pages import Page


def with_a_harmless_break(x):
    y = x.sin()
    if y.sum() > 1e9:
        return y
    return y.cos()


@torch.compiler.disable
def left_in_eager(x):
    return x.tanh()


def with_eager_work(x):
    return left_in_eager(x.sin()).cos()


def test_a_break_alone_is_shown_and_fails_nothing():
    report = tw.testing.assert_plan(with_a_harmless_break, sample(8), max_launches=2)
    (found,) = report.graph_breaks
    assert "branching" in found.reason and found.line.code == "if y.sum() > 1e9:"
    for form in (" ".join(str(report).split()), Page(report._repr_html_()).text):
        assert "1 graph break" in form and str(found.line) in form and "branching" in form
    tw.testing.assert_matches(with_a_harmless_break, sample(8), options={"fallback": "error"})


def test_work_between_graphs_is_a_fallback_in_its_place():
    report = tw.explain(with_eager_work, sample(8))
    assert [step.kind for step in report.steps] == ["pointwise", "fallback", "pointwise"]
    assert report.fallbacks == ["aten.tanh.default"] and report.steps[1].bytes == 64
    assert report.steps[1].source_lines[0].code == "return x.tanh()"
    with pytest.raises(AssertionError, match=r"aten\.tanh\.default falls back"):
        tw.testing.assert_plan(report)
    tw.testing.assert_plan(report, allow_fallbacks=["aten.tanh.default"])


@pytest.mark.parametrize(
    "refuse",
    [
        lambda *call: tw.explain(*call, fallback="error"),
        lambda *call: tw.testing.assert_matches(*call, options={"fallback": "error"}),
    ],
    ids=["explain", "assert_matches"],
)
def test_it_is_an_error_where_fallbacks_are(refuse):
    with pytest.raises(tw.TriweldError, match=r"Dynamo leaves aten\.tanh\.default at test_"):
        refuse(with_eager_work, sample(8))


def test_an_lstm_does_not_pass_for_compiled():
    lstm, x = torch.nn.LSTM(8, 16), torch.randn(6, 2, 8)
    with pytest.raises(AssertionError, match=r"(?s)falls back to eager.*graph break"):
        tw.testing.assert_plan(lstm, x)


def test_a_graph_counts_each_time_that_it_is_called():
    def layer(x):
        return x.sin() * 2

    @torch.compiler.disable(recursive=False)
    def layers(x):
        for _ in range(5):
            x = layer(x)
        return x

    assert tw.explain(layers, sample(8)).launches == 5
    report = tw.explain(layers, sample(8, grad=True) * 2, train=True)
    assert (report.launches, len(report.programs), report.fallbacks) == (10, 2, [])


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.history, self.table = torch.nn.Parameter(torch.ones(4)), [], None
        for name in ("replaced", "updated", "updated_in_eager"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        y = x.mul_(2) * self.weight + self.table
        self.replaced = self.replaced + y.detach()
        self.updated.add_(y)
        self.history.append(y)
        torch.compiler.disable(self.updated_in_eager.copy_)(y.detach())
        return y.exp()


@pytest.mark.parametrize("is_in_a_closure", [False, True])
def test_explaining_leaves_no_stand_in_behind(is_in_a_closure):
    model, leaf = Stateful(), torch.ones(4, requires_grad=True)
    x = leaf * 3
    tw.explain((lambda x: model(x)) if is_in_a_closure else model, x, train=True)
    assert (model.history, model.table, x.tolist()) == ([], None, [3] * 4)
    assert [(y.tolist(), y.grad_fn) for y in model.buffers()] == [([1] * 4, None)] * 3
    assert torch.autograd.grad(x.sum(), leaf)[0].tolist() == [3] * 4


def test_a_lazy_module_that_was_explained_keeps_its_new_weights():
    model, x = torch.nn.Sequential(torch.nn.LazyLinear(64)), torch.ones(2, 4)
    tw.explain(model, x)
    assert 0.2 < model[0].weight.std() < 0.4 and model(x).shape == (2, 64)
