"""Threads, Ctrl-C, and processes that live long."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from tqdm import tqdm
from triton.backends.compiler import GPUTarget

import triweld as tw
from tests.helpers import assert_same, sample
from triweld.support import cache
from triweld.support.compat.of_interpreter import HOOKS


@triton.jit
def users_kernel(pointer, BLOCK: tl.constexpr):
    tl.store(pointer, tl.sum(tl.load(pointer + tl.arange(0, BLOCK)), 0))


def assert_triton_still_compiles(folder, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
    signature = {"pointer": "*fp32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(users_kernel, signature, {"BLOCK": 64})
    assert "shfl.sync" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


def tritons_state():
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype, *(owner for owner, _ in HOOKS.values()))
    return [
        {name: item for name, item in vars(owner).items() if callable(item)} for owner in owners
    ]


def softmax_times(number):
    return tw.parse(f"x: f32[n, 8]; return softmax(multiply(x, {number}), axis=1)")


def test_threads_compile_interpret_and_share_a_program(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "shared"))
    b = tw.NetBuilder()
    program = b.build(b.create_input("float32", ("n", 8)) @ b.constant(torch.eye(8) * 2))
    shared = tw.compile(program)

    def work(number):
        own = softmax_times(number + 0.5)
        for rows in range(1, 20, 3):
            x = sample(rows, 8)
            assert_same(tw.compile(own)(x), (x * (number + 0.5)).softmax(1))
            assert_same(shared(x), x * 2)
        return tw.explain(own).kernels[0].compile().registers

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert_triton_still_compiles(tmp_path, monkeypatch)


def test_threads_share_a_compiled_function_and_a_gpu(gpu):
    torch.compiler.reset()
    fast = torch.compile(lambda x: (x * 3).tanh().sum(0), backend="triweld", dynamic=True)
    inputs = [torch.randn(rows, 8) for rows in (3, 40, 5, 40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), [(x * 3).tanh().sum(0) for x in inputs])


def interrupted(work, calls):
    """Press Ctrl-C at that many function calls into `work`. Gives whether it came in time."""
    counter = itertools.count()

    def watch(frame, event, argument):
        if event == "call" and next(counter) == calls:
            signal.raise_signal(signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    return False


def test_ctrl_c_anywhere_in_a_run(tmp_path, monkeypatch):
    run, x = tw.compile(softmax_times(2)), sample(3, 8)
    run(x)
    before, calls = tritons_state(), 0
    while interrupted(lambda: run(x), calls):
        assert tritons_state() == before
        calls += 1 + calls // 100
    assert calls > 20
    assert_same(run(x), (x * 2).softmax(1))
    assert_triton_still_compiles(tmp_path, monkeypatch)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_compile_for_a_gpu(gpu, empty_cache, tmp_path, monkeypatch):
    gpu.runs_kernels, x, calls = False, torch.randn(3, 8), 1
    while interrupted(lambda n=calls: tw.compile(softmax_times(n))(x), calls):
        calls += 1 + calls // 6
    gpu.runs_kernels = True
    assert calls > 1000
    assert_same(tw.compile(softmax_times(3))(x), (x * 3).softmax(1))
    assert set(empty_cache.iterdir()) == set(cache.entries())
    assert_triton_still_compiles(tmp_path, monkeypatch)


def test_ctrl_c_leaves_progress_bars_to_other_threads():
    """All of tqdm's bars share one lock, which it does not take in a way that is safe from that."""
    program, calls = softmax_times(2), 0
    while interrupted(lambda: tw.PassManager(["dce"]).run(program), calls):
        calls += 1
    assert calls > 20
    other = threading.Thread(target=lambda: tqdm(disable=True), daemon=True)
    other.start()
    other.join(30)
    assert not other.is_alive()


def growth(work, warm_up, rounds):
    """In blocks of memory that Python holds, once the caches that have a bound are full."""
    counts = []
    for numbers in (range(warm_up), range(warm_up, warm_up + rounds)):
        for number in numbers:
            work(number)
        gc.collect()
        sys._clear_type_cache()
        counts.append(sys.getallocatedblocks())
    return counts[1] - counts[0]


def test_ten_thousand_calls_hold_on_to_nothing(gpu):
    gpu.unplug()
    run = tw.compile(tw.parse("x: f32[8]; return exp(tanh(x))"), fuse=False)
    assert growth(lambda number: run(torch.zeros(8)), 100, 10_000) < 100


def test_five_hundred_dropped_programs_leave_nothing_behind():
    programs, x = weakref.WeakSet(), sample(8)

    def work(number):
        programs.add(run := tw.compile(tw.parse(f"x: f32[8]; return add(x, {number})")))
        run(x)

    assert growth(work, 100, 500) < 250
    assert not programs


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_interprets():
    b, x, stop = tw.NetBuilder(), torch.randn(300, 64), threading.Event()
    run = tw.compile(b.build(b.softmax(b.create_input("float32", (300, 64)))), gpu_tiles=True)
    want, state = run(x), tritons_state()

    def keep_running():
        while not stop.is_set():
            run(x)

    def in_the_child():
        os._exit(int(not (tritons_state() == state and torch.equal(run(x), want))))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(keep_running)
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=in_the_child, daemon=True) for _ in range(3)]
        for child in children:
            child.start()
            child.join(30)
            child.kill()
        stop.set()
    assert [child.exitcode for child in children] == [0] * 3
