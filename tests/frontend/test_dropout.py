"""The generator that dropout draws from."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import compiled
from triweld.support.philox import philox_2x32
from triweld.tools import sass


def drawing(shape, stream, attrs=", bits=True"):
    return tw.parse(
        f"def draw(seed: i64[()]):\n    return random(seed, shape={shape}, stream={stream}{attrs})"
    )


def test_it_gives_the_known_answers_of_random123():
    assert philox_2x32(0, 0, 0) == 0x257A3673
    assert philox_2x32(0x13198A2E, 0x243F6A88, 0x85A308D3) == 0xBEDBBE6B


def test_every_engine_draws_the_same_bits(every_engine):
    program, seed = drawing((5, 301), 3), torch.tensor(2**61 + 12345)
    assert torch.equal(tw.compile(program)(seed).cpu(), tw.evaluate(program, seed))


def test_neighbouring_elements_streams_and_seeds_are_uncorrelated():
    def signs(stream, seed):
        return tw.evaluate(drawing((512, 512), stream), torch.tensor(seed)).sign().float()

    first = signs(1, 0)
    shifted = [first.roll(2**k) for k in range(17)]
    others = [torch.ones_like(first), signs(2, 0), signs(1, 1), signs(1, 2**32), *shifted]
    assert max((first * other).mean().abs() for other in others) < 4 / 512  # standard deviations


@pytest.mark.parametrize("probability", [0.1, 1e-12, 1.0])
def test_it_drops_its_share(probability):
    dropped = compiled(lambda x: F.dropout(x, probability))(torch.ones(1 << 16)) == 0
    assert dropped.float().mean().item() == pytest.approx(probability, abs=0.005)


def test_a_program_that_does_not_ask_for_it_keeps_its_numbers():
    text = "def f(x: f32[99], s: i64[()]):\n    return dropout(x, s, probability=0.5, stream=3)"
    seed = torch.tensor(7)
    is_kept = tw.compile(tw.parse(text))(torch.ones(99), seed) != 0
    assert torch.equal(is_kept, tw.evaluate(drawing((99,), 3, ""), seed) >= 0.5)


def test_attention_drops_the_same_weights_in_its_backward(simulated):
    """With V as the identity the result is the weights, and V's gradient their column sums."""

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3)

    q, k, v = torch.randn(70, 16).half(), torch.randn(32, 16).half(), torch.eye(32).half()
    weights = compiled(attend, target="sm_90")(q, k, v.requires_grad_())
    (by_v,) = torch.autograd.grad(weights.sum(), v)
    assert 0.25 < (weights == 0).float().mean() < 0.35
    torch.testing.assert_close(by_v[:, 0], weights.sum(0), rtol=5e-3, atol=5e-3)


def test_it_adds_under_25_instructions_to_a_score():
    def each_score(probability):
        heads = [torch.empty(96, 512, 64, dtype=torch.bfloat16, device="meta") for _ in "qkv"]
        report = tw.explain(
            F.scaled_dot_product_attention, *heads, None, probability, target="sm_90"
        )
        (kernel,) = report.kernels
        loops = sass.innermost_loops(sass.disassembled(kernel.compile().cubin))
        return max(map(len, loops)) / (kernel.config["J_BLOCK"] / 2)  # two threads for each row

    assert each_score(0.1) - each_score(0.0) < 25
