"""The table of cases. Each is an expression that is run on a builder and on `reference.METHODS`.

Its other names are the sizes `m`, `n` and `k`, and the tensors of `OPERANDS`.
"""

from typing import NamedTuple

import torch


class Operand(NamedTuple):
    """A tensor of the dtype under test, unless it has its own."""

    shape: str
    between: tuple | None = None  # where a function of it is smooth
    nonzero: bool = False  # of integers, which cannot be divided by zero
    dtype: torch.dtype | None = None
    below: str | None = None  # an index into an axis of this size
    distinct: bool = False  # along its last axis


def _index(shape, below, dtype=torch.int64, distinct=False):
    return Operand(shape, dtype=dtype, below=below, distinct=distinct)


OPERANDS = {
    "x": Operand("m n"),
    "y": Operand("m n"),
    "divisor": Operand("m n", nonzero=True),
    "positive": Operand("m n", between=(0.2, 3)),
    "large": Operand("m n", between=(1.2, 4)),
    "unit": Operand("m n", between=(-0.9, 0.9)),
    "mask": Operand("m n", dtype=torch.bool),
    "row": Operand("n"),
    "row2": Operand("n"),
    "row_gain": Operand("n", between=(0.5, 2)),
    "vector": Operand("m"),
    "column": Operand("m 1"),
    "scalar": Operand(""),
    "cube": Operand("k m n"),
    "cube2": Operand("k m n"),
    "mk": Operand("m k"),
    "nk": Operand("n k"),
    "kn": Operand("k n"),
    "stack": Operand("2 1 n k"),
    "six": Operand("m 6"),
    "picks": _index("m k", "n"),
    "place": _index("m 1", "n"),
    "ids": _index("k", "m"),
    "ids32": _index("k 2 2", "m", torch.int32),
    "id0": _index("", "m"),
    "order": _index("m n", "n", distinct=True),
    "rows": _index("m", "m", distinct=True),
    "pairs": _index("k 2", "2"),
    "grid": Operand("2 2 n"),
    "image": Operand("k 4 m n"),
    "image2": Operand("k 4 m n"),
    "nhwc": Operand("k m n 4"),
    "nhwc2": Operand("k m n 4"),
    "filters": Operand("4 4 3 3", between=(-0.3, 0.3)),
    "grouped": Operand("6 2 3 2", between=(-0.3, 0.3)),
    "depthwise": Operand("4 1 3 3", between=(-0.3, 0.3)),
    "gain": Operand("4"),
    "shift": Operand("4"),
    "centre": Operand("4"),
    "spread": Operand("4", between=(0.5, 2)),
}


def _listed(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case.strip()]


def _each(template, names):
    return [case.format(name) for name in names.split() for case in _listed(template)]


