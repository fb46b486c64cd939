import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, sample


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
)
def test_takes_torchs_modes(mode):
    x = sample(5)
    assert_same(torch.compile(lambda v: v.sin() + 1, backend="triweld", mode=mode)(x), x.sin() + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"options": {"falback": "error"}},
            r"unknown option 'falback'; known: .*fallback, freezing",
        ),
        ({"options": {"fallback": "never"}}, r"'never'; known: allow, error"),
        ({"mode": "fastest"}, r"'fastest'; known: .*max-autotune"),
        ({"options": {"target": "sm_9"}}, r"unknown target 'sm_9'; known: .*sm_90"),
    ],
)
def test_a_wrong_option_lists_the_right_ones(arguments, message):
    with pytest.raises(Exception, match=message) as raised:
        torch.compile(lambda v: v + 1, backend="triweld", **arguments)(sample(5))
    assert isinstance(raised.value.inner_exception, tw.TriweldError)


def test_a_fault_in_triweld_is_not_turned_into_a_fallback(monkeypatch):
    from triweld.frontend.aten.table import LOWERINGS

    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, lambda *_: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        torch.compile(lambda v: v.sin(), backend="triweld")(sample(5))


def test_cpu_scalars_reach_a_gpu_plan_as_numbers():
    x, rate = torch.empty(64, 64, device="meta"), torch.tensor(0.5, dtype=torch.float64)
    report = tw.explain(
        lambda x, rate: x * (1 - rate).sqrt() + rate.float(), x, rate, fallback="error"
    )
    assert (report.launches, report.bytes) == (1, 2 * x.nbytes)
    assert ".entry" in report.kernels[0].compile().ptx


def test_inference_mode():
    with torch.inference_mode():
        x = sample(4, 6)
        want = x.softmax(1)
        assert_same(
            torch.compile(lambda v: v.copy_(v.softmax(1)) * 2, backend="triweld")(x), want * 2
        )
        assert_same(x, want)


def test_an_update_in_a_kernel_is_seen_by_autograd():
    weight, x = sample(5, grad=True), sample(5)
    loss = (weight * x).sum()
    torch.compile(lambda v: v.add_(1), backend="triweld")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_upstream_gradients_that_are_only_flags():
    x, upstream = sample(4, grad=True), sample(4)
    run = torch.compile(torch.sin, backend="triweld")
    assert_same(torch.autograd.grad(run(x).sgn().sum(), x)[0], torch.zeros_like(x))
    assert_same(
        torch.autograd.grad(run(x), x, upstream._neg_view())[0], -upstream * x.detach().cos()
    )


def test_jagged_tensors():
    nested = torch.nested.nested_tensor([sample(2, 4), sample(3, 4)], layout=torch.jagged)
    got = torch.compile(lambda n: n.relu() * 2, backend="triweld")(nested)
    assert_same(got.values(), nested.values().relu() * 2)


def test_inputs_that_overlap_only_on_a_later_call():
    run = torch.compile(
        lambda a, b: a.add_(b.flip(0)), backend="triweld", options={"gpu_tiles": True}
    )
    run(sample(999), sample(999))
    x = sample(1000)
    want = x[1:] + x[:-1].flip(0)
    assert_same(run(x[1:], x[:-1]), want)


def test_a_step_count_on_the_cpu_is_no_fallback():
    def update(weight, gradient, step):
        step += 1
        weight.sub_(gradient / (1 - 0.9**step))

    weight, gradient = (torch.empty(64, device="meta") for _ in range(2))
    report = tw.explain(update, weight, gradient, torch.tensor(1.0), fallback="error")
    assert report.steps == report.kernels != []
