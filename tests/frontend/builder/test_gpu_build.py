"""The interpreter accepts code that Triton's compiler rejects, so ops also compile for sm_90."""

import pytest
import torch

import triweld as tw
from tests.frontend.builder.cases import FAMILIES
from tests.frontend.builder.harness import NAMED, ODD, Draft, draw, in_torch

FOLDS = "reduce_sum reduce_prod reduce_max reduce_min reduce_all reduce_any argmax argmin".split()
ALONG_AXES = [
    *(f"{name}(x, 1)" for name in [*FOLDS, "reduce_mean", "reduce_var", "logsumexp"]),
    *("cumsum(x)", "cumprod(x)", "softmax(x)", "reduce_max(y, 0)", "cumsum(y, 0)"),
    *("gather(x, picks, 1)", "x[ids32]", "scatter(x, order, y, 1)", "scatter_add(x, kn, ids)"),
    *("pad(concat([x, y]), [(1, 1), (0, 2)])", "scatter(x, place, column, 1, add=True)"),
]
POINTWISE = [c for name in ("unary", "binary", "numbers", "casts") for c in FAMILIES[name]]
DTYPES = "float32 float64 float16 bfloat16 int64 int8 uint8 bool".split()


def assert_compiles(program, **options):
    report = tw.explain(program, target="sm_90", **options)
    assert report.kernels and not report.fallbacks
    for kernel in report.kernels:
        assert ".target sm_90" in kernel.compile().ptx


def drafted(cases, dtype, sizes=ODD):
    tensors = draw(cases, getattr(torch, dtype), ODD)
    draft = Draft(tensors, sizes)
    for case in cases:
        if in_torch(case, tensors, ODD) is not None:
            draft.add(case)
    return draft


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled(3)
def test_pointwise_ops(dtype):
    """Joined into one value, they are one kernel, which is far quicker to compile than many."""
    draft = drafted(POINTWISE, dtype)
    b = draft.builder
    assert_compiles(b.build(b.sum([b.cast(y, "float32") for (y,) in draft.outputs.values()])))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled(4)
def test_reductions_scans_gathers_and_scatters(dtype):
    assert_compiles(drafted(ALONG_AXES, dtype).build())


def test_ops_on_scalars_and_named_sizes():
    cases = [
        *("exp(scalar)", "reduce_sum(scalar)", "argmax(x)", "gather(x, id0)", "x[1:, ::-3] * n"),
        *('pool2d(image, "max", 3, 2, 1, True)', "arange(m, -3, -2)", "one_hot(ids, m)"),
    ]
    draft = drafted(cases, "float32", NAMED)
    assert_compiles(draft.build())


def test_random_ops():
    b = tw.NetBuilder()
    floats = "float32 float64 float16 bfloat16".split()
    fills = [b.uniform_random, b.gaussian_random]
    outputs = [b.dropout(fill((5, 7), dtype=dtype)) for fill in fills for dtype in floats]
    outputs += [b.randint((5, 7), 0, 9, dtype=dtype) for dtype in ("int64", "uint8")]
    assert_compiles(b.build([*outputs, b.uniform_random((), seed=3), b.uniform_random((1,))]))
