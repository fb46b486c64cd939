"""Attention that becomes no kernel still has its scores, and their gradient, in fp32."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import triweld as tw
from tests.fusion.attention.accuracy import assert_errs_like_eager
from tests.helpers import DEVICE, assert_same, compiled, sample

sdpa = F.scaled_dot_product_attention
# The width of a head, and options.
UNFUSED = {"wide": (320, {}), "no fusion": (64, {"fuse": False}), "level 1": (64, {"level": 1})}


def overflowing(width):
    """Products of about 100,000, which fp16 cannot hold until they are scaled."""
    return [(sample(1, 2, 24, width) / 100 + (1e5 / width) ** 0.5).half() for _ in "qkv"]


def exactly(q, k, v):
    return sdpa(q.double(), k.double(), v.double()).to(q.dtype)


@pytest.mark.parametrize("way", UNFUSED)
@pytest.mark.parametrize("attend", [sdpa, flex_attention], ids=["sdpa", "flex"])
@pytest.mark.sampled(4)
def test_scores_do_not_overflow(attend, way, native):
    width, options = UNFUSED[way]
    heads = overflowing(width)
    run = compiled(lambda q, k, v: attend(q, k, v), attention="kernel", **options)
    assert_same(run(*heads), exactly(*heads))


@pytest.mark.parametrize("way", UNFUSED)
def test_the_builders_scores_do_not_overflow(way, native):
    (width, options), b = UNFUSED[way], tw.NetBuilder()
    heads = overflowing(width)
    program = b.build(b.attention(*(b.create_input("float16", x.shape) for x in heads)))
    assert_same(tw.compile(program, **options)(*heads), exactly(*heads))


@pytest.mark.parametrize("way", UNFUSED)
@pytest.mark.sampled(2)
def test_training_errs_like_eager(way, native):
    width, options = UNFUSED[way]
    heads = [(3 * sample(2, 2, 48, width)).bfloat16() for _ in "qkv"]
    run = compiled(lambda q, k, v: sdpa(q, k, v), attention="kernel", **options)
    assert_errs_like_eager(run, sdpa, heads)


def test_the_gradient_of_the_weights_does_not_overflow(native):
    q, k, v = sample(3, 1, 2, 24, 320, dtype=torch.half)
    leaves = [x.requires_grad_() for x in (q, k, v / 8 + 8)]
    upstream = torch.full_like(q, 32)
    run = compiled(lambda q, k, v: sdpa(q, k, v), attention="kernel")
    got, want = (torch.autograd.grad(f(*leaves), leaves, upstream) for f in (run, exactly))
    assert_same(got, want, atol=0.05)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_for_each_sample_pass_through_it(native):
    def gradients(q, k, v):
        loss = torch.func.grad(lambda q, k, v: sdpa(q, k, v).float().square().sum())
        return torch.vmap(loss)(q, k, v)

    heads = torch.randn(3, 2, 1, 2, 8, 16).to(DEVICE, torch.half).unbind()
    run = compiled(gradients, attention="kernel")
    assert_same(run(*heads), gradients(*heads), atol=0.02)


def test_the_builders_gradient_of_the_weights_does_not_overflow(native):
    q, k, v = sample(3, 1, 2, 24, 320, dtype=torch.half)
    b, leaves = tw.NetBuilder(), [x.requires_grad_() for x in (q, k, v / 8 + 8)]
    inputs = [b.create_input("float16", q.shape) for _ in leaves]
    run = tw.compile(b.build(b.grad(b.attention(*inputs) * 32, inputs)))
    want = torch.autograd.grad(exactly(*leaves), leaves, torch.full_like(q, 32))
    assert_same(run(*(x.detach() for x in leaves)), want, atol=0.05)
