"""The parts of a trial: its rows, the check of values and a GPU's clocks."""

import functools
from unittest import mock

import pytest
import torch

from benchmarks.devices.gpu import kernel_times, machine
from benchmarks.devices.gpu.device import GPU
from benchmarks.harness import rows, steps
from benchmarks.workloads import attention, gpu, models
from benchmarks.workloads.gpu import Workload


@functools.cache
def all_rows():
    return {row.name: row for row in GPU.rows()}


def test_the_gemms_are_those_of_the_workloads_with_their_layouts():
    names = [row.name for row in rows.select(list(all_rows().values()), ["*x32000*", "skinny_1x*"])]
    assert names[:2] == ["gemm_8192x32000x4096_nt", "gemm_8192x4096x32000_nn"]
    assert len(names) == 6 and "skinny_1x14336x4096_nt" in names
    for name, row in all_rows().items():
        if row.group in ("gemm", "skinny"):
            ((m, n, k, layout),) = row.work().gemms
            assert name == f"{row.group}_{m}x{n}x{k}_{layout}"


@pytest.mark.parametrize(
    ("name", "flops", "elements"),
    [
        ("linear_gelu", 2 * 8192 * 4096 * 1024, 8192 * 1024 + 4096 * 1024 + 4096 + 8192 * 4096),
        ("swiglu_train", 9 * 2 * 8192 * 4096 * 14336, 4 * 8192 * 4096 + 6 * 4096 * 14336),
        ("residual_layer_norm_train", 0, 5 * 8192 * 4096 + 4 * 4096),
        ("momentum_step", 0, 10 * sum((256 + 64 * k) * (64 + 8 * k) for k in range(24))),
        ("causal_attention_train", 6 * 128 * 128 * 2048 * 2049, 8 * 128 * 2048 * 128),
        ("capped_window_attention", 4 * 128 * 128 * (512 * 2048 - 511 * 256), 4 * 128 * 2048 * 128),
        ("gpt2_block_train", 6 * 8192 * 768 * (12 * 768 + 1025), 4 * 8192 * 768 + 2 * 7087872),
    ],
)
def test_the_roofline_counts_what_no_compiler_can_avoid(name, flops, elements):
    work = all_rows()[name].work()
    assert (work.flops, work.bytes) == (pytest.approx(flops), 2 * elements)


def checked(function, name="rms_norm_train", wrap=lambda step: step):
    workload = gpu.build(name, gpu.small)
    step = steps.Step(workload._replace(function=function or workload.function))
    return steps.check(step, wrap(step), workload, settle=lambda run: run())


@pytest.mark.parametrize("name", ["rms_norm_train", "momentum_step", "cross_entropy_train"])
def test_eager_passes_the_check_also_after_steps_that_update_its_inputs(name):
    assert checked(None, name) < 1e-2


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, w: models.rms_norm(x, w) * 1.05,
        lambda x, w: models.rms_norm(x, w) * torch.nan,
        lambda x, w: models.rms_norm(x, w).float(),
        lambda x, w: models.rms_norm(x, w + w - w.detach()),  # only a gradient is wrong
    ],
)
def test_wrong_values_fail_the_check(wrong):
    with pytest.raises(steps.WrongValues):
        checked(wrong)


def test_a_result_that_is_only_replayed_fails_the_check():
    with pytest.raises(steps.WrongValues):
        checked(None, wrap=functools.cache)


@pytest.mark.parametrize(
    ("position", "wrong_calls", "complaint"),
    [(1, 3, None), (1, steps.MOST_DRAWS, "a gradient errs on each"), (0, 1, "the output errs")],
)
def test_through_a_relu_only_gradients_may_err_and_not_always(position, wrong_calls, complaint):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    workload = Workload(layers, [torch.randn(4, 8)], train=True)
    factors = iter([1.001] * wrong_calls)

    class Erring(steps.Step):
        def __call__(self):
            results = super().__call__()
            results[position] = results[position] * next(factors, 1)
            return results

    assert steps.trains_through_relu(workload)
    if complaint:
        with pytest.raises(steps.WrongValues, match=complaint):
            steps.check_through_relu(Erring(workload), workload)
    else:
        assert steps.check_through_relu(Erring(workload), workload) < 1e-6


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_other_spellings_of_attention_compute_the_same():
    inputs = [4 * torch.randn(1, 1, models.WINDOW + 40, 8) for _ in "qkv"]
    causal, capped = (Workload(function, inputs) for function in attention.MASKS)
    for workload, respell in (
        (causal, attention.library_call),
        (causal, attention.flex),
        (capped, attention.flex),
    ):
        got = respell(workload)(*inputs)
        assert steps.relative_error([got], [workload.function(*inputs)]) < 1e-5
    assert attention.library_call(capped) is None


