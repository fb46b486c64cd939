"""A forward and its backward are compiled apart, so a call may unfuse only one of them."""

import math

import pytest
import torch

import triweld as tw
from tests.helpers import compiled, sample
from triweld.fusion.attention.fusing import fuse_attention
from triweld.graph.program import inline

SCORES = {
    "plain": lambda s, bias: s,
    "scaled and masked": lambda s, bias: (s / 0.7).masked_fill(bias > 1, -math.inf),
    "scaled after a sum": lambda s, bias: (s * 0.9 + bias) * 1.1,
    "capped": lambda s, bias: 50 * (s / 50).tanh(),
    "in fp32": lambda s, bias: s.float() * 0.9,
}


@pytest.mark.parametrize("fused", ["forward", "backward"])
@pytest.mark.parametrize("name", SCORES)
def test_the_weights_that_a_backward_makes_again_sum_to_one(name, fused, monkeypatch):
    """Large scores are rounded coarsely, so each half has to round them alike."""

    def function(q, k, v, bias):
        return SCORES[name](q @ k.mT, bias).softmax(-1).to(v.dtype) @ v

    def unfused(program):
        return program.rebuild(lambda x: (body := tw.body_of(x)) and inline(body, x.operands))

    def fuse_one_half(program, context):
        return fuse(program, context) if program.name in ("joint", fused) else unfused(program)

    fuse = fuse_attention.function
    monkeypatch.setattr(fuse_attention, "function", fuse_one_half)
    q, k, v = (sample(40, 16, dtype=torch.bfloat16) * 3 for _ in range(3))
    y = compiled(function)(q, k, v.requires_grad_(), sample(40, 40, dtype=torch.bfloat16))
    (by_v,) = torch.autograd.grad(y[::8].sum(), v)
    assert by_v[:, 0].float().sum().item() == pytest.approx(5, abs=0.02)


def test_attention_becomes_kernels_once_for_both_halves():
    heads = [sample(2, 64, 16, dtype=torch.half, grad=True) for _ in "qkv"]
    report = tw.explain(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *heads, train=True)
    changed = (x for x in report.passes if x.name == "fuse_attention" and x.after is not x.before)
    assert [x.before.name for x in changed] == ["joint"]
    assert [x.kind for x in report.kernels].count("attention") == 3
