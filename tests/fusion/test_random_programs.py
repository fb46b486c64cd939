"""Seeded random graphs, mixed so that views, folds, matmuls and scatters meet in every order."""

import random

import pytest

import triweld as tw
from tests.helpers import assert_round_trips, assert_same, sample


def random_step(b, rng, values):
    x = rng.choice(values[-4:] if rng.random() < 0.7 else values)
    axis = rng.randrange(x.ndim)

    def partner(fits):
        return rng.choice([y for y in values if fits(y)] or [x])

    def broadcasts(y):
        return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1]))

    def product():
        matrix = x if x.ndim > 1 else x[None]
        y = partner(lambda y: y.ndim == 2 and y.shape[1] == matrix.shape[-1])
        return b.tanh(b.matmul(matrix, y if y.ndim > 1 else y[None], transpose_y=True))

    def reshape():
        numel = x.type.numel
        first = rng.choice([n for n in range(1, numel + 1) if numel % n == 0])
        second = rng.choice([n for n in range(1, numel // first + 1) if numel // first % n == 0])
        return b.reshape(x, rng.choice([(first, -1), (first, second, -1)]))

    def gated():
        matrix = b.reshape(x, (-1, x.shape[-1]))
        return b.sin(matrix @ b.cos(matrix).T) * b.tanh(matrix @ matrix.T)

    def summed_products():
        matrix = b.tanh(b.reshape(x, (-1, x.shape[-1])))
        return matrix.T @ b.sin(matrix) + matrix[:1].T @ matrix[-1:]

    def statistic_of_a_wide_product():
        wide = b.sin(b.reshape(b.arange(x.shape[-1] * 140, dtype="float64"), (-1, 140)))
        return rng.choice([b.logsumexp, b.reduce_max, b.reduce_mean])(x @ wide, -1, True)

    def rows_and_columns():
        return b.softmax(x) + b.reduce_sum(b.sin(x), list(range(max(x.ndim - 1, 1))), True)

    def positions():
        return b.arange(x.shape[axis]) * 5 % x.shape[axis] // 2

    return rng.choice(
        [
            lambda: b.sin(x),
            lambda: x + partner(broadcasts),
            lambda: b.maximum(partner(broadcasts), x),
            lambda: x * b.tanh(partner(broadcasts)),
            lambda: b.transpose(x, rng.sample(range(x.ndim), x.ndim)),
            lambda: b.flip(x, axis),
            lambda: b.slice(
                x, [axis], [rng.randrange(x.shape[axis])], [None], [rng.choice([1, 2])]
            ),
            lambda: b.concat([x, partner(lambda y: y.shape == x.shape)], axis),
            lambda: b.pad(x, [rng.randrange(3) * (k // 2 == axis) for k in range(2 * x.ndim)], 0.5),
            lambda: b.reduce_mean(x, axis, keepdim=x.ndim == 1 or rng.random() < 0.6),
            lambda: b.reduce_max(x, axis, keepdim=True),
            lambda: b.reduce_sum(x, axis, keepdim=x.ndim == 1),
            lambda: b.softmax(x, axis),
            lambda: b.tanh(b.cumsum(x, axis)),
            lambda: b.gather(x, positions(), axis),
            lambda: b.scatter_add(x, b.cos(x), positions(), axis),
            product,
            gated,
            summed_products,
            statistic_of_a_wide_product,
            rows_and_columns,
            reshape,
            reshape,
        ]
    )()


def random_program(seed):
    rng, b = random.Random(seed), tw.NetBuilder()
    sizes = rng.sample([2, 3, 4, 6, 18, 35], 2)
    shapes = [[rng.choice(sizes) for _ in range(rng.choice([1, 2, 2, 3]))] for _ in range(3)]
    values = [b.create_input("float64", shape) for shape in shapes]
    while len(values) < 16:
        if (y := random_step(b, rng, values)).type.numel < 5_000:
            values.append(y)
    outputs = [values[-1], *rng.sample(values[3:], 2)]
    if seed % 3 == 0:
        outputs += b.grad(values[-1], values[:3])
    return b.build(outputs)


@pytest.mark.parametrize("seed", range(90))
def test_compiled_agrees_with_evaluated(seed):
    program = random_program(seed)
    inputs = [
        sample(*x.shape[::-1], dtype=x.dtype).permute(*range(x.rank)[::-1]) for x in program.inputs
    ]
    inputs = inputs if seed % 2 else [x.contiguous() for x in inputs]
    run = tw.compile(program, gpu_tiles=seed % 4 == 0, fuse=seed % 10 != 9)
    assert_same(run(*inputs), tw.evaluate(program, *inputs), rtol=1e-8, atol=1e-8)
    report = tw.explain(program)
    assert_round_trips(report.passes[-1].after)
    if seed % 15 == 0:
        assert all(kernel.compile().ptx for kernel in report.kernels)
