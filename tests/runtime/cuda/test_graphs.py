"""`mode="reduce-overhead"`. With no GPU, a graph is a list of launches with their addresses."""

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample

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


def test_an_optimizer_step_updates_its_inputs(chip):
    def step(weight, gradient):
        weight.sub_(gradient @ gradient.T @ gradient, alpha=0.01)
        return weight.sum(0)

    torch.compiler.reset()
    fast = torch.compile(step, backend="triweld", mode="reduce-overhead")
    weight, gradient = sample(16, 16), sample(16, 16)
    copy = weight.clone()
    for _ in range(5):
        assert_same(fast(weight, gradient), step(copy, gradient), atol=1e-3)
        assert_same(weight, copy, atol=1e-4)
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
    def capture(work):
        work()
        raise torch.OutOfMemoryError

    gpu.capture, (program, run), x = capture, replaying(TEXT), sample(4, 8)
    for _ in range(5):
        assert_same(run(x), tw.evaluate(program, x))
