"""Consecutive launches share one native call, and hold little more memory for that."""

import ctypes
import dataclasses
import functools

import pytest
import torch

import triweld as tw
from benchmarks.harness import stub_driver
from tests.helpers import assert_same
from triweld.runtime.clock import timing_launches
from triweld.runtime.host import DirectHost
from triweld.runtime.plan import SLACK_BYTES, Free, Rename
from triweld.runtime.runs import in_runs


def layers(rows, width=8, depth=4):
    """Each kernel reads all that the one before wrote, and intermediates have three sizes."""
    b = tw.NetBuilder()
    x = b.create_input("float32", (rows, width))
    for _ in range(depth):
        x = x + b.softmax(x @ x.T) @ x
    return b.build(b.tanh(x))


def runs_of(program, target="cpu", **options):
    plan = tw.explain(program, target=target, fuse=False, **options).plans[-1]
    return [len(run.launches) for run in DirectHost(plan).runs]


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("rows", [40, "n"])
def test_a_plan_with_no_library_call_is_one_run(rows, target):
    sizes = {"n": 40} if rows == "n" else {}
    count, *rest = runs_of(layers(rows), target, gemm="triton", sizes=sizes)
    assert count > 16 and rest in ([], [1] * (rows == "n"))  # an output of any size has to wait


@pytest.mark.parametrize(("bytes", "runs"), [(1024, [6]), (2 * SLACK_BYTES, [1] * 6)])
def test_a_run_ends_before_it_would_raise_the_peak(bytes, runs):
    """As in a backward, each launch is the last to read an input, and makes an output."""
    b = tw.NetBuilder()
    inputs = [b.create_input("float32", (bytes // 4,)) for _ in range(6)]
    assert runs_of(b.build(list(map(b.tanh, inputs))), "sm_90") == runs


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_kernel_sees_all_that_the_earlier_ones_wrote(native, threads):
    torch.set_num_threads(threads)
    b = tw.NetBuilder()
    start = b.create_input("float32", (1 << 17,))
    program = b.build(functools.reduce(lambda x, _: b.flip(x, 0) + x[:1], range(12), start))
    run = tw.compile(program, fuse=False)
    for _ in range(20):
        x = torch.randn(1 << 17)
        assert torch.equal(run(x), tw.evaluate(program, x))


def test_the_arena_follows_the_sizes(native):
    program = layers("n", depth=2)
    run = tw.compile(program, fuse=False, gemm="triton", tuning=False)
    for rows in (33, 63, 34, 47):
        x = torch.randn(rows, 8)
        assert_same(run(x), tw.evaluate(program, x), atol=1e-4)


def test_a_call_whose_arena_would_raise_the_peak_does_without(gpu):
    b = tw.NetBuilder()
    start = b.create_input("float32", ("n", 256))
    program = b.build(functools.reduce(lambda x, _: b.tanh(x), range(6), start))
    run, gpu.runs_kernels, counts = tw.compile(program, fuse=False), False, []
    gpu.empty = lambda shape, *rest, empty=gpu.empty: counts.append(shape) or empty(shape, *rest)
    for rows in (8, 4096):
        run(torch.zeros(rows, 256))
    assert counts == [(2 * 8 * 1024,), (8, 256), *[(4096, 256)] * 3]


def test_the_steps_between_two_runs_keep_their_order():
    (plan,) = tw.explain(tw.parse("x: f32[8]; return exp(x)"), target="cpu").plans
    last = Rename("x", plan.outputs[0]), Free(("x",))
    assert tuple(in_runs(dataclasses.replace(plan, steps=(*plan.steps, *last))))[-2:] == last


def test_a_failed_check_ends_its_run_with_its_own_message(native):
    b = tw.NetBuilder()
    x, at = b.create_input("float32", (1 << 16,)), b.create_input("int64", (1 << 16,))
    program = b.build(b.exp(b.gather(b.tanh(x), at)))
    run, x, at = tw.compile(program, fuse=False), torch.randn(1 << 16), torch.arange(1 << 16)
    with pytest.raises(tw.TriweldError, match="out of range"):
        run(x, at + 1)
    assert_same(run(x, at), x.tanh().exp())


def test_a_clock_and_a_profiler_see_each_launch_of_a_run(native):
    run, x = tw.compile(tw.parse("x: f32[8]; return exp(tanh(x))"), fuse=False), torch.randn(8)
    run(x)
    with timing_launches() as laps:
        assert_same(run(x), x.tanh().exp())
    with torch.profiler.profile() as profile:
        run(x)
    seen = [event.name for event in profile.events() if event.name.startswith("triweld::")]
    assert seen == [f"triweld::{lap.name}" for lap in laps] == ["triweld::tanh_0", "triweld::exp_0"]


def test_a_launch_that_the_driver_refuses_names_its_kernel(gpu):
    run, x = tw.compile(tw.parse("x: f32[8]; return exp(tanh(x))"), fuse=False), torch.randn(8)
    run(x)
    refused = ctypes.c_size_t.in_dll(stub_driver.library(), "refused_function")
    refused.value = ctypes.c_size_t.in_dll(stub_driver.library(), "functions_loaded").value
    with pytest.raises(RuntimeError, match="kernel exp_0: the stub driver refused"):
        run(x)
    assert len(gpu.launched) == 3