FAMILIES = {
    "unary": [
        *_each(
            "{}(x)",
            """identity stop_gradient negative abs sign floor ceil round trunc square exp exp2 expm1
            sin cos atan sinh cosh tanh asinh erf erfc relu relu6 sigmoid silu gelu leaky_relu
            softplus is_nan is_inf is_finite logical_not bitwise_not""",
        ),
        *_each("{}(positive)", "reciprocal sqrt rsqrt log log2 log10 log1p"),
        *_each("{}(unit)", "tan asin acos atanh erfinv"),
        *_each("cast(x, {!r})", "bool float16 bfloat16 float32 float64"),
        *_listed("""
            acosh(large); -x; +x; ~x; gelu(x, "tanh"); leaky_relu(x, 0.25); softplus(x, 2.0, 1.0)
            scale(x); scale(x, 0.5, 1.5); scale(x, 3, 2, bias_after_scale=False)
        """),
    ],
    "binary": [
        *_each(
            "{}(x, y)",
            """add subtract multiply divide maximum minimum max min atan2 hypot copysign equal
            not_equal less_than less_equal greater_than greater_equal logical_and logical_or
            logical_xor bitwise_and bitwise_or bitwise_xor left_shift right_shift isclose""",
        ),
        *_each("{}(x, divisor)", "floor_divide remainder mod fmod"),
        *_listed("""
            pow(positive, y); select(mask, x, y); clip(x, y); clip(x, None, y); x == y; x != y
            clip(x, y, divisor); isclose(x, y, 0.5, 0.25, equal_nan=True); sum([x, y, x])
        """),
    ],
    "numbers": [
        *_each("x {0} 3; x {0} -2.5; 7 {0} divisor; 1.5 {0} divisor", "+ - * / // %"),
        *_each("x {0} 2; 0.5 {0} x", "< <= > >= == !="),
        *_each("x {0} 3; 5 {0} x", "& | ^ << >>"),
        *_each("positive ** {}", "0 1 2 3 5 0.5 -0.5 -1 -2 2.0 1.7"),
        *_listed("""
            2 ** x; 0.5 ** x; x + True; x * False; x * 0; x + 0; x * 1; x / 1; x - 0.0; 0 - x
            select(mask, x, 2); select(mask, 0.5, x); select(mask, 1, 0); select(mask, 1.5, 0)
            x * 70000; 70000 / divisor; x % 0.3; x // -3; x + 300; x < 300; x == -1; x << 100
            clip(x, 0, 1); clip(x, -0.5, 0.5); clip(x, max=0.25); clip(x, 2, 1); x * n; x + m * n
            n / positive; n > x; m - x
        """),
    ],
    "broadcasts": _listed("""
        x + row; column * row; scalar - x; cube / column; maximum(scalar, row); exp(scalar)
        select(mask, row, column); scalar * scalar; add(cube, vector, axis=1); x < scalar
        multiply(x, vector, axis=0); cube * 2 + x * row; clip(x, row, column)
    """),
    "casts": _each("cast(x, {0!r}); cast(unit * 100, {0!r}) + 1", "uint8 int8 int16 int32 int64"),
    "reductions": [
        *_each(
            "{0}(x); {0}(x, 1); {0}(x, 0, True); {0}(cube, (0, -1)); {0}(scalar)",
            """reduce_sum reduce_prod reduce_max reduce_min reduce_all reduce_any reduce_mean
            reduce_var logsumexp""",
        ),
        *_each("{0}(x); {0}(x, 1); {0}(cube, 1, True); {0}(scalar)", "argmax argmin"),
        *_listed("""
            mean(cube, [1]); var(x, -1, correction=0); reduce_sum(cube, [], keepdim=True)
            reduce_sum(scalar, 0); reduce_max(scalar, -1); reduce_sum(broadcast_to(row, (m, n)), 0)
        """),
    ],
    "rows": [
        *_each(
            "{0}(x); {0}(cube, 1); {0}(scalar)", "cumsum cumprod softmax log_softmax sort argsort"
        ),
        *_listed("""
            sort(x, 0, is_ascend=False); argsort(x, 0, False); top_k(x, 1)[0]; top_k(six, 3)[0]
            top_k(x, 2, 0, largest=False)[0]; top_k(x, n)[0]; top_k(order, 1)
        """),
    ],
    "views": _listed("""
        reshape(x, (n, m)); reshape(cube, [m * n * k]); reshape(six, (-1, 3)); x.T + 1
        reshape(scalar, (1, 1)); reshape(transpose(cube, (2, 0, 1)), (n * k, m)) * 2
        transpose(cube, [1, -1, 0]); broadcast_to(row, (k, m, n)); broadcast_to(scalar, (m, n))
        broadcast_to(vector, (k, m, n), [1]) * cube; squeeze(column, 1); expand_dims(x, 0)
        expand_dims(x, [1, -1]); flip(x, [0]); reverse(cube, (0, 2)); repeat(x, 2); repeat(x, k, -1)
        split(six, 3, 1); split(six, [1, -1, 2], -1); split(x, [1, -1]); concat([x, y, x])
        concat([x, mk, column], -1); concat([x]); concat([x, mask], 1); concat([x, y])[1::2] + 1
        pad(x, [(1, 2), (0, 3)]); pad(x, [(0, 0), (-1, 2)], 3); pad(row, [(k, m)], 1)
        pad(x, [(1, -1), (-1, -1)]); flip(pad(x, [(2, 0), (1, 1)], 1), [0, 1]).T * 2
    """),
    "slices": _listed("""
        slice(x, [0, 1], [1, 0], [3, -1]); slice(x, [1], [-3], [100], [2]) + 1; x[0]; x[-1] * 2
        slice(x, [1], [None], [None], [-1]); slice(x, [0, 1], [3, -2], [0, -100], [-1, -2])
        slice(x, [1], [4], [2]); x[:, 1]; x[1:, ::3] * 2; cube[..., None, :2]; x[None]; x[:k]
        x[...]; subscript(cube, (0, -1)); x[2, 3] + 1; x[m - 1]; x[:, n // 2 :] + 1
        slice_assign(x, 2, [0, 1], [1, 0], [3, None], [1, 2])
        slice_assign(x, y[1:], [0], [0], [-1])
        x[:, 1:] - x[:, :-1]; x[2:] - 2 * x[1:-1] + x[:-2]; slice(x, [0], [1], [2**63 - 1]) + y[1:]
        slice_assign(x, y, [1], [None], [None], [-1]); slice_assign(cube, row, [1], [-2], [None])
    """),
    "lookups": _listed("""
        gather(x, picks, 1); gather(x, ids); gather(cube, ids, -2); gather(x, ids32); gather(x, id0)
        gather(exp(x), picks, -1) + 1; lookup_table(x, ids32); embedding(ids, x); x[ids]
        lookup_table(x, ids, padding_idx=1); embedding(rows, x, -1); gather_nd(grid, pairs)
        x[:, picks]; cube[1:, ids - m]; x[ids, 0]; cube[0, :, picks]; cube[:, ids[:, None], ids * 0]
        scatter(x, order, y, 1); scatter(x, picks, 2, 1); scatter(x, picks, mk, 1, add=True)
        scatter(x, order[:, :2], y, -1); scatter_assign(x, y, rows); scatter_add(x, kn, ids)
        scatter(x, place, column, 1); scatter(x, place, -1, 1, add=True)
        scatter(x, place, y, -1, True)
        scatter_add(x * 2, mk, picks, 1) + x; one_hot(ids, m); one_hot(picks, n, 5, -1, "int8")
    """),
    "matmuls": _listed("""
        matmul(x, nk); x @ nk + mk; matmul(x, kn, transpose_y=True); matmul(x, mk, True); cube @ nk
        matmul(nk, x, True, True, 0.5); matmul(cube, cube2, transpose_y=True); cube @ stack
        x @ row; vector @ x; row @ row2; cube @ row; vector @ cube; relu(x.T @ y + row); mk.T @ cube
    """),
    "norms": _listed("""
        layer_norm(x); layer_norm(x, row, row2, 1e-3); layer_norm(cube, x, y); rms_norm(x)
        layer_norm(x, None, row); layer_norm(cube, axis=1); rms_norm(cube, row, 1e-3)
        batch_norm(image, gain, shift, centre, spread); rms_norm(cube, x)
        batch_norm(nhwc, gain, shift, centre, spread, 1e-3, 0.5, "NHWC")
        batchnorm(image, gain, shift, centre, spread, is_test=True)
        batch_norm(x, row, row2, row, row_gain, is_test=True)
    """),
    "images": _listed("""
        conv2d(image, filters); relu(conv2d(image, filters, 2, 1) + 1)
        conv2d(image, grouped, (2, 1), (1, 2), (1, 2), groups=2)
        conv2d(nhwc, depthwise, paddings=[1, 1], groups=4, data_format="NHWC")
        pool2d(image, "max", 2); pool2d(image, "max", 3, 2, 1, ceil_mode=True)
        pool2d(image, "avg", (3, 2), 1, 1); pool2d(image, "avg", 3, 2, 1, True, exclusive=False)
        pool2d(nhwc, "avg", 2, ceil_mode=True, data_format="NHWC")
        pool2d(nhwc, "max", [2, 3], [1, 2], data_format="NHWC")
        pool2d(image, "avg", global_pooling=True)
        pool2d(nhwc, "max", data_format="NHWC", global_pooling=True)
    """),
    "sources": _listed("""
        fill_constant((m, n), 1.5); fill_constant([k], 7, dtype="int8"); fill_constant((), -0.0)
        fill_constant((m, n), 0.1, dtype="bfloat16") * x; fill_constant((n,), True, dtype="bool")
        fill_constant((2,), n, dtype="int64"); arange(n); arange(2, m); arange(m, -3, -2)
        arange(0, 1, 0.15); arange(n, dtype="float16") + x; arange(5, 2); arange(1, m * n, 3)
        constant([[1.5, 2], [3, 4]]); constant(3) * x; constant([1, 2], dtype="float64")
        constant([True, False]); constant([]); constant([0.5, 1, 2, 3, 4, 5]) + six
    """),
    "explicit gradients": [
        *_each("{}_grad(x, y)", "relu sigmoid tanh softmax gelu silu"),
        *_each("{0}_grad(x, row_gain, y)", "add subtract multiply divide"),
        *_each("{0}_grad(column, large, y)", "subtract divide"),
        *_listed("""
            gelu_grad(x, y, approximate="tanh"); softmax_grad(x, y, axis=0); add_grad(x, x, y)
            matmul_grad(x, nk, mk); matmul_grad(mk, nk, x, transpose_y=True, alpha=0.5)
            matmul_grad(mk, kn, y); matmul_grad(cube, nk @ kn, cube2); matmul_grad(x, row, vector)
            layer_norm_grad(x, row, row2, y); batch_norm_grad(image, gain, image2)
            batch_norm_grad(nhwc, gain, nhwc2, data_layout="NHWC")
            conv2d_grad(image, filters, image2, paddings=1)
            pool2d_grad(image, image2, pooling_type="max", kernel_size=3, strides=1, paddings=1)
            pool2d_grad(image, image2, pooling_type="avg", kernel_size=3, strides=1, paddings=1)
        """),
    ],
}  # fmt: skip
