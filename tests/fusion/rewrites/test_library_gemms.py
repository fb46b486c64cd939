"""The option `gemm`."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from benchmarks.workloads import models
from tests.helpers import assert_same, compiled, sample
from triweld.fusion.targets.gpu import DEFAULT_TARGET


def planned(function, *shapes, **options):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return tw.explain(function, *inputs, **{"target": "sm_90"} | options).steps


LARGE = (8192, 4096), (4096, 4096), (4096,)


def test_a_large_gemm_with_nothing_to_fuse_goes_to_cublas():
    (step,) = planned(F.linear, *LARGE)
    assert (step.name, step.kind) == ("cublas", "library")
    assert "this GEMM is large, fusion saves no launch" in step.choice
    assert [step.kind for step in planned(F.linear, *LARGE, gemm="triton")] == ["matmul"]


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (models.linear_gelu, LARGE, "what is fused here would take more launches"),
        (F.linear, [(512, 512), (512, 512)], "cuBLAS saves little"),
    ],
)
def test_one_that_is_fused_or_small_stays_and_says_why(function, shapes, reason):
    (step,) = planned(function, *shapes)
    assert step.kind == "matmul" and reason in step.choice


def test_a_chip_on_which_the_kernels_were_measured_faster_keeps_them():
    chip = dataclasses.replace(DEFAULT_TARGET, library_speedups=(0.98, 0.98))
    assert [step.kind for step in planned(F.linear, *LARGE, target=chip)] == ["matmul"]


def test_the_library_on_request_trains_as_eager_does(engine):
    model, x = models.small_mlp().to(sample().device), sample(3, 19, 64, grad=True)
    report = tw.explain(model, x, train=True, gemm="library")
    assert "matmul" not in [step.kind for step in report.steps]
    assert report.library_calls == ["cublas"] * 12
    got, want = (
        (y := run(x), *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]))
        for run in (compiled(model, gemm="library"), model)
    )
    assert_same(got, want)


def test_an_unknown_choice_is_refused():
    with pytest.raises(tw.TriweldError, match="value for gemm: 'cublas'"):
        planned(F.linear, *LARGE, gemm="cublas")