class Simulated(machine.Machine):
    """A device that works through a queue, behind a host whose clock moves only when told to."""

    least_samples = 5

    def __init__(self):
        self.host = self.busy_until = 0.0

    def launch(self, host, device):
        self.host += host
        self.busy_until = max(self.busy_until, self.host) + device

    def spin(self, cycles):
        self.launch(5, cycles / 1000)

    def mark(self):
        return max(self.busy_until, self.host)

    def wait(self):
        self.host = self.mark()


@pytest.mark.parametrize(("host", "device"), [(40, 10), (700, 30), (40, 5000), (20000, 9000)])
def test_the_device_and_the_host_are_timed_apart(host, device, monkeypatch):
    gpu = Simulated()
    monkeypatch.setattr(machine, "time", mock.Mock(perf_counter=lambda: gpu.host))
    monkeypatch.setattr(torch.Tensor, "sum", lambda scratch: gpu.launch(5, 85))
    seconds = machine.time_steps(lambda: gpu.launch(host, device), gpu)
    assert seconds == {"device": [device] * 3, "host": [host] * 3, "step": [max(host, device)] * 3}


def test_the_lines_for_a_gpu_fit_torchs_signatures():
    fake, gpu, calls = mock.create_autospec(torch.cuda), machine.Gpu(), []
    fake.Event.return_value.elapsed_time.return_value = 2.0
    fake.CUDAGraph.return_value.replay.return_value = None
    fake.memory_allocated.return_value, fake.max_memory_allocated.return_value = 100, 1000
    fake.stream.return_value = mock.MagicMock()
    fake.memory_snapshot.return_value = [
        {"segment_pool_id": pool, "total_size": 50, "allocated_size": 20}
        for pool in ((0, 0), (0, 1))
    ]
    with mock.patch.object(torch, "cuda", fake), mock.patch.object(machine, "gc"):
        assert gpu.name() is fake.get_device_name.return_value
        assert gpu.between(gpu.mark(), gpu.mark()) == 0.002
        replay = gpu.captured(lambda: calls.append(1) or [len(calls)])
        assert (gpu.held_bytes(), gpu.peak_bytes(replay)) == (100, 1030)
        assert replay() == [2] and len(calls) == 2
        fake.mem_get_info.return_value = 70, 80
        assert gpu.free_bytes() == 70
        gpu.spin(9)
        gpu.release()
        assert [call[0] for call in fake.method_calls[-3:]] == [
            "_sleep",
            "synchronize",
            "empty_cache",
        ]


def test_each_launch_gets_its_least_time_over_the_steps_that_launched_the_same():
    spin, flush = ("at::cuda::spin_kernel(long)", 99), ("sum", 80)
    steps = [("b", 0.5)], [("a", 3), ("b", 2), ("a", 7)], [("a", 4), ("b", 1), ("a", 9)]
    launches = [x for step in steps for x in (flush, spin, *step, spin)]
    for missed in range(3):
        assert kernel_times.quickest(launches[missed:]) == [("a", 3), ("b", 1), ("a", 7)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_captured_training_step_follows_its_inputs_on_a_gpu():
    gpu = machine.Gpu()
    with torch.device("cuda"):
        workload = gpu.build("swiglu_train", gpu.small)
    replay = gpu.captured(step := steps.Step(workload))
    assert steps.check(step, replay, workload, gpu.settle) < 2e-2
    assert machine.time_steps(replay, gpu)["device"][0] > 0
    assert gpu.peak_bytes(replay) > gpu.held_bytes()
    launches = kernel_times.launches_in(kernel_times.record(step, gpu), gpu)
    assert any("silu" in name for name, _ in launches)
