"""Real CUDA graphs and streams, beside other threads and within the user's own graphs."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import triweld as tw
from tests.helpers import assert_same, compiled, sample
from tests.runtime.cuda.real import (
    count_replays,
    in_its_own_process,
    on_a_gpu,
    on_a_new_thread,
    relative_error,
)

pytestmark = on_a_gpu


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch)


def recorded(function, **options):
    return compiled(function, mode="reduce-overhead", **options)


def mixer(x, w, rate=0.0):
    return F.dropout((x @ w / 8).softmax(1), rate) @ w.sin()


def last_of(count, run, *inputs):
    """Each result leaves the GPU, so that the next call has the same addresses."""
    return [run(*inputs).cpu() for _ in range(count)][-1]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: (x.cos() @ w).tanh(), [(192, 192), (192, 192)]),
        (lambda x, w: F.conv2d(x, w).tanh(), [(4, 24, 20, 20), (24, 24, 3, 3)]),
    ],
    ids=["cuBLAS", "cuDNN"],
)
@in_its_own_process
def test_a_thread_that_is_new_to_a_library_records_its_calls(function, shapes, replays):
    torch.backends.cudnn.benchmark = True
    run, inputs = (
        recorded(function, gemm="library", convolution="library"),
        [sample(*n) for n in shapes],
    )
    want = function(*inputs).cpu()
    last_of(2, run, *inputs)
    assert_same(on_a_new_thread(lambda: last_of(4, run, *inputs)), want, atol=1e-3)
    assert replays


def interrupt_the_next_capture(monkeypatch, work):
    """A thread that did not exist when the capture began does `work` before it ends."""
    end, outcomes = torch.cuda.CUDAGraph.capture_end, []

    def attempt():
        try:
            return work()
        except RuntimeError as error:
            return error

    def interrupted(graph):
        outcomes.extend([] if outcomes else [on_a_new_thread(attempt)])
        end(graph)

    on_a_new_thread(work)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", interrupted)
    return outcomes


@in_its_own_process
def test_another_thread_draws_its_usual_numbers_during_a_capture(monkeypatch, replays):
    run, x, w = recorded(mixer, gemm="triton"), sample(192, 192), sample(192, 192)
    drawn = interrupt_the_next_capture(monkeypatch, lambda: torch.rand(5, device="cuda"))
    run(x, w)
    torch.manual_seed(1)
    assert_same(last_of(6, run, x, w), mixer(x, w).cpu(), atol=1e-4)
    drawn.append(torch.rand(5, device="cuda"))
    torch.manual_seed(1)
    assert_same(drawn, [torch.rand(5, device="cuda") for _ in range(2)])
    assert replays


@pytest.mark.parametrize("rate", [0.0, 1e-9], ids=["plain", "drawing"])
@in_its_own_process
def test_the_process_outlives_a_capture_that_another_thread_spoils(rate, monkeypatch, replays):
    x, w = sample(192, 192), sample(192, 192)
    outcomes = interrupt_the_next_capture(monkeypatch, torch.cuda.synchronize)
    for _ in range(2):  # the second program has to be recorded as if nothing had happened
        run = recorded(lambda x, w: mixer(x, w, rate))
        assert_same(last_of(6, run, x, w), mixer(x, w).cpu(), atol=1e-4)
        assert torch.rand(99, device="cuda").std() > 0.1
    assert outcomes and replays
    reserved = torch.empty(1 << 28, device="cuda").nbytes
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


@in_its_own_process
def test_a_thread_that_draws_and_synchronises_meets_no_capture(replays):
    def busy():
        while not has_ended.is_set():
            try:
                torch.rand(5, device="cuda"), torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    has_ended, errors, x, w = threading.Event(), [], sample(192, 192), sample(192, 192)
    run = recorded(lambda x, w: mixer(x, w, 1e-9))
    run(x, w)
    (thread := threading.Thread(target=busy, daemon=True)).start()
    got = last_of(50, run, x, w)
    has_ended.set()
    thread.join()
    assert_same([got, last_of(4, run, x, w)], [mixer(x, w).cpu()] * 2, atol=1e-4)
    assert replays and not errors


@in_its_own_process
def test_both_halves_are_recorded_beside_a_data_loader(replays):
    run, w = recorded(lambda x, w: mixer(x, w).sum()), sample(192, 192, grad=True)
    rows, x = torch.randn(16 * 192, 192), sample(192, 192)
    loader = torch.utils.data.DataLoader(rows, 192, num_workers=1, pin_memory=True)
    for step, batch in enumerate(loader):
        replays.clear()
        got = torch.autograd.grad(run(x.copy_(batch), w), w)[0].cpu()
        assert step < 12 or len(replays) == 2
    assert relative_error(got, torch.autograd.grad(mixer(x, w).sum(), w)[0]) < 1e-4


def scaled_by_a_constant():
    b = tw.NetBuilder()
    x, w = (b.create_input("float32", (2048,), name, const=name == "w") for name in "xw")
    return tw.compile(b.build(x * b.tanh(w)))


@in_its_own_process
def test_a_second_stream_waits_for_the_work_on_constants():
    run, x, old, new = scaled_by_a_constant(), sample(2048), sample(2048), sample(2048)
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    run(x, old)
    for stream in (slow, quick):  # loading a kernel or growing a pool would synchronise
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1), run(x)
    run.bind(w=new)
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(10**9), run(x)
    with torch.cuda.stream(quick):
        got = run(x).cpu()
    assert_same(got, (x * new.tanh()).cpu())


@pytest.mark.parametrize("is_bound", [False, True])
@in_its_own_process
def test_work_on_constants_that_was_only_recorded_is_not_kept(is_bound):
    run, x, w = scaled_by_a_constant(), sample(2048), sample(2048)
    scaled_by_a_constant()(x, x)  # it loads the kernels
    if is_bound:
        run.bind(w=w)
    inputs = [x] if is_bound else [x, w]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(*inputs)
    assert_same(run(*inputs), x * w.tanh())
    graph.replay()
    assert_same(replayed, x * w.tanh())


@pytest.mark.parametrize("factor", [0.3, torch.tensor(0.3)], ids=["number", "tensor"])
@in_its_own_process
def test_the_users_graph_takes_a_scalar_from_the_host(factor):
    run, x = tw.compile(tw.parse("x: f32[2048]; k: f32[()]; return multiply(x, k)")), sample(2048)
    run(x, factor)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(x, factor)
    x.normal_()
    graph.replay()
    assert_same(y, x * 0.3)


@in_its_own_process
def test_the_users_graph_takes_a_whole_training_step():
    def loss(x, w):
        return (mixer(x, w)[:, :2] * torch.tensor([0.5, 4.0], device="cuda")).sum()

    run, x, w = recorded(loss), sample(96, 192), sample(192, 192, grad=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.autograd.grad(run(x, w), w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (got,) = torch.autograd.grad(run(x, w), w)
    x.normal_()
    graph.replay()
    assert relative_error(got, torch.autograd.grad(loss(x, w), w)[0]) < 1e-4


@in_its_own_process
def test_graphs_are_recorded_in_inference_mode_and_after_it(replays):
    run, x, w = recorded(lambda x, w: mixer(x, w, 0.5)), sample(192, 192), sample(192, 192)
    for mode in (torch.inference_mode, torch.no_grad):
        replays.clear()
        with mode():
            assert not torch.equal(last_of(5, run, x, w), last_of(1, run, x, w)) and replays


def test_replays_follow_the_seed_as_plain_launches_do(replays):
    def four_from_a_seed():
        torch.manual_seed(11)
        return torch.stack([run(x, w).cpu() for _ in range(4)])

    run, x, w = recorded(lambda x, w: mixer(x, w, 0.5)), sample(192, 192), sample(192, 192)
    run(x, w)
    mixed, replayed = four_from_a_seed(), four_from_a_seed()
    assert torch.equal(mixed, replayed) and not torch.equal(*replayed[2:]) and replays


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_mask_of_a_replayed_dropout(use_reentrant):
    run, x = recorded(lambda x: F.dropout(x.exp(), 0.4)), sample(48, 192, grad=True)
    for _ in range(8):
        x.grad, y = None, checkpoint(run, x, use_reentrant=use_reentrant)
        y.sum().backward()
        assert_same(x.grad, y.detach())
        del y


@in_its_own_process
def test_descriptors_are_encoded_on_a_new_thread_and_recorded_on_a_new_stream():
    def function(x, w):
        return F.silu(x @ w) @ w

    first, x, w = (sample(2048, 2048, dtype=torch.bfloat16) / 16 for _ in range(3))
    run, want = recorded(function, gemm="triton"), function(x, w).cpu()
    run(first, w)
    assert relative_error(on_a_new_thread(lambda: run(x, w)), want) < 1e-2
    with torch.cuda.stream(torch.cuda.Stream()):
        assert relative_error(last_of(6, run, x, w), want) < 1e-2


@in_its_own_process
def test_ordered_scatters_and_sorts_are_recorded(replays):
    def function(x, rows):
        totals = x.new_zeros(70, 48).index_add(0, rows, x.cos()).sort(0).values
        every = x.flatten()
        return torch.cat([totals.flatten(), every.sort().values, every.topk(6000).values])

    torch.use_deterministic_algorithms(True, warn_only=True)
    x, rows = sample(8192, 48), torch.randint(70, (8192,), device="cuda")
    assert_same(last_of(6, recorded(function), x, rows), function(x, rows).cpu(), atol=1e-3)
    assert replays


@pytest.mark.parametrize("backend", ["FLASH", "CUDNN", "EFFICIENT"])
@in_its_own_process
def test_the_backward_of_the_librarys_attention_has_the_forwards_dropout(backend):
    """The result is linear in V, so under one mask <dV, V> is <dY, Y>."""

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.tanh(), k, v, dropout_p=0.3) * 2

    q, k, v = (sample(2, 3, 128, 64, dtype=torch.float16, grad=True) for _ in range(3))
    run = recorded(attend, fallback="allow")
    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        for mode in [contextlib.nullcontext] * 8 + [torch.no_grad] * 4:
            with mode():
                y = run(q, k, v)
            assert y.isfinite().all()
            if y.requires_grad:
                by_v = torch.autograd.grad(y, v, y.detach())[0].float().mul(v).sum().item()
                assert by_v == pytest.approx(y.float().square().sum().item(), rel=5e-3)
            del y
