"""A kernel overwrites an operand only if nothing else can reach it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import assert_same, compiled
from triweld.fusion.targets.gpu import GpuTarget
from triweld.runtime import donation

SIDE = 300  # so that a matrix is large enough to be donated


@pytest.fixture
def answers(monkeypatch):
    """What `is_unshared` says, each time that it is asked."""
    found, is_unshared = [], donation.is_unshared

    def noting(x):
        found.append(is_unshared(x))
        return found[-1]

    monkeypatch.setattr(donation, "is_unshared", noting)
    return found


def loss(x, w, labels):
    return F.cross_entropy(x @ w, labels)


def training_inputs():
    x, w = torch.randn(SIDE, 8, requires_grad=True), torch.randn(8, SIDE, requires_grad=True)
    return x, w, torch.randint(SIDE, (SIDE,))


def test_a_saved_activation_becomes_its_gradient_unless_the_graph_is_retained(answers):
    *leaves, labels = training_inputs()
    want, result = (
        torch.autograd.grad(loss(*leaves, labels), leaves),
        compiled(loss)(*leaves, labels),
    )
    for is_retained in (True, True, False):
        answers.clear()
        assert_same(torch.autograd.grad(result, leaves, retain_graph=is_retained), want)
        assert answers == [not is_retained]


@pytest.mark.parametrize("is_kept", [False, True])
def test_logits_from_before_a_graph_break_are_overwritten_unless_they_are_kept(answers, is_kept):
    def function(x, w, labels):
        logits = x.view(2, -1, 8) @ w
        torch._dynamo.graph_break()
        return F.cross_entropy(logits.flatten(0, 1), labels), logits if is_kept else None

    *leaves, _ = inputs = training_inputs()
    got, want = compiled(function, fullgraph=False)(*inputs), function(*inputs)
    assert_same(*(torch.autograd.grad(x[0], leaves) for x in (got, want)))
    assert_same(got[1:], want[1:])
    assert answers == [not is_kept]


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_gpu_overwrites_nothing_that_another_stream_may_read(
    gpu, monkeypatch, answers, is_returned
):
    def function(x, w):
        logits = x @ w
        return F.cross_entropy(logits, labels), logits[1:] if is_returned else None

    monkeypatch.setattr(donation, "is_for_this_process_alone", bool)  # the stub's memory is lent
    monkeypatch.setattr(GpuTarget, "smallest_donated_bytes", 64 * 32 * 4)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((64, 16), (16, 32))]
    labels = torch.randint(32, (64,))
    got, want = compiled(function)(*leaves)[0], function(*leaves)[0]
    assert_same(*(torch.autograd.grad(x, leaves) for x in (got, want)))
    assert answers == [not is_returned]


def test_an_activation_that_a_hook_keeps_is_left_alone():
    inputs, kept = training_inputs(), []

    def pack(x):
        kept.append((x.detach(), x.detach().clone()))
        return kept[-1][0].detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        compiled(loss)(*inputs).backward()
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_a_librarys_result_is_overwritten(answers):
    def function(x, w):
        return F.conv2d(x, w).relu()

    inputs = torch.randn(2, 2, SIDE, SIDE), torch.randn(2, 2, 3, 3)
    assert_same(compiled(function)(*inputs), function(*inputs))
    assert answers == [True]


def test_a_callers_tensor_is_left_alone():
    x = torch.randn(SIDE, SIDE)
    before = x.clone()
    for run in (compiled(torch.exp), tw.compile(tw.parse("x: f32[n, n]; return exp(x)"))):
        assert_same(run(x), before.exp())
        assert torch.equal(x, before)


@pytest.mark.parametrize(
    "hold",
    [lambda x: x, lambda x: x[1:], torch.detach, torch.Tensor.untyped_storage],
    ids=["itself", "view", "detached", "storage"],
)
def test_any_other_way_to_a_tensor_counts(hold):
    x = torch.ones(4)
    is_lone = donation.is_unshared(x := x.detach())
    held = hold(x)
    is_still_lone = donation.is_unshared(x := x.detach())
    assert held is not None and (is_lone, is_still_lone) == (True, False)


def test_memory_that_torch_does_not_own_counts_as_shared():
    borrowed, shared = torch.from_numpy(np.ones(4)), torch.ones(4).share_memory_()
    found = donation.is_unshared(borrowed), donation.is_unshared(shared)
    assert found == (False, False)


@pytest.mark.parametrize(
    "use", [lambda y: y + y.T, lambda y: y - y[:1], lambda y: y.flip(0), lambda y: y.cumsum(1) / y]
)
def test_only_an_operand_that_is_read_where_it_is_written_is_overwritten(use):
    def function(x):
        return use(x.topk(SIDE, sorted=False).values)  # a library call

    x = torch.rand(SIDE, SIDE) + 1
    assert_same(compiled(function)(x), function(x))


def test_a_donors_buffer_is_not_given_away_a_second_time():
    def function(x):
        y = x.exp().sin()
        return (y.cos() * y).tanh()

    x = torch.randn(SIDE, SIDE)
    assert_same(compiled(function, fuse=False)(x), function(x))


@pytest.mark.parametrize("is_multiplied", [False, True])
@pytest.mark.parametrize("depth", [24, 1100])
def test_a_gemm_overwrites_its_residual_unless_it_multiplies_that(depth, is_multiplied, answers):
    def function(x, w, h, v):
        residual = torch.fft.irfft(x)  # a library's result
        return residual + (residual @ w if is_multiplied else h @ v)

    x = torch.randn(SIDE + 1, SIDE // 2 + 1, dtype=torch.complex64)
    shapes = (SIDE, SIDE), (SIDE + 1, depth), (depth, SIDE)
    inputs = x, *(torch.randn(shape) / 8 for shape in shapes)
    assert_same(compiled(function, gemm="triton")(*inputs), function(*inputs))
    assert answers == [True] * (not is_multiplied)
