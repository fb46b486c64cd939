"""`mode="reduce-overhead"`. With no GPU, a graph is a list of launches with their addresses."""

import contextlib
import copy
import logging
import queue
import threading

import pytest
import torch

import triweld as tw
from benchmarks.workloads import whole_models
from tests.helpers import DEVICE, assert_same, sample
from tests.runtime.cuda.real import on_a_new_thread

TEXT = "x: f32[n, 8]; a = tanh(x); b = exp(a); return a, multiply(b, x)"


@pytest.fixture
def chip(request):
    """The real GPU, or the emulated one, which also counts."""
    return None if DEVICE.type == "cuda" else request.getfixturevalue("gpu")


def replaying(text):
    program = tw.parse(text)
    return program, tw.compile(program, mode="reduce-overhead", fuse=False)


def test_a_steady_loop_replays_on_new_values(chip):
    (program, run), x = replaying(TEXT), sample(4, 8)
    for _ in range(10):
        x.normal_()
        results = run(x)
        assert_same(results, tw.evaluate(program, x))
    if chip:
        assert (chip.captures, chip.replays) == (2, 7)


def test_a_later_call_never_overwrites_a_result(chip):
    (program, run), x, kept = replaying(TEXT), sample(4, 8), []
    for step in range(16):
        x.normal_()
        results = run(x)
        if step % 5 == 4:
            kept.append((results, tw.evaluate(program, x)))
        del results
    for got, want in kept:
        assert_same(got, want)
    assert not chip or chip.replays


def test_other_inputs_sizes_and_numbers_get_their_own_answers(chip):
    program, run = replaying("x: f32[n]; k: number[f64[()]]; return divide(tanh(x), k)")
    x, y = sample(8), sample(8)
    for arguments in [(x, 2.0), (y, 2.0), (x[:4], 2.0), (x, 0.0), (x, -0.0)] * 4:
        assert_same(run(*arguments), tw.evaluate(program, *arguments))
    assert not chip or chip.captures == 5


@pytest.mark.parametrize("is_written", [False, True])
def test_small_tensors_that_never_settle_are_copied_unless_they_are_written(chip, is_written):
    text = f"x: f32[8]; y = {'tanh(exp(' * 4}x{'))' * 4}; {'write(x, y); ' * is_written}return y"
    (program, run), kept = replaying(text), []
    for step in range(14):
        x = sample(8)
        want = tw.evaluate(program, after := x.clone())
        with torch.inference_mode(step == 9):
            kept.append(((run(x), x), (want, after)))
    for got, want in kept:
        assert_same(got, want)
    assert not chip or (chip.captures, chip.replays) == ((0, 0) if is_written else (1, 4))


def test_a_decoding_step_with_a_static_cache_and_library_calls_is_one_graph(gpu):
    torch.compiler.reset()
    step, (tokens, cache), *_ = whole_models.build("llama_decode", size=abs)
    eager, kept = copy.deepcopy(cache), []
    fast = torch.compile(
        step, backend="triweld", options={"mode": "reduce-overhead", "tuning": False}
    )
    with torch.no_grad():
        for k in range(14):
            gpu.runs_kernels, gpu.launched = k > 11, []
            kept.append((token := torch.randint_like(tokens, 1000), fast(token, cache)))
        assert_same(kept[-1][1], step(token, eager), atol=2e-2)
    assert (gpu.captures, gpu.replays, gpu.launched) == (1, 4, [])


def test_an_optimizer_step_updates_its_inputs(chip):
    def step(weight, gradient):
        weight.sub_(gradient @ gradient.T @ gradient, alpha=0.01)
        return weight.sum(0)

    torch.compiler.reset()
    fast = torch.compile(step, backend="triweld", mode="reduce-overhead")
    weight, gradient = sample(16, 16), sample(16, 16)
    twin = weight.clone()
    for _ in range(5):
        assert_same(fast(weight, gradient), step(twin, gradient), atol=1e-3)
        assert_same(weight, twin, atol=1e-4)
    assert not chip or chip.replays == 3


