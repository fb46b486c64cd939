"""Every plan can be launched on its target, and a chip that Triweld cannot use is refused."""

import dataclasses
import types

import pytest
import torch

import triweld as tw
from tests.codegen_triton.test_configs import first_launch
from tests.helpers import assert_same, sample, small_chip
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.compiler.engines import gpu_of
from triweld.fusion.targets.gpu import GPUS, target_of
from triweld.runtime.cuda.binary import compile_kernel


def attention(dtype, shape):
    b = tw.NetBuilder("attention")
    q, k, v, upstream = (b.create_input(dtype, shape, name) for name in "qkvg")
    out = b.softmax(q @ b.transpose(k, (0, 2, 1)) / 16, -1) @ v
    return b.build([out, *b.grad(out, [q, k, v], upstream=upstream)])


@pytest.mark.parametrize(("dtype", "head"), [("bfloat16", 256), ("float32", 256), ("float64", 128)])
@pytest.mark.sampled(1)
def test_wide_attention_fits_a_small_shared_memory(dtype, head):
    report = tw.explain(attention(dtype, (16, 1024, head)), target="sm_86", attention="kernel")
    excesses = [kernel.compile().excess_over(report.target) for kernel in report.kernels]
    assert excesses == [None] * len(excesses) and report.kernels[0].kind == "attention"


def test_attention_that_no_tiles_hold_gets_the_ordinary_kernels():
    program = attention("float64", (1, 40, 256))
    inputs = [sample(1, 40, 256, dtype=torch.float64) for _ in range(4)]
    assert "attention" not in [x.kind for x in tw.explain(program, target="sm_86").kernels]
    assert_same(tw.compile(program, target="sm_86")(*inputs), tw.evaluate(program, *inputs))


def test_no_candidate_outgrows_blackwells_tensor_memory():
    shapes = [(8192, 4096), (4096, 4096)]
    product, _ = first_launch(shapes, lambda b, x, w: x @ w, "sm_100")
    report = tw.explain(attention("bfloat16", (16, 1024, 128)), target="sm_100")
    for launch in (product, report.kernels[-1]._launch):
        candidates = launch.kernel.schedules[0].candidates
        largest = max(candidates, key=lambda tiles: tiles.elements_per_thread * tiles.warps)
        binary = compile_kernel(SingleLaunch(launch).launch_with(largest).source)
        assert binary.excess_over(GPUS["sm_100"]) is None and binary.metadata["tmem_size"]


@pytest.mark.parametrize(("hip", "major", "cause"), [(None, 7, "is sm_75"), ("6.4", 9, "ROCm")])
def test_a_gpu_that_triweld_cannot_use_is_refused(monkeypatch, hip, major, cause):
    chip = types.SimpleNamespace(name="Some GPU", major=major, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: chip)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = torch.device("cuda", 100)
    with pytest.raises(tw.TriweldError, match=cause):
        gpu_of(device)
    assert target_of(device).name == "sm_90"


def described(monkeypatch, capability, multiprocessors, **figures):
    chip = types.SimpleNamespace(name="Some GPU", multi_processor_count=multiprocessors, **figures)
    (chip.major, chip.minor), chip.shared_memory_per_block_optin = divmod(capability, 10), 99 << 10
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: chip)
    return target_of.__wrapped__(torch.device("cuda", 0))


def test_a_gpu_is_planned_for_with_the_figures_that_it_reports(monkeypatch):
    """An L4 has an RTX 4090's architecture, and under a third of its bandwidth."""
    memory = {"L2_cache_size": 48 << 20, "memory_clock_rate": 6_251_000, "memory_bus_width": 192}
    cores = {"clock_rate": 2_040_000, "max_threads_per_multi_processor": 1536}
    gpu = described(monkeypatch, 89, 58, **memory, **cores)
    assert (gpu.cache_bytes, gpu.resident_programs(4, 16, 0)) == (48 << 20, 12)
    assert 250e9 < gpu.bandwidth < 300e9 and 14e12 < gpu.scalar_rate < 15.2e12


@pytest.mark.parametrize(("capability", "multiprocessors"), [(120, 84), (121, 48), (130, 84)])
def test_a_desktop_blackwell_does_not_get_a_b200s_rates(monkeypatch, capability, multiprocessors):
    gpu = described(monkeypatch, capability, multiprocessors, clock_rate=0, memory_clock_rate=0)
    assert 0 < gpu.bandwidth < 2e12 and 0 < gpu.matrix_rate < 150e12 and gpu.fp64_share == 1 / 64


def test_an_h100_has_the_rates_that_were_fitted_to_it(monkeypatch):
    clocks = {"clock_rate": 1_980_000, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
    gpu, fitted = described(monkeypatch, 90, 132, **clocks), GPUS["sm_90"]
    assert dataclasses.replace(gpu, chip="", shared_bytes=fitted.shared_bytes) == fitted


def test_a_target_older_than_ampere_is_refused():
    with pytest.raises(tw.TriweldError, match="sm_80 or later, not sm_75"):
        tw.explain(torch.sin, torch.ones(3), target=small_chip(75))
