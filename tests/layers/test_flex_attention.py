"""FlexAttention in Triweld's own attention kernels."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import triweld as tw
from benchmarks.workloads import layers
from tests.helpers import DEVICE, assert_fits_the_gpu, assert_same, compiled, sample


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    """torch refuses gradients on a CPU, and meta tensors, before any backend sees the call."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def written_out(q, k, v, score_mod, is_kept):
    """The result and the log-sum-exp, in fp64."""
    dtype, repeats = q.dtype, q.size(1) // k.size(1)
    q, k, v = (x.double().repeat_interleave(n, 1) for x, n in ((q, 1), (k, repeats), (v, repeats)))
    scores = q @ k.mT / math.sqrt(q.size(-1))
    at = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in scores.shape), indexing="ij")
    scores = score_mod(scores, *at).masked_fill(~is_kept(*at), -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    result = (scores.softmax(-1) @ v).masked_fill(is_empty, 0)
    return result.to(dtype), scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf).float()


def unchanged(score, *positions):
    return score


def documents(tokens):
    """Two sequences of packed documents. The first ends in padding, which sees nothing."""
    ids = torch.arange(tokens, device=DEVICE) // torch.tensor([[70], [130]], device=DEVICE)
    ids[0, -9:] = -1
    return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (k <= q) & (ids[b, q] >= 0)


def heads(tokens, dtype=torch.float32, grad=False):
    return [sample(2, n, tokens, 16, dtype=dtype, grad=grad) for n in (2, 1, 1)]


@pytest.mark.sampled(1)
def test_documents_grouped_heads_and_the_log_sum_exp_train(every_engine):
    dtype = torch.bfloat16 if "sm_" in every_engine else torch.float32
    slopes, is_kept = (sample(2) / 64).requires_grad_(), documents(150)
    mask, leaves = (
        create_block_mask(is_kept, 2, None, 150, 150, DEVICE, 32),
        heads(150, dtype, True),
    )

    def biased(score, b, h, q, k):
        return score + slopes[h] * (k - q)

    def attend(q, k, v):
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        result, statistics = flex_attention(q, k, v, biased, mask, **options)
        return result, statistics.lse

    upstream, found = [sample(2, 2, 150, 16, dtype=dtype), sample(2, 2, 150)], []
    upstream[1][0, :, -9:] = 0
    for results in (compiled(attend)(*leaves), written_out(*leaves, biased, is_kept)):
        *gradients, by_slopes = torch.autograd.grad(results, [*leaves, slopes], upstream)
        found.append([*results, *gradients, (by_slopes / 1000).to(dtype)])
    assert_same(*found, **({"atol": 0.04} if dtype == torch.bfloat16 else {}))
    report = tw.explain(attend, *leaves, train=True)
    assert [step.kind for step in report.steps].count("attention") == 3


@pytest.mark.parametrize("block", [128, (64, 48)])
@pytest.mark.sampled(3)
def test_empty_blocks_are_never_read(block, every_engine):
    """A NaN there would reach the result even with no weight."""
    tokens, is_kept = 520, lambda b, h, q, k: (k < 100) | (k > 500)
    mask, (q, k, v) = create_block_mask(is_kept, 1, 1, 70, tokens, DEVICE, block), heads(tokens)
    wanted, _ = written_out(q[:, :, :70], k, v, unchanged, is_kept)
    v[:, :, 256:384] = torch.nan
    attend = compiled(
        lambda *xs: flex_attention(*xs, block_mask=mask, enable_gqa=True), gpu_tiles=True
    )
    assert_same(attend(q[:, :, :70], k, v), wanted)


def by_hand(partial, full, is_kept):
    def lists(blocks):
        counts = torch.tensor([[[len(blocks)]]], dtype=torch.int32, device=DEVICE)
        return counts, counts.new_tensor([[[[*blocks, 99, -5, 99][:3]]]])

    options = {"mask_mod": is_kept, "BLOCK_SIZE": 32, "compute_q_blocks": False}
    return BlockMask.from_kv_blocks(*lists(partial), *lists(full), seq_lengths=(32, 96), **options)


def test_a_full_block_is_not_masked_and_an_unlisted_one_is_empty(engine):
    mask, (q, k, v) = by_hand([2], [0], lambda b, h, q, k: k % 2 == 0), heads(96)
    attend = compiled(lambda *xs: flex_attention(*xs, block_mask=mask, enable_gqa=True))
    inputs = q[:, :, :32], k, v
    wanted = written_out(*inputs, unchanged, lambda b, h, q, k: (k < 32) | (k >= 64) & (k % 2 == 0))
    assert_same(attend(*inputs), wanted[0])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assert ends a GPU's context")
def test_a_block_index_out_of_range_is_an_error(engine):
    (q, k, v), mask = heads(96), by_hand([0], [1], flex.noop_mask)
    attend = compiled(lambda *xs: flex_attention(*xs, block_mask=mask, enable_gqa=True))
    for indices, index in ((mask.kv_indices, 3), (mask.full_kv_indices, -1)):
        indices[..., 0] = index
        with pytest.raises(tw.TriweldError, match="out of range"):
            attend(q[:, :, :32], k, v)
        indices[..., 0] = 0


@pytest.mark.sampled(1)
def test_symbolic_lengths_and_a_table_of_relative_positions(engine):
    table = sample(2, 17, grad=True)

    def biased(score, b, h, q, k):
        return 5 * torch.tanh(score / 5) + table[h, (k - q).clamp(-8, 8) + 8]

    def attend(q, k, v, mask):
        return flex_attention(q, k, v, biased, mask, enable_gqa=True)

    run, is_kept = compiled(attend, dynamic=True), lambda b, h, q, k: k <= q
    for tokens in (150, 140):
        leaves, mask = (
            heads(tokens, grad=True),
            create_block_mask(is_kept, 1, 1, tokens, tokens, DEVICE),
        )
        with torch.compiler.set_stance("default" if tokens == 150 else "fail_on_recompile"):
            results = run(*leaves, mask), written_out(*leaves, biased, is_kept)[0]
        assert_same(*([y, *torch.autograd.grad(y.sum() / 8, [*leaves, table])] for y in results))


def test_it_gives_what_torch_does_with_torchs_strides(engine):
    q, k, v = (sample(2, 33, 3, 16).transpose(1, 2) for _ in "qkv")
    got, want = compiled(flex_attention)(q, k, v, scale=0.3), flex_attention(q, k, v, scale=0.3)
    assert_same(got, want)
    assert got.stride() == want.stride()


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.sampled(1)
def test_training_stores_no_scores_and_fits_the_chip(target):
    with torch.device("meta"):
        attend = layers.DocumentAttention(8192, 6)
        leaves = [
            torch.empty(2, 16, 8192, 128, dtype=torch.bfloat16).requires_grad_() for _ in "qkv"
        ]
    report = tw.explain(attend, *leaves, train=True, target=target)
    assert report.peak_bytes < 5 * leaves[0].nbytes and report.bytes < 19 * leaves[0].nbytes
    assert_fits_the_gpu(report)
