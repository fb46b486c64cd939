"""The benchmark's workloads: their plans at full size, and their values at small, ragged sizes."""

import pytest
import torch

import triweld as tw
from benchmarks import run, workloads
from tests.helpers import DEVICE, assert_fits_the_gpu
from triweld.runtime.interpreter import InterpretedKernel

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


@pytest.mark.parametrize("name", [name for name in workloads.NAMES if "attention" not in name])
def test_the_plan_meets_its_goal_and_fits_the_chip(name):
    report = run.plan(name)
    assert run.meets_goal(name, report)
    assert all(step.reasons for step in report.steps[1:])
    assert report.peak_bytes <= run.eager_peak(name)
    assert_fits_the_gpu(report)
    for kernel in report.kernels:
        is_product = kernel.kind == "matmul"
        if kernel.bytes > 10e6:
            assert kernel.programs >= report.target.multiprocessors * (3 / 4 if is_product else 2)
        if is_product:
            ptx = kernel.compile().ptx
            assert "cp.async.cg" in ptx
            assert (
                "shfl.sync.bfly"
                not in ptx[ptx.index("wgmma.mma_async") : ptx.rindex("wgmma.mma_async")]
            )


@pytest.mark.parametrize("name", workloads.NAMES)
def test_values_and_gradients_match_eager(name):
    workload = small(name)
    options = {"fallback": "error", "gpu_tiles": True}
    got, want = run.stepper(workload, tw.backend, options=options)(), run.stepper(workload, None)()
    assert run.relative_error(got, want) < 1e-4
    # The rules that meet the goal fire at these sizes too.
    report = tw.explain(workload.function, *workload.inputs, train=workload.train)
    assert report.launches <= workloads.FIGURES[name][1][0] or "attention" in name


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches the interpreter")
@pytest.mark.parametrize(
    "name",
    ["swiglu_train", "residual_layer_norm_train", "momentum_step", "linear_cross_entropy_train"],
)
def test_the_report_tells_what_really_runs(name, monkeypatch):
    moved, launch = [], InterpretedKernel._launch

    def watched(kernel, programs, *tensors, **keywords):
        moved.append(sum(x.nbytes for x in tensors))
        launch(kernel, programs, *tensors, **keywords)

    monkeypatch.setattr(InterpretedKernel, "_launch", watched)
    workload = small(name)
    report = tw.explain(workload.function, *workload.inputs, train=workload.train)
    run.stepper(workload, tw.backend)()
    assert len(moved) == report.launches
    if name == "momentum_step":  # two of its three tensors are both read and written
        moved = [amount * 5 // 3 for amount in moved]
    for passed, step in zip(moved, report.steps):
        is_gather = (
            "device_assert" in step.source
        )  # it is passed a whole tensor, and reads a little
        assert step.bytes <= passed if is_gather else step.bytes == passed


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
    assert "| softmax | 1 / 134.2 | 1 / 134.3 | 1 / 134.2 | 67.1 | 67.1 |" in printed
