"""`fuse_gemm_epilogues` and `cluster`, as passes."""

import pytest

import triweld as tw
from tests.graph.passes.rewrites import assert_rewrites, assert_unchanged

LAYER = """
def layer(x: f32[8, 4], w: f32[4, 6], bias: f32[6], other: f32[5]):
    product = matmul(x, w)
    return relu(add(product, bias)), exp(sin(other))
"""


def test_only_a_matmul_and_what_follows_it_become_a_group():
    expect = """
    def layer(x: f32[8, 4], w: f32[4, 6], bias: f32[6], other: f32[5]):
        with kernel("matmul", b=1, m=8, n=6, k=4, anchors=[product]):
            product = matmul(x, w)
            y = maximum(add(product, bias), 0)
            yield y
        return y, exp(sin(other))
    """
    assert_rewrites("fuse_gemm_epilogues", LAYER, expect, exact=False)


def test_a_product_that_is_also_returned_is_a_second_result_of_its_group():
    given = "x: f32[8, 8]; p = matmul(x, x); return p, tanh(p)"
    expect = """
        x: f32[8, 8]
        with kernel("matmul", b=1, m=8, n=8, k=8, anchors=[p]):
            p = matmul(x, x)
            y = tanh(p)
            yield p, y
        return p, y
    """
    assert_rewrites("fuse_gemm_epilogues", given, expect, exact=False)


def test_a_program_with_no_matmul_has_no_epilogues():
    assert_unchanged("fuse_gemm_epilogues", "x: f32[8]; return relu(exp(x))")


def test_cluster_puts_every_op_of_a_kernel_in_a_group():
    expect = """
    def layer(x: f32[8, 4], w: f32[4, 6], bias: f32[6], other: f32[5]):
        with kernel("matmul", b=1, m=8, n=6, k=4, anchors=[product]):
            product = matmul(x, w)
            y = maximum(add(product, bias), 0)
            yield y
        with kernel("pointwise", x=5):
            z = exp(sin(other))
            yield z
        return y, z
    """
    assert_rewrites("cluster", LAYER, expect, exact=False)


def test_a_library_call_stays_between_groups():
    given = "x: f32[8]; values, places = sort(exp(x)); return sin(values)"
    expect = """
        x: f32[8]
        with kernel("pointwise", x=8):
            e = exp(x)
            yield e
        values, places = sort(e)
        with kernel("pointwise", x=8):
            y = sin(values)
            yield y
        return y
    """
    assert_rewrites("cluster", given, expect, exact=False)


@pytest.mark.parametrize("name", ["fuse_gemm_epilogues", "cluster"])
def test_grouping_twice_changes_nothing(name):
    assert_unchanged(name, str(tw.PassManager([name]).run(tw.parse(LAYER))))


def test_cluster_finishes_what_epilogue_fusion_began():
    program = tw.parse(LAYER)
    in_two_steps = tw.PassManager(["fuse_gemm_epilogues", "cluster"]).run(program)
    assert str(in_two_steps) == str(tw.PassManager(["cluster"]).run(program))
