"""An axis of length 1 has the index 0 in every loop, but its value lies in one loop's lanes."""

import itertools

import pytest

import triweld as tw
from tests.helpers import assert_same, sample


def assert_agrees(program):
    inputs = [sample(*x.shape) for x in program.inputs]
    assert_same(tw.compile(program, gpu_tiles=True)(*inputs), tw.evaluate(program, *inputs))


def product_and_sums(b, m, n, k):
    x, y = b.create_input("float32", (m, k)), b.create_input("float32", (k, n))
    return [x @ y, b.reduce_sum(x, 1, True), b.reduce_sum(y, 0, True)]


def attention_and_row_statistics(b, m, d, e):
    q, k, u, v = (b.create_input("float32", shape) for shape in [(m, 3), (20, 3), (20, d), (20, e)])
    scores = q @ k.T
    weights = b.softmax(scores)
    return [weights @ u, weights @ v, b.reduce_max(scores, 1, True)]


def rows_and_columns(b, x, r, blocks):
    data = b.create_input("float32", (x * blocks**5, r))
    return [b.exp(data), b.reduce_sum(data, 1, True), b.reduce_sum(data, 0, True)]


@pytest.mark.parametrize("sizes", [*itertools.product([1, 3], repeat=3)], ids=str)
@pytest.mark.parametrize(
    "results", [product_and_sums, attention_and_row_statistics, rows_and_columns]
)
def test_any_two_results_of_a_kernel_can_be_combined(results, sizes):
    for first, second in itertools.permutations(range(3), 2):
        b = tw.NetBuilder()
        values = results(b, *sizes)
        assert_agrees(b.build([values[first] - values[second], *values]))


@pytest.mark.parametrize("width", [1, 8])
def test_an_attention_with_values_of_one_column_scales_another(width):
    b = tw.NetBuilder()
    shapes = (5, 8), (20, 8), (20, 1), (20, width)
    q, k, u, v = (b.create_input("float32", shape) for shape in shapes)
    weights = b.softmax(q @ k.T)
    assert_agrees(b.build((weights * b.broadcast_to(weights @ u, weights.shape)) @ v))
