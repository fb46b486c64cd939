"""The benchmark's workloads: their plans at full size, and their values at small, ragged sizes."""

import pytest
import torch

import triweld as tw
from benchmarks import instructions
from benchmarks.harness import steps
from benchmarks.reporting import plans
from benchmarks.workloads import gpu
from tests.helpers import DEVICE, assert_fits_the_gpu, on_triton
from triweld.runtime.interpreter.kernel import InterpretedKernel

# Goals that are missed; docs/performance.md has by how much.
MISS_EAGERS_PEAK = {"tall_linear_train", "inverted_residual", "bottleneck_train"}
MISS_THE_INSTRUCTION_LIMIT = {"packed_documents"}
SPILL_ON_TRITON_3_9 = {"swiglu_train", "llama_block_train", "experts_train"}
# torch has these only in bf16: a grouped GEMM, and on CUDA an fp8 GEMM with a scale for each row.
ONLY_IN_BF16 = {"experts_train", *(["fp8_linear_gelu"] if DEVICE.type == "cuda" else [])}


def small(name):
    with torch.device(DEVICE):
        return gpu.build(name, gpu.small, torch.bfloat16 if name in ONLY_IN_BF16 else torch.float32)


def test_linear_gelu_is_one_pipelined_tensor_core_kernel():
    report = plans.plan("linear_gelu")
    assert (report.launches, round(report.bytes / 1e6, 1)) == (1, 92.3)
    ptx = report.kernels[0].compile("sm_90").ptx
    assert "wgmma.mma_async" in ptx
    assert "cp.async.bulk.tensor" in ptx
    assert_fits_the_gpu(report)


def test_softmax_is_one_kernel_with_128_bit_loads():
    report = plans.plan("softmax")
    assert (report.launches, round(report.bytes / 1e6, 1)) == (1, 134.2)
    assert "ld.global.v4.b32" in report.kernels[0].compile("sm_90").ptx
    assert_fits_the_gpu(report)


@pytest.mark.parametrize("name", gpu.NAMES)
def test_the_plan_meets_its_goal(name):
    report = plans.plan(name)
    assert plans.meets_goal(name, report)
    assert all(step.reasons for step in report.steps[1:])
    causes = {x.rpartition(": ")[2] for step in report.steps for x in step.reasons}
    assert causes == {x.rpartition(": ")[2] for x in report.advice}
    is_over = report.peak_bytes > (plans.eager_peak(name) or report.bytes)
    assert not is_over or name in MISS_EAGERS_PEAK


@pytest.mark.parametrize("name", gpu.NAMES)
@pytest.mark.sampled(10)
def test_the_kernels_fit_and_fill_the_chip(name):
    report = plans.plan(name)
    is_over = any(count.is_over_its_limit for count in instructions.counts(name, report))
    assert not is_over or name in MISS_THE_INSTRUCTION_LIMIT
    for kernel in report.kernels:
        is_product = kernel.kind in ("matmul", "grouped_matmul")
        if name in gpu.INFERENCE:  # most have too few rows for `wgmma`; see tests/inference
            assert kernel.bytes < 10e6 or not report.target.is_starved_by(kernel.programs)
            continue
        if kernel.bytes > 10e6:
            assert kernel.programs >= report.target.multiprocessors * (3 / 4 if is_product else 2)
        assert kernel.kind != "attention" or "wgmma" in kernel.compile().ptx
        if is_product:
            ptx = kernel.compile().ptx
            assert "__assertfail" not in ptx  # a call would serialise `wgmma`
            assert ("cp.async.bulk.tensor" if "TMA" in kernel.choice else "cp.async.cg") in ptx
            assert (
                "shfl.sync.bfly"
                not in ptx[ptx.index("wgmma.mma_async") : ptx.rindex("wgmma.mma_async")]
            )
    may_replace = name in SPILL_ON_TRITON_3_9 and on_triton("3.9")
    assert_fits_the_gpu(report, may_replace)


@pytest.mark.parametrize("name", gpu.NAMES)
@pytest.mark.sampled(10)
def test_values_and_gradients_match_eager(name):
    workload = small(name)
    options = {"fallback": "error", "gpu_tiles": True}
    got, want = steps.Step(workload, tw.backend, options=options)(), steps.Step(workload, None)()
    assert steps.relative_error(got, want) < (2e-2 if name in ONLY_IN_BF16 else 1e-4)
    # The rules that meet the goal fire at these sizes too.
    report = tw.explain(workload.function, *workload.inputs, train=workload.train)
    assert report.launches <= gpu.FIGURES[name][1][0]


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
    steps.Step(workload, tw.backend)()
    assert len(moved) == report.launches
    if name == "momentum_step":  # two of its three tensors are both read and written
        moved = [amount * 5 // 3 for amount in moved]
    for passed, step in zip(moved, report.steps):
        is_gather = (
            "device_assert" in step.source
        )  # it is passed a whole tensor, and reads a little
        assert step.bytes <= passed if is_gather else step.bytes == passed
