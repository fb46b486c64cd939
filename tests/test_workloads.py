"""The benchmark's workloads: their plans at full size, and their values at small, ragged sizes."""

import pytest
import torch

import triweld as tw
from benchmarks import run, workloads
from tests.helpers import DEVICE, assert_fits_the_gpu

SMALL = {
    4096: 48,
    8192: 37,
    14336: 70,
    32000: 131,
    1024: 24,
    2048: 19,
    768: 40,
    128: 12,
    64: 10,
    32: 2,
    4: 2,
    8: 2,
}


def small(name):
    with torch.device(DEVICE):
        return workloads.build(name, lambda size: SMALL.get(size, size // 9), torch.float32)


def test_linear_gelu_is_one_pipelined_tensor_core_kernel():
    report = run.plan("linear_gelu")
    assert (report.launches, round(report.bytes / 1e6, 1)) == (1, 92.3)
    ptx = report.kernels[0].compile("sm_90").ptx
    assert "wgmma.mma_async" in ptx
    assert "cp.async.cg" in ptx
    assert_fits_the_gpu(report)


def test_softmax_is_one_kernel_with_128_bit_loads():
    report = run.plan("softmax")
    assert (report.launches, round(report.bytes / 1e6, 1)) == (1, 134.2)
    assert "ld.global.v4.b32" in report.kernels[0].compile("sm_90").ptx
    assert_fits_the_gpu(report)


@pytest.mark.parametrize("name", workloads.NAMES)
def test_values_and_gradients_match_eager(name):
    workload = small(name)
    options = {"fallback": "error", "gpu_tiles": True}
    got, want = run.stepper(workload, tw.backend, options=options)(), run.stepper(workload, None)()
    assert run.relative_error(got, want) < 1e-4


def test_wrong_values_are_never_timed(monkeypatch):
    def doubling(module, inputs):
        return lambda *args: [y * 2 for y in module(*args)]

    monkeypatch.setattr(run, "BACKENDS", {"eager": None, "triweld": tw.backend})
    assert run.measure(small("rms_norm_train"), lambda step: len(step())) == {
        "eager": 3,
        "triweld": 3,
    }
    monkeypatch.setitem(run.BACKENDS, "doubling", doubling)
    with pytest.raises(ArithmeticError, match="doubling differs from eager"):
        run.measure(small("softmax"), lambda step: 0)


def test_without_a_gpu_it_says_that_nothing_was_timed(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run.main(["softmax"]) == 0
    printed = capsys.readouterr().out
    assert "nothing was timed" in printed
    assert "| softmax | 1 | 134.2 | 0 |" in printed
