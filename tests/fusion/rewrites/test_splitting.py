import pytest
import torch

import triweld as tw
from tests.helpers import assert_fits_the_gpu, assert_same, sample


def reduction(name, dtype, shape, axis):
    b = tw.NetBuilder()
    return b.build(getattr(b, name)(b.create_input(dtype, shape), axis))


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "axis"),
    [
        ("reduce_sum", torch.float64, (300_001,), None),
        ("reduce_sum", torch.bfloat16, (3, 2, 70_001), (0, 2)),
        ("reduce_sum", torch.bool, (20_001, 19), 0),
        ("reduce_max", torch.int8, (2, 150_003), 1),
        ("reduce_min", torch.float32, (501, 3, 40, 9), (0, 2)),
    ],
)
def test_few_long_rows_are_reduced_in_parts(name, dtype, shape, axis):
    program, x = reduction(name, dtype, shape, axis), sample(*shape, dtype=dtype)
    first, finishing = tw.explain(program).kernels
    assert first.programs >= 32
    assert finishing.bytes < first.bytes / 10
    assert_same(tw.compile(program)(x), tw.evaluate(program, x))


def test_a_split_made_for_one_size_is_right_at_any():
    run = tw.compile(reduction("argmax", "float32", ("n",), 0))
    for n in (200_000, 1, 17, 333_333):
        x = sample(n) - 10
        assert_same(run(x), x.argmax())


@pytest.mark.parametrize("size", [50_000_000, "n"])
def test_the_parts_fill_the_chip_with_128_bit_loads(size):
    sizes = {"n": 50_000_000} if size == "n" else {}
    report = tw.explain(reduction("reduce_sum", "float16", (size,), 0), sizes=sizes, target="sm_90")
    assert report.kernels[0].programs >= 2 * report.target.multiprocessors
    assert "ld.global.v4.b32" in report.kernels[0].compile().ptx
    assert_fits_the_gpu(report)


@pytest.mark.parametrize("shape", [(4, 100_000), (8192, 200_000)])
def test_softmax_stays_one_kernel_where_a_split_gains_nothing(shape):
    assert tw.explain(reduction("softmax", "float32", shape, 1)).launches == 1
