"""A plan shows what would run on its target, whatever device its tensors are on."""

import pytest
import torch
from torch import nn

import triweld as tw


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.complex64])
def test_a_view_is_no_launch(dtype):
    x = torch.empty(8, 8, dtype=dtype, device="meta")
    report = tw.explain(lambda x: x.t()[2:].t().view(torch.uint8) + 1, x, fallback="error")
    assert [step.kind for step in report.steps] == ["pointwise"]


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_plan_for_a_gpu_names_no_cpu_operator(device):
    with torch.device(device):
        x, lstm = torch.zeros(2, 2, 64, 16, requires_grad=True), nn.LSTM(16, 16)
    attend = lambda x: nn.functional.scaled_dot_product_attention(x, x, x)  # noqa: E731
    reports = (
        tw.explain(attend, x, train=True, target="sm_90"),
        tw.explain(lstm, x[0, :, :2], target="sm_90"),
    )
    assert len(reports[0].library_calls) == 2
    for shown in (str(each) + each._repr_html_() for each in reports):
        assert "for_cpu" not in shown and "mkldnn" not in shown


@pytest.mark.parametrize("foreach", [False, True])
def test_a_fresh_optimizer_on_meta_tensors_has_the_plan_of_a_real_one(foreach):
    def plan(device):
        weights = [nn.Parameter(torch.zeros(size, device=device)) for size in (64, 300)]
        for each in weights:
            each.grad = torch.zeros_like(each)
        report = tw.explain((optimizer := torch.optim.AdamW(weights, foreach=foreach)).step)
        assert not optimizer.param_groups[0]["capturable"]
        return [(step.name, step.bytes) for step in report.steps], report.advice

    assert plan("meta") == plan("cpu")


def test_a_reason_comes_with_what_to_do_about_it():
    x = torch.empty(64, 64, device="meta")
    report = tw.explain(lambda x: x.exp().sin(), x, fuse=False)
    assert report.advice == {"fusion is turned off": "leave out fuse=False"}
    assert "leave out fuse=False" in str(report) and "leave out fuse=False" in report._repr_html_()
