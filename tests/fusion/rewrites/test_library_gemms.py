"""The option `gemm`."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import triweld as tw
from benchmarks.workloads import gpu, models
from tests.helpers import assert_same, compiled, sample
from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.graph.types import accumulated
from triweld.support import torch_calls


def planned(function, *shapes, **options):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return tw.explain(function, *inputs, **{"target": "sm_90"} | options).steps


LARGE = (8192, 4096), (4096, 4096), (4096,)


def test_a_large_gemm_with_nothing_to_fuse_goes_to_cublas():
    (step,) = planned(F.linear, *LARGE)
    assert (step.name, step.kind) == ("cublas", "library")
    assert "with cuBLAS: " in step.choice
    assert [step.kind for step in planned(F.linear, *LARGE, gemm="triton")] == ["matmul"]


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (models.linear_gelu, [(8192, 512), (4096, 512), (4096,)], "with cuBLAS: "),
        (lambda x, w: (x @ w).amax(1), [(16384, 4096), (4096, 65536)], "would have to be stored"),
        (F.linear, [(512, 512), (512, 512)], "cuBLAS saves little"),
    ],
)
def test_one_that_is_fused_or_small_stays_and_says_why(function, shapes, reason):
    step, *_ = steps = planned(function, *shapes)
    assert "library" not in [each.kind for each in steps]
    assert step.kind == "matmul" and reason in step.choice


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: (x @ w).float().logsumexp(1), [(8192, 4096), (4096, 32000)]),
        (lambda dy, x: (dy.T @ x, dy.sum(0)), [(12608, 3072), (12608, 768)]),
    ],
    ids=["row statistics", "a bias's gradient"],
)
def test_a_fusion_that_would_hold_up_the_tensor_cores_is_not_made(function, shapes):
    assert [step.name for step in planned(function, *shapes)].count("cublas") == 1


def test_a_bias_gradient_joins_only_a_gemm_that_waits_for_memory():
    def joins(*shapes):
        steps = planned(lambda dy, x: (dy.T @ x, dy.sum(0)), *shapes, gemm="triton")
        return any(
            step.kind == "matmul" and len(step.ops) > 1 and "sum" in step.name for step in steps
        )

    assert joins((200704, 384), (200704, 96))
    assert not joins((8192, 3072), (8192, 3072))


class Calls(TorchDispatchMode):
    """Notes the tensors that each of torch's GEMMs is given."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.partition(".")[0].endswith("mm"):
            self.operands = [*getattr(self, "operands", []), *args[:2]]
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(64, 128, 32), (5, 70, 21), (2, 5, 70, 21)])
def test_the_library_gets_8_bits_as_they_are_in_the_shapes_that_it_takes(dtype, shape, monkeypatch):
    *batch, rows, depth, columns = shape
    x, y = (torch.randint(-3, 4, n).to(dtype) for n in ((*batch, rows, depth), (depth, columns)))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # torch has the same calls on a CPU
    attrs = {"transpose_x": False, "transpose_y": False, "layout": None}
    with Calls() as calls:
        got = torch_calls.library_gemm(x, y, dtype=accumulated(dtype), **attrs)
    assert torch.equal(got.float(), x.float() @ y.float())
    left, right = calls.operands[:2]
    assert (left.dtype, right.dtype, left.stride(1), right.stride(0)) == (dtype, dtype, 1, 1)
    assert right.size(0) % 16 == right.size(1) % 16 == 0 and (dtype != torch.int8 or len(left) > 16)


def test_the_library_applies_the_scales_of_fp8_and_rounds_once():
    workload = gpu.on_meta("fp8_linear_gelu")
    (program,) = tw.explain(workload.function, *workload.inputs, gemm="library").programs
    (call,) = (node for node in program if node.op.name == "cublas")
    dtypes = [x.dtype for x in (*call.operands, call.result)]
    assert dtypes == [torch.float8_e4m3fn] * 2 + [torch.float32] * 2 + [torch.bfloat16]
    function, inputs, _ = gpu.build("fp8_linear_gelu", gpu.small)
    assert_same(compiled(function, gemm="library", target="sm_90")(*inputs), function(*inputs))


def test_a_chip_on_which_the_kernels_were_measured_faster_keeps_them():
    chip = dataclasses.replace(DEFAULT_TARGET, library_efficiencies=(0.7, 0.7))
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
