"""What attention launches and stores, and what its kernels compile to."""

import math

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.fusion.attention import spellings
from tests.fusion.attention.spellings import scores
from tests.helpers import (
    DEVICE,
    assert_fits_the_gpu,
    assert_same,
    compiled,
    sample,
)


def planned(function, *shapes, **options):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return tw.explain(function, *(x.requires_grad_() for x in inputs), **options)


def kinds_of(report):
    return [step.kind for step in report.steps]


def with_dropout(q, k, v):
    return F.dropout(scores(q, k).softmax(-1), 0.1) @ v


@pytest.mark.parametrize("function", [spellings.alibi, with_dropout])
def test_memory_grows_linearly_with_length(function):
    short, long = (planned(function, *[(1, 8, n, 64)] * 3, train=True) for n in (4096, 65536))
    assert long.peak_bytes <= 16 * short.peak_bytes
    assert long.bytes <= 16 * short.bytes


@pytest.mark.parametrize(
    ("function", "size"),
    [(with_dropout, 40), (spellings.causal, 80), (spellings.causal, 256)],
)
@pytest.mark.sampled(1)
def test_ragged_kernels_use_wgmma_and_do_not_spill(function, size):
    report = planned(function, *[(4, 16, 2000, size)] * 3, train=True, target="sm_90")
    has_wgmma = ["wgmma" in x.compile().ptx for x in report.kernels if x.kind == "attention"]
    assert has_wgmma == [True] * (3 if size <= 128 else 4)
    assert_fits_the_gpu(report)


def test_a_sliding_window_compares_positions_in_32_bits():
    """In 64 bits, wide heads spill on Triton 3.9."""

    def function(q, k, v):
        at = torch.arange(q.size(-2), device=q.device)
        is_seen = (at > at[:, None] - 512) & (at <= at[:, None])
        return scores(q, k).masked_fill(~is_seen, -math.inf).softmax(-1) @ v

    (kernel,) = planned(function, *[(1, 8, 2048, 256)] * 3, target="sm_90").kernels
    assert "int64" not in kernel.source[kernel.source.index("for start in") :]


def test_the_gradient_of_a_bias_is_summed_over_the_batch_in_registers():
    def function(q, k, v, bias):
        return (scores(q, k) + bias).softmax(-1) @ v

    report = planned(function, *[(32, 4, 1024, 64)] * 3, (4, 1024, 1024), train=True)
    assert report.peak_bytes < 32 * 4 * 1024 * 1024
    (summing,) = (x for x in report.kernels if "for step in" in x.source)
    assert summing.compile().fits(report.target)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_single_query_compiles(target):
    report = planned(spellings.alibi, (4, 8, 1, 128), *[(4, 8, 9000, 128)] * 2, target=target)
    assert kinds_of(report) == ["attention", "reduction"]  # which merges the parts of the keys
    assert_fits_the_gpu(report)


def returns_its_weights(q, k, v):
    return (weights := scores(q, k).softmax(-1)) @ v, weights


def squares_its_weights(q, k, v):
    return scores(q, k).softmax(-1).square() @ v


def keeps_the_best_scores(q, k, v):
    s = scores(q, k)
    return s.masked_fill(s < s.topk(3).values[..., -1:], -math.inf).softmax(-1) @ v


def marks_the_best_score(q, k, v):
    peak = (s := scores(q, k)).amax(-1, keepdim=True)
    weights = (s - peak).exp()
    return weights @ v, (weights * (s == peak)) @ v


def normalises_the_queries(q, k, v):
    return scores(q, k).softmax(-2) @ v


@pytest.mark.parametrize(
    ("function", "size", "reason"),
    [
        (returns_its_weights, 8, "its weights are themselves needed"),
        (squares_its_weights, 8, "is not linear in the weights"),
        (normalises_the_queries, 8, "do not run over the same keys"),
        (spellings.plain, 260, "its head dimension is 260, and a kernel holds 256"),
    ],
)
def test_the_report_says_why_the_ordinary_kernels_run(function, size, reason):
    inputs = [sample(2, 9, size) for _ in range(3)]
    report = tw.explain(function, *inputs)
    assert kinds_of(report) == ["matmul", "reduction", "matmul"]
    assert any(reason in text for text in report.steps[1].reasons)
    assert_same(compiled(function)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (keeps_the_best_scores, "its scores are themselves needed"),
        (marks_the_best_score, "its scores are compared with their maximum"),
    ],
)
def test_scores_that_are_compared_with_each_other_are_made_only_once(function, reason):
    report = tw.explain(function, *(sample(2, 9, 8) for _ in range(3)))
    assert "attention" not in kinds_of(report)
    assert any(reason in text for step in report.steps for text in step.reasons)


def built(length=37, keys=45):
    b = tw.NetBuilder()
    q, k, v = (b.create_input("float32", (2, n, 24)) for n in (length, keys, keys))
    rows, columns = b.reshape(b.arange(0, q.shape[1]), (-1, 1)), b.arange(0, k.shape[1])
    logits = b.select(rows >= columns, b.matmul(q, k, transpose_y=True, alpha=0.2), -float("inf"))
    return b, b.dropout(b.softmax(logits), 0.2) @ v, [q, k, v]


@pytest.mark.parametrize("lengths", [(37, 45), ("m", "n")], ids=str)
def test_from_netbuilder_with_gradients(lengths):
    b, y, inputs = built(*lengths)
    program = b.build([y, *b.grad(b.sin(y), inputs)])
    report = tw.explain(program)
    assert [kind for kind in kinds_of(report) if kind in ("attention", "matmul")] == [
        "attention"
    ] * 3
    values = [sample(2, n, 24) for n in (37, 45, 45)]
    reread = tw.compile(tw.parse(str(report.passes[-1].after)), gpu_tiles=True)
    results = []
    for run in (lambda *x: tw.evaluate(program, *x), tw.compile(program, gpu_tiles=True), reread):
        torch.manual_seed(1)
        results.append(run(*values))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_no_keys_at_all():
    b, y, _ = built("m", "n")
    run = tw.compile(b.build(y))
    run(*(sample(2, n, 24) for n in (3, 5, 5)))
    assert_same(run(*(sample(2, n, 24) for n in (3, 0, 0))), torch.zeros(2, 3, 24, device=DEVICE))


@pytest.mark.parametrize("options", [{"fuse": False}, {"level": 1}], ids=str)
def test_it_is_a_fusion_like_any_other(options):
    report = planned(spellings.causal, *[(2, 2, 9, 8)] * 3, train=True, **options)
    assert "attention" not in kinds_of(report)