def test_library_results_and_random_draws_are_fresh_on_each_replay(chip):
    b = tw.NetBuilder()
    x, w = b.create_input("float32", (1, 2, 5, 5)), b.create_input("float32", (3, 2, 3, 3))
    run = tw.compile(
        b.build([b.conv2d(b.relu(x), w), b.uniform_random((8,))]), mode="reduce-overhead"
    )
    x, w, draws = sample(1, 2, 5, 5), sample(3, 2, 3, 3), set()
    for _ in range(5):
        y, noise = run(x.normal_(), w)
        assert_same(y, torch.conv2d(x.relu(), w), atol=2e-2)
        draws.add(tuple(noise.tolist()))
        del y, noise
    assert len(draws) == 5
    assert not chip or chip.replays == 3


def test_a_fallback_keeps_its_graph_out_of_capture(gpu):
    def function(x):
        return torch.linalg.inv(x.tanh()).exp()

    torch.compiler.reset()
    fast, x = torch.compile(function, backend="triweld", mode="reduce-overhead"), sample(2, 2)
    for _ in range(4):
        assert_same(fast(x), function(x))
    assert gpu.captures == 0


def test_a_graph_that_finds_no_memory_leaves_the_launches_as_they_are(gpu):
    def capture(work, draws):
        work()
        raise torch.OutOfMemoryError

    gpu.capture, (program, run), x = capture, replaying(TEXT), sample(4, 8)
    for _ in range(5):
        assert_same(run(x), tw.evaluate(program, x))


def test_a_capture_that_another_thread_spoils_leaves_the_launches_as_they_are(gpu, monkeypatch):
    def capture(work, draws):
        raise torch.AcceleratorError("operation failed due to a previous error during capture")

    monkeypatch.setattr(logging.getLogger("triweld"), "warning", lambda *words: said.append(words))
    gpu.capture, (program, run), x, said = capture, replaying(TEXT), sample(4, 8), []
    for _ in range(5):
        assert_same(run(x), tw.evaluate(program, x))
    assert len(said) == 1 and "during capture" in said[0][1]


def test_a_thread_runs_the_launches_before_it_records_them(gpu):
    def two_calls():
        return [(run(x), gpu.captures)[1] for _ in range(2)]

    (_, run), x = replaying("x: f32[8]; return exp(tanh(x))"), sample(8)
    two_calls()
    assert on_a_new_thread(two_calls) == [0, 1]


@contextlib.contextmanager
def beside(work):
    """Another thread is in `work`, which has to wait on the queue that it is given."""
    jobs = queue.Queue()
    (thread := threading.Thread(target=work, args=[jobs])).start()
    try:
        yield
    finally:
        jobs.put(None)
        thread.join()


def test_nothing_is_recorded_while_another_thread_may_use_torch(gpu):
    (program, run), x = replaying(TEXT), sample(4, 8)
    with beside(lambda jobs: jobs.get() or torch.rand(1)):
        for _ in range(5):
            assert_same(run(x), tw.evaluate(program, x))
    assert gpu.captures == 0
    run(x)
    with beside(lambda jobs: jobs.get() or torch.rand(1)):
        run(x)
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_a_thread_that_knows_nothing_of_torch_holds_back_no_graph(gpu):
    (_, run), x = replaying(TEXT), sample(4, 8)
    with beside(queue.Queue.get):
        for _ in range(3):
            run(x)
    assert gpu.captures == 1


@pytest.mark.parametrize("draws", [False, True])
def test_only_a_graph_that_draws_takes_hold_of_the_generator(gpu, draws):
    b, told, capture = tw.NetBuilder(), [], gpu.capture
    x = b.create_input("float32", (8,))
    y = b.exp(x) + (b.uniform_random((8,)) if draws else x)
    run, x = tw.compile(b.build(y), mode="reduce-overhead", fuse=False), sample(8)
    gpu.capture = lambda work, draws: told.append(draws) or capture(work, draws)
    for _ in range(3):
        run(x)
    assert told == [draws]
