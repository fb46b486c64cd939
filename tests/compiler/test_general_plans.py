"""After a first call with symbolic sizes, no other size compiles anything."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import assert_same, compiled
from tests.ptx.engine import simulating
from triweld.compiler.general import in_classes
from triweld.compiler.planner import Planner


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *call: made.append(plan(*call)) or made[-1])
    return made


def block(x, w):
    heads = F.layer_norm(x @ w, (32,)).view(*x.shape[:2], 2, 16).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return (y.softmax(2).cumsum(2) + y.mean((0, 2), keepdim=True)).transpose(2, 3).contiguous()


def test_one_plan_serves_every_size_of_a_training_step(native, plans):
    fast, w = compiled(block, dynamic=True), torch.nn.Parameter(torch.randn(24, 32))
    for shape in [(3, 20), (2, 2), (5, 16), (2, 700), (300, 3), (16, 128)]:
        x = torch.randn(*shape, 24)
        got, want = ([y := f(x, w), *torch.autograd.grad(y.sin().sum(), w)] for f in (fast, block))
        assert_same(got, want, rtol=1e-3, atol=2e-3)
    assert len(plans) == 2


TEXTS = [
    "return softmax(x, axis=1), reduce_var(x, axes=(0,)), argmax(x, axes=(1,))",
    "return relu(matmul(x, x, transpose_y=True)), cumsum(transpose(x, order=(1, 0)), axis=1)",
]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("engine", ["native", "sm_90"])
def test_rows_and_columns_may_both_grow(text, engine, native, plans, request):
    if engine == "sm_90":
        request.getfixturevalue("simulated")
    run = tw.compile(program := tw.parse(f"x: f32[m, n]; {text}"))
    for shape in [(16, 16), (2, 1), (3, 300), (70, 17), (32, 48)]:
        x = torch.randn(shape)
        assert_same(run(x), tw.evaluate(program, x), atol=1e-4)
    assert len(plans) == (1 if engine == "native" else 2)  # a GPU keeps one for the first class


def test_a_gpus_general_plan_counts_in_32_bits_and_refuses_what_needs_more(plans):
    with simulating():
        tw.compile(tw.parse("x: f16[m, n]; return exp(x)"))(torch.randn(3, 5).half())
    assert "int64" not in plans[-1].kernels[0].function
    for side, fits in [(46000, True), (47000, False)]:
        x = torch.empty(side, side, dtype=torch.float16, device="meta")
        objection = plans[-1].objection([x], {"m": side, "n": side}, x.device)
        assert objection is None if fits else "32 bits" in objection


def test_a_head_dimension_keeps_its_size_class(native, plans):
    def attend(q):
        return (q @ q.mT).softmax(-1) @ q

    fast = compiled(attend, dynamic=True)
    for shape, count in [((2, 9, 12), 1), ((3, 200, 10), 1), ((2, 9, 40), 2), ((4, 5, 13), 2)]:
        q = torch.randn(shape) / 2
        assert_same(fast(q), attend(q))
        assert len(plans) == count


def test_dynamos_bounds_narrow_the_plan(native, plans):
    fast, x = compiled(torch.exp, dynamic=None), torch.randn(9, 8)
    torch._dynamo.mark_dynamic(x, 0, min=4, max=50)
    assert_same(fast(x), x.exp())
    assert [(each.low, each.high) for each in plans[0].sizes.values()] == [(4, 50)]


def test_with_specialise_each_class_has_its_own(native, plans):
    run = tw.compile(tw.parse("x: f32[n]; return exp(x)"), specialise=True)
    for n in (3, 5, 40, 50):
        assert_same(run(torch.ones(n)), torch.ones(n).exp())
    assert len(plans) == 2


def test_a_program_compiles_ahead_for_its_declared_ranges(native, plans):
    run = tw.compile(program := tw.parse("x: f32[m, n]; return softmax(x, axis=1)"))
    run.prepare(m=4, n=range(1, 50))
    assert len(plans) == 3
    for n in (1, 16, 17, 32, 49):
        assert_same(run(x := torch.randn(4, n)), tw.evaluate(program, x))
    assert len(plans) == 3
    assert_same(run(x := torch.randn(5, 99)), tw.evaluate(program, x))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"n": 4, "k": 2}, "size 'k'"),
        ({}, "needs a value or a range for the size 'n'"),
        ({"n": range(9, 2, -1)}, "a value or a rising range"),
        ({"n": "8"}, "a value or a rising range, not '8'"),
    ],
)
def test_bad_ranges_are_refused(sizes, cause):
    with pytest.raises(tw.TriweldError, match=cause):
        tw.compile(tw.parse("x: f32[n]; return exp(x)")).prepare(**sizes)


def test_a_range_is_cut_at_the_powers_of_two():
    parts = in_classes(range(0, 100, 8))
    assert [list(x) for x in parts] == [[8, 16], [24, 32], [40, 48, 56, 64], [72, 80, 88, 96]]
