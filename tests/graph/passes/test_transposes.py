"""`fold_transposes`."""

import pytest
import torch

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged
from tests.helpers import DEVICE

INPUTS = """
x: f32[4, 4]; y: f32[4, 4]; row: f32[1, 4]; s: f32[()]; cube: f32[4, 4, 4]; i: i32[4, 4]
h: f16[4, 4]; b: bf16[4, 4]; d: f64[4, 4]
"""


def swapped(name):
    return f"transpose({name}, order=(1, 0))"


@pytest.mark.parametrize(
    ("given", "expect"),
    [
        (f"matmul({swapped('x')}, y)", "matmul(x, y, transpose_x=True)"),
        (f"matmul(x, {swapped('y')}, transpose_y=True)", "matmul(x, y)"),
        (f"matmul({swapped(swapped('x'))}, y, alpha=3.0)", "matmul(x, y, alpha=3.0)"),
        ("matmul(transpose(cube, order=(0, 2, 1)), y)", "matmul(cube, y, transpose_x=True)"),
        (swapped("matmul(x, y)"), "matmul(y, x, transpose_x=True, transpose_y=True)"),
        (swapped(f"matmul({swapped('x')}, y)"), "matmul(y, x, transpose_x=True)"),
        ("matmul(broadcast_to(x, shape=(4, 4, 4)), cube)", "matmul(x, cube)"),
        (
            "matmul(broadcast_to(x, shape=(3, 4, 4)), broadcast_to(y, shape=(3, 4, 4)))",
            "matmul(x, broadcast_to(y, shape=(3, 4, 4)))",
        ),
        ("multiply(0.3, matmul(x, y))", "matmul(x, y, alpha=0.3)"),
        ("scale(matmul(d, d), scale=-3.0)", "matmul(d, d, alpha=-3.0)"),
        ("divide(matmul(x, y, alpha=3.0), 4)", "matmul(x, y, alpha=0.75)"),
        ("multiply(matmul(b, b), 0.5)", "matmul(b, b, alpha=0.5)"),
        ("multiply(matmul(h, h, dtype=f32), 0.3)", "matmul(h, h, alpha=0.3, dtype=f32)"),
    ],
)
def test_what_a_matmul_can_do_itself_is_folded_in(given, expect):
    given, expect = (f"{INPUTS}return {text}" for text in (given, expect))
    assert_rewrites("fold_transposes", given, expect, exact=False)


@pytest.mark.parametrize(
    "given",
    [
        # not just the last two axes
        "matmul(transpose(cube, order=(1, 0, 2)), y)",
        "matmul(transpose(cube, order=(2, 1, 0)), y)",
        "transpose(matmul(cube, y), order=(1, 2, 0))",
        # the broadcast makes the matrix, or the batch
        "matmul(broadcast_to(row, shape=(4, 4)), y)",
        "matmul(broadcast_to(x, shape=(3, 4, 4)), y)",
        # a value that the program names is rounded, and would no longer be
        "matmul(multiply(x, 0.3), y)",
        "multiply(matmul(x, y, alpha=3.0), 0.3)",
        "divide(matmul(x, y), 3)",
        "multiply(matmul(b, b), 0.3)",
        "multiply(matmul(d, d, dtype=f32), 0.3)",
        "multiply(matmul(x, y, dtype=f64), 0.3)",
        # overflow would come sooner or later
        "multiply(matmul(h, h), 0.5)",
        "matmul(multiply(h, 0.5), h)",
        "matmul(multiply(x, 0.125), divide(y, 2))",
        f"multiply(matmul(x, y), {2.0**-30})",
        f"multiply(matmul(x, y, alpha={2.0**16}), 1024)",
        # not a plain scale
        "multiply(matmul(x, y), s)",
        "divide(2.0, matmul(x, y))",
        "scale(matmul(x, y), scale=2.0, bias=1.0)",
        "matmul(multiply(i, 2.0), y)",
        "multiply(matmul(x, y), 0.0)",
        "multiply(matmul(x, y), inf)",
        "multiply(matmul(x, y), nan)",
    ],
)
def test_what_would_change_the_value_is_not(given):
    assert_unchanged("fold_transposes", f"{INPUTS}return {given}")


def test_a_scale_that_keeps_a_sum_in_range_is_applied_before_it():
    run = tw.compile(tw.parse("x: f32[4, 4]; return matmul(divide(x, 1024), x)"))
    assert run(torch.full((4, 4), 2.0**64, device=DEVICE)).eq(2.0**120).all()


@pytest.mark.parametrize("reader", [swapped("p"), "multiply(p, 2.0)"])
@pytest.mark.parametrize("other", ["p", "exp(p)"])
def test_a_product_with_another_reader_is_not_computed_twice(reader, other):
    assert_unchanged("fold_transposes", f"{INPUTS}p = matmul(x, y); return {reader}, {other}")


def test_a_transpose_with_another_reader_stays_for_that_one():
    start = f"{INPUTS}t = {swapped('x')}; "
    assert_rewrites(
        "fold_transposes",
        given=start + "return matmul(t, y), exp(t)",
        expect=start + "return matmul(x, y, transpose_x=True), exp(t)",
        exact=False,
    )
