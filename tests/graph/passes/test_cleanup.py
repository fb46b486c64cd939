"""`decompose`, `dce`, `cse` and `make_broadcasts_explicit`."""

import pytest

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged
from triweld.graph.ops.composite import Composite


def test_a_composite_becomes_its_definition():
    assert_rewrites(
        "decompose",
        given="x: f32[8]; return silu(relu(x))",
        expect="x: f32[8]; r = maximum(x, 0); return multiply(r, sigmoid(r))",
        exact=False,
    )


def test_a_16_bit_composite_computes_in_fp32_and_rounds_once():
    assert_rewrites(
        "decompose",
        given="x: f16[8]; return silu(x)",
        expect="""
            x: f16[8]
            wide = cast(x, dtype=f32)
            return cast(multiply(wide, quick_sigmoid(wide)), dtype=f16)
        """,
        exact=False,
    )


def test_composites_within_composites_are_decomposed_too():
    program = tw.parse("x: f32[4, 8]; return softmax(gelu(square(x)), axis=1)")
    primitive = tw.PassManager(["decompose"]).run(program)
    assert not any(isinstance(node.op, Composite) for node in primitive)
    assert tw.SubGraphChecker(program, primitive).check_result()


def test_composites_in_a_group_are_decomposed_in_place():
    text = "x: f32[8]\nwith group:\n    y = {}\n    yield y\nreturn y"
    assert_rewrites("decompose", text.format("relu(x)"), text.format("maximum(x, 0)"), exact=False)


def test_unused_ops_go_but_their_inputs_stay():
    assert_rewrites(
        "dce",
        given="x: f32[8]; y: f32[8]; a = exp(y); b = sin(a); c = abs(x); d = cos(c); return c",
        expect="x: f32[8]; y: f32[8]; return abs(x)",
    )


@pytest.mark.parametrize(
    "given",
    [
        "x: f32[8]; set_parameter(exp(x), name='p'); return x",
        "x: f32[8]; w = write(x, exp(x)); return ()",
        "x: f32[8]; unused = seed(); return x",
        "x: f32[8]; values, places = sort(x); return places",
    ],
)
def test_effects_and_partly_used_ops_are_not_dead(given):
    assert_unchanged("dce", given)


INPUTS = "x: f32[2, 4]; y: f32[2, 4]; i: i32[2, 4]; "


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("exp(x)", "exp(x)"),
        ("add(x, y)", "add(y, x)"),
        ("multiply(x, 2.0)", "multiply(2.0, x)"),
        ("equal(x, y)", "equal(y, x)"),
        ("add(x, nan)", "add(x, nan)"),
        ("exp(add(x, y))", "exp(add(y, x))"),
        ("reshape(x, shape=(4, -1))", "reshape(x, shape=[4, 2])"),
        ("reduce_sum(i, axes=(1, 0))", "reduce_sum(i, keepdim=False)"),
        ("cumsum(i, axis=-1)", "cumsum(i, axis=1)"),
        ("fill_constant(shape=(2,), value=1)", "fill_constant(shape=(2,), value=1.0, dtype=f32)"),
        ("constant(value=tensor(f32[2], [1, nan]))", "constant(value=tensor(f32[2], [1, nan]))"),
        ("constant(value=tensor(f32[0], []))", "constant(value=tensor(f32[0], []))"),
    ],
)
def test_equal_values_merge_and_both_outputs_are_still_returned(first, second):
    assert_rewrites(
        "cse", f"{INPUTS}return {first}, {second}", f"{INPUTS}one = {first}; return one, one"
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("subtract(x, y)", "subtract(y, x)"),
        ("less_than(x, y)", "less_than(y, x)"),
        ("concat(x, y, axis=0)", "concat(y, x, axis=0)"),
        ("add(x, x)", "add(x, y)"),
        ("add(i, 1)", "add(i, 1.0)"),
        ("add(x, 0.0)", "add(x, -0.0)"),
        ("cumsum(x, axis=0)", "cumsum(x, axis=1)"),
        ("fill_constant(shape=(2,), value=0.0)", "fill_constant(shape=(2,), value=-0.0)"),
        ("fill_constant(shape=(2,), value=1)", "fill_constant(shape=(2,), value=1, dtype=f16)"),
        ("constant(value=tensor(f32[1], [0.0]))", "constant(value=tensor(f32[1], [-0.0]))"),
        ("constant(value=tensor(f32[1], [0]))", "constant(value=tensor(i32[1], [0]))"),
        ("constant(value=tensor(f32[1], [0]))", "constant(value=tensor(f32[1, 1], [0]))"),
        ("random(seed(), shape=(2,), stream=0)", "random(seed(), shape=(2,), stream=0)"),
        ("materialize(x)", "materialize(x)"),
    ],
)
def test_values_that_may_differ_do_not_merge(first, second):
    assert_unchanged("cse", f"{INPUTS}return {first}, {second}")


def test_two_draws_from_the_builder_stay_different():
    b = tw.NetBuilder()
    x = b.fill_constant((64,), 1.0)
    program = b.build(
        [b.uniform_random((64,)), b.uniform_random((64,)), b.dropout(x), b.dropout(x)]
    )
    first, second, third, fourth = tw.compile(tw.PassManager(["cse"]).run(program))()
    assert not first.equal(second) and not third.equal(fourth)


def test_ops_with_several_results_merge_result_by_result():
    assert_rewrites(
        "cse",
        given="x: f32[8]; a, b = sort(x); c, d = sort(x, axis=0); return a, d",
        expect="x: f32[8]; a, b = sort(x); return a, b",
    )


SHAPES = "x: f32[n, 4]; row: f32[4]; column: f32[n, 1]; h: f16[4]; s: f64[()]; c: bool[4]; return "


@pytest.mark.parametrize(
    ("given", "expect"),
    [
        ("add(x, row)", "add(x, broadcast_to(row, shape=(n, 4)))"),
        (
            "less_than(column, h)",
            "less_than(broadcast_to(column, shape=(n, 4)), broadcast_to(h, shape=(n, 4)))",
        ),
        ("select(c, x, 0.0)", "select(broadcast_to(c, shape=(n, 4)), x, 0.0)"),
        # Broadcast as it is, the fp64 scalar would make the result fp64.
        ("add(row, s)", "add(row, broadcast_to(cast(s, dtype=f32), shape=(4,)))"),
    ],
)
def test_operands_get_the_shape_of_the_result(given, expect):
    assert_rewrites("make_broadcasts_explicit", SHAPES + given, SHAPES + expect)


@pytest.mark.parametrize("given", ["add(x, x)", "add(x, 1.0)", "add(row, h)", "multiply(s, 2)"])
def test_numbers_and_equal_shapes_need_no_broadcast(given):
    assert_unchanged("make_broadcasts_explicit", SHAPES + given)
