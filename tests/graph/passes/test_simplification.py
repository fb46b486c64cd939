"""`remove_identity` and `simplify`."""

import itertools

import pytest
import torch

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_same_bits, assert_unchanged
from tests.helpers import DEVICE
from triweld.graph.types import DTYPE_NAMES

INPUTS = "x: f32[2, 4]; y: f32[2, 4]; h: f16[2, 4]; i: i32[2, 4]; b: bool[2, 4]; return "


@pytest.mark.parametrize(
    ("given", "expect"),
    [
        ("identity(x)", "x"),
        ("cast(x, dtype=f32)", "x"),
        ("reshape(x, shape=(2, -1))", "x"),
        ("broadcast_to(x, shape=(2, 4))", "x"),
        ("transpose(x, order=(0, 1))", "x"),
        ("concat(x, axis=1)", "x"),
        ("narrow(x, axis=1, start=0, length=4)", "x"),
        ("overlay(y, x, axis=0, start=0)", "x"),
        ("flip(x, axes=())", "x"),
        ("scale(x)", "x"),
        ("multiply(x, 1)", "x"),
        ("multiply(1.0, h)", "h"),
        ("divide(x, 1)", "x"),
        ("add(x, -0.0)", "x"),
        ("add(0, i)", "i"),
        ("subtract(x, 0.0)", "x"),
        ("multiply(b, True)", "b"),
        ("exp(multiply(identity(subtract(x, 0)), 1))", "exp(x)"),
    ],
)
def test_an_op_that_changes_nothing_goes(given, expect):
    assert_rewrites("remove_identity", INPUTS + given, INPUTS + expect)


@pytest.mark.parametrize(
    "given",
    [
        # -0.0 + 0.0 is 0.0, and inf * 0 is NaN
        "add(x, 0.0)",
        "add(x, 0)",
        "subtract(x, -0.0)",
        "multiply(x, 0.0)",
        "subtract(x, x)",
        "divide(x, x)",
        # the operands are the other way round
        "divide(1, x)",
        "subtract(0, i)",
        # the dtype changes
        "multiply(i, 1.0)",
        "divide(i, 1)",
        "add(b, 0)",
        "scale(i)",
        "cast(x, dtype=f16)",
        # the elements move, or some are left out
        "transpose(narrow(x, axis=1, start=0, length=2), order=(1, 0))",
        "reshape(x, shape=(4, 2))",
        "flip(x, axes=(0,))",
        "overlay(y, narrow(x, axis=0, start=0, length=1), axis=0, start=0)",
        "scale(x, bias=1.0)",
    ],
)
def test_an_op_that_only_looks_idle_stays(given):
    assert_unchanged("remove_identity", INPUTS + given)


def test_a_cast_that_makes_a_tensor_of_a_number_stays():
    assert_unchanged("remove_identity", "s: number[f64[()]]; return cast(s, dtype=f64)")


CUBE = "x: f32[2, 3, 4]; i: i8[2, 1, 4]; v: f32[n]; return "


@pytest.mark.parametrize(
    ("given", "expect"),
    [
        (
            "transpose(transpose(x, order=(1, 0, 2)), order=(0, 2, 1))",
            "transpose(x, order=(1, 2, 0))",
        ),
        ("transpose(transpose(x, order=(1, 2, 0)), order=(2, 0, 1))", "x"),
        (
            "transpose(transpose(x, order=(1, 2, 0)), order=(1, 2, 0))",
            "transpose(x, order=(2, 0, 1))",
        ),
        ("reshape(reshape(x, shape=(6, 4)), shape=(3, 8))", "reshape(x, shape=(3, 8))"),
        ("reshape(reshape(x, shape=(24,)), shape=(2, 3, 4))", "x"),
        ("reshape(reshape(v, shape=(1, n)), shape=(n, 1))", "reshape(v, shape=(n, 1))"),
        (
            "broadcast_to(broadcast_to(i, shape=(2, 3, 4)), shape=(5, 2, 3, 4))",
            "broadcast_to(i, shape=(5, 2, 3, 4))",
        ),
        (
            "narrow(narrow(v, axis=0, start=1, length=7), axis=0, start=2, length=3, step=2)",
            "narrow(v, axis=0, start=3, length=3, step=2)",
        ),
        ("negative(negative(x))", "x"),
        ("cast(cast(x, dtype=f64), dtype=f32)", "x"),
        ("cast(cast(i, dtype=i32), dtype=f16)", "cast(i, dtype=f16)"),
        ("reduce_max(i, axes=(1,))", "reshape(i, shape=(2, 4))"),
        ("reduce_peak(i, axes=(1,), keepdim=True)", "i"),
        ("reduce_prod(i, axes=(1,), keepdim=True)", "cast(i, dtype=i64)"),
        ("reduce_sum(reshape(v, shape=(n, 1)), axes=(1,))", "add(v, 0)"),
    ],
)
def test_a_chain_becomes_one_op_or_none(given, expect):
    assert_rewrites("simplify", CUBE + given, CUBE + expect)


@pytest.mark.parametrize(
    "given",
    [
        "cast(cast(x, dtype=f16), dtype=f32)",
        "cast(cast(x, dtype=i32), dtype=f32)",
        "cast(cast(i, dtype=u8), dtype=i32)",
        "cast(cast(i, dtype=bool), dtype=i8)",
        "cast(cast(i, dtype=f32), dtype=u8)",
        "reshape(transpose(reshape(x, shape=(6, 4)), order=(1, 0)), shape=(2, 3, 4))",
        "narrow(narrow(x, axis=2, start=0, length=2, step=2), axis=2, start=1, length=1)",
        "narrow(narrow(x, axis=2, start=1, length=2), axis=1, start=1, length=1)",
        "reduce_sum(i, axes=(0, 1))",
        "reduce_max(v, axes=(0,))",
    ],
)
def test_a_chain_that_rounds_or_reorders_stays(given):
    assert_unchanged("simplify", CUBE + given)


def test_a_link_that_is_read_elsewhere_is_kept_for_that_reader():
    start = "x: f32[2, 3]; t = transpose(x, order=(1, 0)); "
    assert_rewrites(
        "simplify",
        given=start + "return exp(t), transpose(t, order=(1, 0))",
        expect=start + "return exp(t), x",
    )


def extremes_of(dtype):
    """Floats stay where every integer dtype holds them, as a cast is undefined elsewhere."""
    if dtype.is_floating_point:
        numbers = [0.0, -0.0, 1e-30, 0.1, 1 + 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-30, 126.9]
        return torch.tensor(numbers, dtype=torch.float64).to(DEVICE, dtype)
    edges = [2**bits + step for bits in (0, 7, 8, 11, 15, 24, 31, 53) for step in (-1, 0, 1)]
    return torch.tensor([*edges, *(-edge for edge in edges), 2**63 - 1]).to(DEVICE, dtype)


def test_no_pair_of_casts_changes_a_bit():
    merged = 0
    for first, second, third in itertools.product(DTYPE_NAMES, repeat=3):
        a, b, c = (DTYPE_NAMES[dtype] for dtype in (first, second, third))
        before = tw.parse(f"x: {a}[n]; return (cast(cast(x, dtype={b}), dtype={c}),)")
        after = tw.PassManager(["simplify"]).run(before)
        if len(after) < len(before):
            merged += 1
            x = extremes_of(first)
            assert_same_bits(tw.evaluate(after, x), tw.evaluate(before, x))
    assert merged > 300
