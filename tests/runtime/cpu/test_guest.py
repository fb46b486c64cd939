"""The native engine inside someone else's process: threads, forks, memory and errors."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, compiled
from triweld.runtime.cpu import buffers


def two_layers(size=300):
    """The program, an input, and what it has to give. It has an intermediate in the pool."""
    b, weight = tw.NetBuilder(), torch.randn(size, size) / size
    x, w = b.create_input("float32", ("rows", size)), b.parameter(weight)
    given = torch.randn(size, size)
    return tw.compile(b.build(b.relu(x @ w) @ w)), given, (given @ weight).relu() @ weight


def threads_of_the_process():
    return set(os.listdir("/proc/self/task"))


def test_it_runs_on_torchs_own_threads():
    run, x, want = two_layers()
    run(x)
    torch.ones(1 << 20).sum()
    before = threads_of_the_process()
    assert_same(run(x), want)
    assert threads_of_the_process() <= before


def test_it_runs_on_the_threads_of_a_preloaded_openmp(tmp_path):
    """Under another name, torch's own runtime is a second one to the process."""
    files = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    if (own := next((Path(x) for x in files if "libgomp" in x), None)) is None:
        pytest.skip("this torch has another OpenMP")
    (second := tmp_path / "libtwin.so").write_bytes(
        own.read_bytes().replace(b"libgomp", b"libtwin")
    )
    code = (
        "import time, torch, tests.runtime.cpu.test_guest as guest\n"
        "torch.set_num_threads(2)\n"
        "run, x, want = guest.two_layers()\n"
        "torch.ones(1 << 20).sum()\n"
        "before = guest.threads_of_the_process()\n"
        "guest.assert_same(run(x), want)\n"
        "for _ in range(100):  # those that compiled have to end\n"
        "    time.sleep(0.02 * bool(started := guest.threads_of_the_process() - before))\n"
        "assert not started"
    )
    environment, root = os.environ | {"LD_PRELOAD": str(second)}, Path(__file__).parents[3]
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, check=True)


@pytest.mark.parametrize("count", [1, 3])
def test_it_follows_set_num_threads(count):
    run, x, want = two_layers()

    def started_by_a_call():
        torch.set_num_threads(count)
        before = threads_of_the_process()
        return run(x), len(threads_of_the_process() - before)

    torch.set_num_threads(count)
    run(x)
    with ThreadPoolExecutor(1) as thread:  # a new thread has no team yet
        got, started = thread.submit(started_by_a_call).result()
    assert_same(got, want)
    assert started == count - 1


def test_python_runs_while_a_kernel_does():
    """With no switching, the other thread gets a turn only if the launch lets go of the GIL."""
    b = tw.NetBuilder()
    x = b.create_input("float32", (1500, 1500))
    run, given, seen = tw.compile(b.build(x @ x)), torch.randn(1500, 1500), set()
    run(given)
    caller, stop, interval = threading.get_ident(), threading.Event(), sys.getswitchinterval()

    def watch():
        while not stop.wait(0.001):
            seen.add(sys._current_frames()[caller].f_code.co_name)

    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(watch)
            for _ in range(5):
                run(given)
            stop.set()
    finally:
        sys.setswitchinterval(interval)
    assert "launcher" in seen


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_both_sides_of_a_fork_go_on():
    run, x, want = two_layers()
    run(x)

    def in_the_child():
        os._exit(int(abs(run(x).numpy() - want.numpy()).max() > 1e-4))

    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_same(run(x), want)


def test_threads_with_small_stacks_call_one_program_at_once():
    run, x, want = two_layers()
    run(x)
    usual = threading.stack_size(64 << 10)
    try:
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda scale: run(x * scale) / scale, range(1, 41)))
    finally:
        threading.stack_size(usual)
    assert_same(results, [want] * 40)


def test_a_returned_tensor_is_never_written_again():
    run, x, want = two_layers()
    results = [run(x * scale) for scale in (1, 2, 4)]
    assert_same(results, [want, want * 2, want * 4])


def test_an_intermediate_is_used_again():
    run, x, _ = two_layers()
    buffers.release()
    idle = [(run(x), buffers.idle_bytes())[1] for _ in range(3)]
    assert idle == [x.nbytes] * 3


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_IDLE_BYTES", 1 << 20)
    run, x, _ = two_layers()
    for copies in (1, 2, 5, 11, 1):
        run(x.repeat(copies, 1))
        assert buffers.idle_bytes() <= 1 << 20


def test_a_kernel_is_unloaded_with_its_last_program():
    def loaded():
        gc.collect()
        return {x for x in Path("/proc/self/maps").read_text().split() if "/triweld-" in x}

    (first, x, _), (second, _, _) = two_layers(123), two_layers(123)
    first(x)
    want, before = second(x), loaded()
    del first
    assert loaded() == before and torch.equal(second(x), want)
    del second
    assert loaded() < before


@pytest.mark.parametrize("bad", [50_000, -50_001, 2**40, -(2**62)])
@pytest.mark.parametrize(
    "lookup",
    [lambda x, at: x[at] * 2, lambda x, at: x.index_put((at,), x[:1], accumulate=True)],
    ids=["gather", "scatter"],
)
def test_an_index_out_of_range_is_an_error_on_any_thread(lookup, bad):
    run, x, at = compiled(lookup), torch.randn(50_000), torch.arange(50_000)
    for position in (0, 49_999):
        with pytest.raises(tw.TriweldError, match="out of range"):
            run(x, at.index_fill(0, torch.tensor(position), bad))
    assert_same(run(x, at), lookup(x, at))


def test_a_users_text_never_becomes_c():
    name = 'x"; */ abort(); /* \\\n#error ??/'
    b = tw.NetBuilder(name)
    x, at = b.create_input("float32", (name, 4), name), b.create_input("int64", (3,), "int")
    program = b.build(b.embedding(at, x))
    assert "abort" not in tw.explain(program, target="cpu").kernels[0].c_source
    given = torch.randn(5, 4)
    assert_same(tw.compile(program)(given, torch.tensor([4, 0, 1])), given[[4, 0, 1]])
