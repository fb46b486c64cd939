"""The quick form: a seeded sample, and proof that it would notice a fault."""

import dataclasses
import math

import pytest
import torch

from tests.helpers import DEVICE
from tests.random_programs import inference, layers, motifs
from tests.random_programs.attention import attention
from tests.random_programs.campaign import Campaign
from tests.random_programs.case import Case, Input
from tests.random_programs.check import check
from tests.random_programs.oracle import Oracle
from triweld.graph.passes import simplification


@pytest.mark.parametrize(
    ("count", "only"),
    [
        (8, motifs.aligned_product),
        (8, attention),
        (6, inference.narrow_weights),
        (3, inference.product_in_8_bits),
        (6, inference.decoding),
        (6, layers.convolution),
        (3, layers.experts),
        (3, layers.recurrence),
    ],
)
@pytest.mark.sampled(6)
def test_a_motif_agrees_with_eager(count, only, engine):
    assert_a_sample_agrees("builder", count, only, engine)


@pytest.mark.parametrize(("frontend", "count"), [("builder", 24), ("torch", 6)])
def test_a_sample_agrees_with_eager(frontend, count, engine):
    assert_a_sample_agrees(frontend, count, None, engine)


def assert_a_sample_agrees(frontend, count, only, engine):
    campaign = Campaign(gpu_every=count, engine="native" if engine == "native" else "checked")
    count //= 1 if engine == "checked" else 3  # the others have to compile every kernel
    campaign.run(frontend, count, seed=0, only=only, shrink=False)
    assert campaign.counts["passed"] == count


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the compiled code has run on the GPU itself")
@pytest.mark.parametrize(
    ("count", "only"), [(12, None), (3, motifs.aligned_product), (3, attention)]
)
@pytest.mark.sampled(2)
def test_a_sample_agrees_as_it_is_compiled(count, only):
    campaign = Campaign(gpu_every=count, engine="ptx")
    campaign.run("builder", count, seed=1, only=only, shrink=False)
    assert campaign.counts["passed"] == count


def case_of(*lines, dtype="f32", values="normal"):
    return Case("builder", (Input("x", dtype, (5, 40), values=values),), lines, ("y",))


def test_a_rounding_that_a_pass_skips_is_noticed(monkeypatch):
    case = case_of("y = cast(cast(x, f16), f32) * 3")
    check(case)
    monkeypatch.setattr(simplification, "_holds_exactly", lambda wide, narrow: True)
    with pytest.raises(AssertionError, match="fused, call 0: result 0"):
        check(case)


@pytest.mark.parametrize(
    ("line", "dtype", "error"),
    [
        ("y = x * x + 1", "f64", 2**-52),
        ("y = x * x + 1", "bf16", 2**-7),
        ("y = softmax(x, -1)", "f32", 2e-4),
        ("y = x @ swap(x)", "f64", 1e-12),
        ("y = x @ swap(x)", "f16", 2e-2),
    ],
)
def test_a_small_error_in_one_element_is_noticed(line, dtype, error):
    oracle = Oracle(case_of(line, dtype=dtype), 0)
    y, x = (tensor.clone() for tensor in oracle.wanted)
    y.view(-1)[y.argmax()] *= 1 + error
    assert "(1 of" in oracle.difference([y, x])


def test_a_lost_nan_is_noticed():
    oracle = Oracle(case_of("y = sum(x / x, [1], False)", values="coarse"), 0)
    y, x = oracle.wanted
    assert y.isnan().any()
    assert oracle.difference([y.nan_to_num(), x])


def test_what_turns_on_the_order_of_a_sum_is_let_pass():
    oracle = Oracle(case_of("y = sum(x - mean(x, [1], True), [1], False) > 0"), 0)
    y, x = oracle.wanted
    assert oracle.difference([torch.logical_not(y), x]) is None


def test_only_a_sum_of_matmuls_with_no_other_reader_may_be_rounded_once():
    """Each product alone overflows."""
    lines = (
        "a = cat([full([5, 1], 1024, x), full([5, 1], 1, x)], 1)",
        "b = cat([full([1, 3], 128, x), full([1, 3], 1, x)], 0)",
        "p = a @ b",
        "y = p + a[:, :1] @ -b[:1]",
    )
    case = case_of(*lines, dtype="f16")
    y, x = Oracle(case, 0).wanted
    assert Oracle(case, 0).difference([torch.ones_like(y), x]) is None
    shared = Oracle(dataclasses.replace(case, outputs=("y", "p")), 0)
    assert shared.difference([torch.ones_like(y), *shared.wanted[1:]])


