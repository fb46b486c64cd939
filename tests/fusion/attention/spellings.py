"""Attention as people write it. Each takes heads `[batch, head, position, element]`."""

import math

import torch
import torch.nn.functional as F

INF = math.inf


def scores(q, k):
    return q @ k.mT / math.sqrt(q.size(-1))


def ages(q, k):
    """How far each key lies behind each query, when the last two are level."""
    rows, columns = (torch.arange(x.size(-2), device=q.device) for x in (q, k))
    return rows[:, None] + (k.size(-2) - q.size(-2)) - columns


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def causal(q, k, v):
    later = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).triu(1)
    return scores(q, k).masked_fill(later, -INF).softmax(-1) @ v


def causal_by_addition(q, k, v):
    mask = torch.full((q.size(-2), k.size(-2)), -INF, dtype=q.dtype, device=q.device).triu(1)
    return (scores(q, k) + mask).softmax(-1) @ v


def causal_by_a_large_number(q, k, v):
    keep = torch.ones(q.size(-2), k.size(-2), device=q.device).tril()
    return scores(q, k).masked_fill(keep == 0, -1e4).softmax(-1) @ v


def capped_window(q, k, v):
    is_seen = (ages(q, k) >= 0) & (ages(q, k) < 20)
    return torch.where(is_seen, 5 * torch.tanh(scores(q, k) / 5), -INF).softmax(-1) @ v


def window_and_first_keys(q, k, v):
    is_first = torch.arange(k.size(-2), device=q.device) < 3
    return scores(q, k).masked_fill(~(is_first | (ages(q, k).abs() < 9)), -INF).softmax(-1) @ v


def chunks(q, k, v):
    rows, columns = (torch.arange(x.size(-2), device=q.device) // 40 for x in (q, k))
    return scores(q, k).masked_fill(rows[:, None] != columns, -INF).softmax(-1) @ v


def alibi(q, k, v):
    slopes = 0.5 ** torch.arange(1, q.size(1) + 1, device=q.device)
    penalty = (slopes[:, None, None] * ages(q, k).abs()).to(q.dtype)
    return (scores(q, k) - penalty).softmax(-1) @ v


def in_fp32(q, k, v):
    wide = torch.promote_types(q.dtype, torch.float32)
    return F.softmax(scores(q, k), -1, dtype=wide).to(q.dtype) @ v


def scaled_queries(q, k, v):
    return ((q * 0.25) @ k.mT).softmax(-1) @ v


def einsum(q, k, v):
    weights = torch.einsum("bhid,bhjd->bhij", q, k).mul(0.2).softmax(-1)
    return torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2)


def keys_down(q, k, v):
    return (v.mT @ (k @ q.mT * 0.2).softmax(-2)).mT


def baddbmm(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.baddbmm(q.new_zeros(()), q, k.mT, beta=0, alpha=0.2).softmax(-1).bmm(v)


def grouped(q, k, v):
    return causal(q, *(x[:, :1].repeat_interleave(q.size(1), 1) for x in (k, v)))


def grouped_einsum(q, k, v):
    weights = torch.einsum("bgid,bjd->bgij", q, k[:, 0]).mul(0.2).softmax(-1)
    return torch.einsum("bgij,bjd->bgid", weights, v[:, 0])


def thinned_weights(q, k, v):
    """Dropout with a mask that eager can share."""
    return (scores(q, k).softmax(-1) * (ages(q, k) % 3 != 0) / 0.7) @ v


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def sdpa_grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], scale=0.3, enable_gqa=True)


def by_hand(q, k, v):
    weights = (scores(q, k) - scores(q, k).amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)) @ v


def normalised_last(q, k, v):
    logits = scores(q, k)
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return (weights @ v) / weights.sum(-1, keepdim=True)


TRAINED = [
    plain,
    causal,
    causal_by_addition,
    causal_by_a_large_number,
    capped_window,
    window_and_first_keys,
    chunks,
    alibi,
    in_fp32,
    scaled_queries,
    einsum,
    keys_down,
    baddbmm,
    grouped,
    grouped_einsum,
    thinned_weights,
    sdpa,
    sdpa_grouped,
]
ALL = [*TRAINED, by_hand, normalised_last]
