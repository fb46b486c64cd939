"""`fold_constants`, and splitting off the work that runs once."""

import pytest

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged
from triweld.graph.passes.folding import split_constant_work


def fill(value, dtype="f32", shape=(2, 3)):
    return f"fill_constant(shape={shape}, value={value}, dtype={dtype})"


@pytest.mark.parametrize(
    ("given", "expect"),
    [
        (f"add({fill(1.5)}, multiply({fill(2)}, 3))", fill(7.5)),
        (f"add({fill(1, shape=(2, 1))}, {fill(2, 'i8', (3,))})", fill(3)),
        (f"transpose({fill(2)}, order=(1, 0))", fill(2, shape=(3, 2))),
        (f"concat({fill(2)}, {fill(2)}, axis=0)", fill(2, shape=(4, 3))),
        (f"less_than({fill(1)}, 2)", fill(True, "bool")),
        (f"add({fill(2048, 'f16')}, 1)", fill(2048, "f16")),
        (f"multiply({fill(300, 'f16')}, 300)", fill("inf", "f16")),
        (f"add({fill(127, 'i8')}, 1)", fill(-128, "i8")),
        (f"add({fill(2**62, 'i64')}, 1)", fill(2**62 + 1, "i64")),
        (f"add({fill(1, 'f16')}, {fill(1, 'f64', ())})", fill(2, "f16")),
        (f"negative({fill(0)})", fill(-0.0)),
        (f"multiply({fill('inf')}, 0)", fill("nan")),
        (f"fmod({fill(1)}, 0)", fill("nan")),
        (f"quotient({fill(-7, 'i32')}, 2)", fill(-3, "i32")),
        ("cast(0.1, dtype=bf16)", fill(0.1, "bf16", ())),
    ],
)
def test_arithmetic_on_fills_is_done_as_eager_does_it(given, expect):
    assert_rewrites("fold_constants", f"return {given}", f"return {expect}")


@pytest.mark.parametrize(
    "given",
    [
        f"multiply(x, {fill(0)})",
        f"concat({fill(1)}, {fill(2)}, axis=0)",
        f"concat({fill(0.0)}, {fill(-0.0)}, axis=0)",
        f"zero_extend({fill(1)}, axis=0, length=4)",
        f"multiply({fill(1)}, size(n))",
        f"multiply({fill(1)}, s)",
        f"materialize({fill(1)})",
        f"random({fill(1, 'i64', ())}, shape=(2,), stream=0)",
        f"quotient({fill(1, 'i32')}, 0)",
        f"fmod({fill(1, 'u8')}, 256)",
        f"quotient({fill(-(2**63), 'i64')}, -1)",
    ],
)
def test_what_is_not_one_known_number_is_left(given):
    inputs = "x: f32[2, 3]; v: f32[n]; s: number[f64[()]]"
    assert_unchanged("fold_constants", f"{inputs}; return {given}")


def split(text):
    parts = split_constant_work(tw.parse(f"x: f32[n, 4]; w: const[f32[4, 4]]; {text}"))
    return [[node.op.name for node in part] for part in parts]


@pytest.mark.parametrize(
    ("text", "once", "each_run"),
    [
        ("return matmul(x, exp(add(w, 1)))", ["add", "exp"], ["matmul"]),
        ("a, b = sort(w); return matmul(x, a)", ["sort"], ["matmul"]),
        ("return matmul(x, transpose(exp(w), order=(1, 0)))", ["exp"], ["transpose", "matmul"]),
        ("return add(x, sin(iota(size=4)))", [], ["iota", "sin", "add"]),
        ("return add(x, cumsum(iota(size=4), axis=0))", ["iota", "cumsum"], ["add"]),
        ("return multiply(exp(w), size(n))", ["exp"], ["multiply"]),
        ("return add(w, random(seed(), shape=(4,), stream=0))", [], ["seed", "random", "add"]),
    ],
)
def test_work_runs_once_if_it_is_the_same_in_each_run_and_not_free(text, once, each_run):
    stored = ["materialize"] if once else []
    assert split(text) == [once + stored, each_run]