def test_a_bf16_matmul_that_is_three_percent_too_large_is_noticed():
    oracle = Oracle(case_of("y = x @ swap(x)", dtype="bf16"), 0)
    y, x = oracle.wanted
    assert "root mean square" in oracle.difference([y * 1.03, x])


def attention_beside(*lines):
    inputs = Input("x", "f32", (24, 8)), Input("other", "bf16", (5, 4))
    masked = "where(x @ swap(x) > -2, x @ swap(x), -1e9)"
    lines = f"y = softmax({masked}, -1) @ x", *lines
    return Oracle(Case("builder", inputs, lines, tuple(line[0] for line in lines)), 0)


def test_an_unused_bf16_input_does_not_excuse_fp32_attention():
    oracle = attention_beside()
    y, *inputs = oracle.wanted
    assert oracle.difference([y * 1.03, *inputs])
    assert oracle.difference([y * (1 + 1e-6), *inputs]) is None


def test_attention_does_not_excuse_a_lost_nan_in_another_result():
    oracle = attention_beside("z = (other * 0) / (other * 0)")
    y, z, *inputs = oracle.wanted
    assert z.isnan().all() and oracle.difference([y, z.nan_to_num(), *inputs])


def causal_attention(poisoned, gradients=()):
    """The last key or value is a NaN, and only the last query sees it."""
    inputs = [Input(name, "f32", (40, 8)) for name in ("q", "k", "v", "dy")]
    lines = (
        "i = arange(40, q)",
        f"{poisoned} = {poisoned} + where(i[:, None] == 39, full([], inf, q) * 0, 0)",
        "mask = where(i <= i[:, None], 0, full([], -inf, q))",
        "y = softmax(q @ swap(k) + mask, -1) @ v",
    )
    case = Case("builder", tuple(inputs), lines, ("y",), gradients=gradients)
    clean = dataclasses.replace(case, lines=lines[:1] + lines[2:])
    return Oracle(case, 0), Oracle(clean, 0).wanted


@pytest.mark.parametrize("poisoned", ["k", "v"])
@pytest.mark.parametrize("position", [0, 1], ids=["output", "gradient"])
def test_where_a_masked_nan_spreads_in_eager_only_the_right_number_passes(poisoned, position):
    oracle, clean = causal_attention(poisoned, gradients=("q",))
    results, right = list(oracle.wanted), clean[position].clone()
    assert results[position].isnan().all()

    def passes(x):
        return oracle.difference([*results[:position], x, *results[position + 1 :]]) is None

    assert not passes(right)  # the last row has to be NaN
    right[-1] = math.nan
    assert passes(right) and passes(results[position])
    assert not passes(right * 1.001) and not passes(right * 0)


def test_an_infinite_weight_over_padding_may_add_nothing():
    inputs = Input("x", "f64", (1, 1, 4, 4)), Input("w", "f64", (1, 1, 3, 3))
    lines = ("y = conv(x, w + where(arange(3, w) == 0, full([], inf, w), 0), 1, 1, 1, 1)",)
    oracle = Oracle(Case("builder", inputs, lines, ("y",)), 0)
    y, x, w = oracle.wanted
    right = y.clone()
    right[..., 0] = torch.nn.functional.conv2d(x, w, padding=1)[..., 0]
    assert y[..., 0].isnan().all() and oracle.difference([right, x, w]) is None
    assert oracle.difference([right * 1.001, x, w])


def test_a_tie_is_let_pass_only_where_noise_reaches_it():
    oracle = Oracle(case_of("y = mean(x, [1], True) * 40 - sum(x, [1], True) == x * 1e-9"), 0)
    y, x = oracle.wanted
    assert oracle.difference([torch.ones_like(y), x]) is None
    oracle = Oracle(case_of("y = sum(x, [1], True) == x"), 0)
    assert oracle.difference([torch.ones_like(y), x])
