import math

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_fits_the_gpu, assert_same, compiled, sample
from triweld.runtime.interpreter.kernel import InterpretedKernel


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


def kinds_of(function, *inputs, **options):
    return [step.kind for step in tw.explain(function, *inputs, **options).steps]


STATISTICS = {
    "channels last": (lambda x: torch.var_mean(x, (0, 2, 3)), (47, 70, 19, 21), (0, 2, 3, 1)),
    "three channels": (lambda x: torch.var_mean(x, 0), (70_001, 3), (0, 1)),
    "groups": (lambda x: torch.var_mean(x, (2, 3)), (2, 4, 5, 40_001), (0, 3, 1, 2)),
    "long rows": (lambda x: torch.var_mean(x, 1), (2, 150_003), (0, 1)),
    "softmax": (lambda x: ((x - 1e4).softmax(0) * 1e4,), (70_001, 3), (0, 1)),
}


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.sampled(5)
def test_statistics_in_parts_take_one_pass_and_keep_their_digits(name, engine):
    function, shape, order = STATISTICS[name]
    x = torch.empty_permuted(shape, order, device=DEVICE).normal_(1e4)
    first, *rest = tw.explain(function, x).kernels
    assert first.source.count("tl.load(") == 1
    assert len(rest) == 1 + (name == "softmax")
    want = [y.float() for y in function(x.double())]
    assert_same(compiled(function, target="sm_90")(x), want, rtol=2e-4)


def test_a_variance_in_parts_or_in_one_pass_keeps_its_special_values(engine):
    for length in (70_000, 150_003):
        x = sample(4, length)
        x[0, 7], x[1, -1], x[2] = math.inf, math.nan, 3.0
        assert_same(compiled(lambda x: x.var(1), target="sm_90")(x), x.var(1))


@pytest.mark.parametrize(
    ("name", "shape", "axis", "dtype"),
    [
        ("cumsum", (1 << 19,), 0, torch.float32),
        ("cumsum", (2, 300_007), 1, torch.int8),
        ("cumprod", (200_003, 3), 0, torch.float64),
    ],
)
def test_a_long_scan_is_done_in_parts(name, shape, axis, dtype, engine):
    def scan(x):
        return getattr(x, name)(axis)

    x = torch.randint(2, shape, device=DEVICE).to(dtype) * 2 - 1
    assert tw.explain(scan, x).kernels[0].programs > 16
    assert torch.equal(compiled(scan, target="sm_90")(x), scan(x))


def test_a_reduction_visits_its_axes_in_the_order_of_memory(engine):
    def normalised(x):
        return F.layer_norm(x, x.shape[1:]), x.flatten(1).argmax(1)

    x = sample(3, 24, 5, 7).contiguous(memory_format=torch.channels_last)
    assert "tl.load(in0 + (r + x * 840)" in tw.explain(normalised, x).source
    assert_same(compiled(normalised)(x), normalised(x))


def gradients(dy, x):
    return dy.T @ x, dy.sum(0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [8192, 10_007])
@pytest.mark.sampled(3)
def test_a_weight_gradient_is_split_beside_its_bias_sum(rows, dynamic, engine):
    dy, x = (torch.randint(-1, 2, (rows, n), device=DEVICE).half() for n in (40, 24))
    first, *rest = tw.explain(gradients, dy, x, dynamic=dynamic).kernels
    assert (first.kind, set(first.ops)) == ("matmul", {"mm", "sum"}) and first.programs >= 16
    assert all(kernel.bytes < first.bytes / 2 for kernel in rest)
    assert_same(compiled(gradients, dynamic, target="sm_90")(dy, x), gradients(dy, x), rtol=0)


def test_a_batch_of_deep_gemms_is_split(engine):
    x, y = (
        torch.randint(-1, 2, shape, device=DEVICE).float()
        for shape in [(2, 20, 9001), (2, 9001, 24)]
    )
    assert kinds_of(torch.bmm, x, y) == ["matmul", "reduction"]
    assert torch.equal(compiled(torch.bmm, target="sm_90")(x, y), x @ y)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches the interpreter")
def test_a_later_call_that_is_much_larger_or_lies_otherwise_is_grouped_anew(monkeypatch):
    grids, launch = [], InterpretedKernel._launch

    def watched(kernel, grid, *arguments, **keywords):
        grids.append(grid)
        launch(kernel, grid, *arguments, **keywords)

    monkeypatch.setattr(InterpretedKernel, "_launch", watched)
    run = tw.compile(reduction("reduce_sum", "float32", ("n", 8), 0))
    for x, launches in ((sample(50, 8), 1), (sample(100_000, 8), 2), (sample(8, 100_000).T, 1)):
        grids.clear()
        assert_same(run(x), x.sum(0), atol=1e-3)
        assert len(grids) == launches
