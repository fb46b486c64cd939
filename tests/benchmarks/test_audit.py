"""The search of compiled kernels for marks of slowness. `make audit` takes every model."""

import pytest
import torch

import triweld as tw
from benchmarks.audit import __main__ as audit
from benchmarks.audit.architectures import CASES


@pytest.mark.parametrize("name", ["mlp_tf32_train", "gpt2", "dinov2", "convmixer", "phi3"])
@pytest.mark.sampled(2)
def test_a_model_has_no_marks(name):
    report = audit.planned(CASES[name])
    assert report.kernels and not report.fallbacks
    assert list(audit.findings(report)) == []


@pytest.mark.parametrize(
    ("function", "shapes", "mark"),
    [
        (torch.mm, [(4096, 4097), (4097, 512)], "a few bytes at a time"),
        (torch.sum, [(1 << 24,)], "has only 1 programs"),
    ],
)
def test_a_slow_kernel_is_marked(function, shapes, mark):
    """At level 1, nothing is padded or split."""
    inputs = [torch.empty(shape, dtype=torch.half, device="meta") for shape in shapes]
    report = tw.explain(function, *inputs, level=1, gemm="triton")
    assert any(mark in found for found in audit.findings(report))
