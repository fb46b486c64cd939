"""Compiled kernels on the device at hand, with nothing stood in for: each mode, large plans."""

import pytest
import torch

import triweld as tw
from benchmarks.harness import steps
from benchmarks.workloads import gpu
from benchmarks.workloads.gpu import Workload
from tests.helpers import DEVICE
from tests.runtime.cuda.real import on_a_gpu
from tests.sweep.cases import draw

pytestmark = pytest.mark.usefixtures("native")
# Between them they have every kind of kernel but scatters.
NAMES = ["small_mlp_train", "momentum_step", "linear_cross_entropy_train", "causal_attention_train"]


def assert_right_after_many_steps(workload, **options):
    """By then a CUDA graph is replayed, if there is to be one."""
    step = steps.Step(workload, tw.backend, options={"tuning_seconds": 2} | options)
    error = steps.check(step, step, workload, settle=lambda run: [run() for _ in range(6)])
    assert error < 0.05


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
@pytest.mark.parametrize("name", ["softmax", *(pytest.param(x, marks=on_a_gpu) for x in NAMES)])
def test_each_mode(name, mode):
    with torch.device(DEVICE):
        assert_right_after_many_steps(gpu.build(name, gpu.small), mode=mode)


def test_gathers_scatters_and_scans():
    def step(table, at):
        return table[at].cumsum(1)

    table, at = torch.randn(50, 40, device=DEVICE), torch.randint(50, (300,), device=DEVICE)
    assert_right_after_many_steps(Workload(step, [table.requires_grad_(), at], True))


@on_a_gpu
@pytest.mark.parametrize("seed", range(42))
def test_a_large_plan_of_the_sweep(seed):
    case = draw(seed, DEVICE)

    def first_result(*inputs):
        results = case.function(*inputs)
        return (results[0] if isinstance(results, tuple) else results).float()

    for x in case.inputs:
        x.detach().normal_()
    function = case.function if isinstance(case.function, torch.nn.Module) else first_result
    workload = Workload(function, case.inputs, case.train)
    step = steps.Step(workload, tw.backend, dynamic=case.dynamic, options={"gemm": "triton"})
    steps.check(step, step, workload, settle=lambda run: run())  # it raises on wrong values
