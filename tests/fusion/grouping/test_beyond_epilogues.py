"""Rules that join reductions and matmuls, on spellings and sizes that no workload has."""

import math

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import (
    DEVICE,
    assert_fits_the_gpu,
    assert_round_trips,
    assert_same,
    compiled,
    sample,
)


def checked(function, *shapes, train=False, dynamic=False):
    """The plan, once the values and gradients have matched eager's with both sizes of tile."""
    inputs = [(sample(*shape) / 3).requires_grad_(train) for shape in shapes]

    def observed(run):
        y = run(*inputs)
        return [y, *torch.autograd.grad(y.sin().sum(), inputs)] if train else y

    for gpu_tiles in (False, True):
        assert_same(
            observed(compiled(function, dynamic, gpu_tiles=gpu_tiles)),
            observed(function),
            rtol=2e-4,
            atol=2e-4,
        )
    report = tw.explain(function, *inputs, train=train, dynamic=dynamic, target="sm_90")
    assert_round_trips(report.passes[-1].after)
    return report


def planned(function, *shapes, train=False):
    inputs = [
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=train)
        for shape in shapes
    ]
    return tw.explain(function, *inputs, train=train, target="sm_90", gemm="triton")


def kinds(report):
    return [step.kind for step in report.steps]


def geglu_with_biases(x, gate, gate_bias, up, up_bias):
    return F.gelu(F.linear(x, gate, gate_bias), approximate="tanh") * F.linear(x, up, up_bias)


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_that_share_a_factor_share_a_kernel(dynamic):
    shapes = (3, 23, 50), (70, 50), (70,), (70, 50), (70,)
    assert kinds(checked(geglu_with_biases, *shapes, dynamic=dynamic)) == ["matmul"]
    # Then the two gradients before the activation, both weights' in one launch, and x's.
    assert checked(geglu_with_biases, *shapes, train=True, dynamic=dynamic).launches == 4


def test_products_that_never_meet_or_feed_each_other_stay_apart():
    side_by_side = checked(lambda x, a, b: (x @ a, x @ b), (9, 9), (9, 9), (9, 9))
    assert kinds(side_by_side) == ["bundle"]
    assert checked(lambda x, a: (y := x @ a) * (x @ y), (9, 9), (9, 9)).launches == 2


def test_a_sum_of_products_is_one_accumulation():
    def function(a, b, c, d):
        return (a @ b + c @ d + c[:, :7] @ d[:7]).relu()

    assert kinds(checked(function, (41, 64), (64, 45), (41, 150), (150, 45))) == ["matmul"]


def test_a_sum_of_products_errs_no_more_than_eager():
    a, b, c, d = inputs = [sample(64, 64, dtype=torch.bfloat16) for _ in range(4)]
    exact = a.double() @ b.double() + c.double() @ d.double()
    got = compiled(lambda a, b, c, d: a @ b + c @ d)(*inputs)
    assert (got - exact).norm() <= (a @ b + c @ d - exact).norm()


def test_a_product_with_another_reader_is_rounded_before_the_sum():
    *_, c = inputs = [sample(32, 32, dtype=torch.bfloat16) for _ in range(3)]
    first, total = compiled(lambda a, b, c: ((y := a @ b), y + c @ c))(*inputs)
    assert torch.equal(total, first + compiled(lambda c: c @ c)(c))


def test_a_deep_product_with_few_tiles_is_split():
    report = checked(lambda x, y: (x.t() @ y / 50).tanh(), (8192, 20), (8192, 33))
    assert kinds(report) == ["matmul", "reduction"]
    assert planned(lambda x, y: x.t() @ y, (2**20, 64), (2**20, 64)).kernels[0].programs >= 128


@pytest.mark.parametrize("statistic", [torch.logsumexp, torch.amax, torch.amin, torch.mean])
def test_row_statistics_begin_in_the_epilogue(statistic):
    def function(x, w, bias):
        return statistic(F.linear(x, w, bias), -1)

    assert kinds(checked(function, (2, 19, 24), (300, 24), (300,))) == ["matmul", "reduction"]
    report = planned(function, (4000, 1024), (30000, 1024), (30000,))
    assert report.bytes < 4000 * 30000 * 2 / 2  # the product is never stored
    assert_fits_the_gpu(report)


@pytest.mark.parametrize("width", [300, 9000], ids=["in an epilogue", "online"])
def test_log_sum_exp_in_parts_keeps_its_special_values(width):
    def function(x, w, bias):
        return (x @ w + bias if width == 300 else bias).logsumexp(1)

    bias = sample(6, width) * 50
    bias[0], bias[1, :-1], bias[2, 5], bias[3, -1], bias[4, 1:] = (
        -math.inf,
        -math.inf,
        math.inf,
        math.nan,
        -math.inf,
    )
    inputs = sample(6, 8), sample(8, width), bias
    assert_same(compiled(function, gpu_tiles=True)(*inputs), function(*inputs))


def test_a_long_softmax_reads_its_row_twice_not_three_times():
    (kernel,) = planned(lambda x: x.softmax(1), (4096, 50000)).kernels
    assert kernel.source.count("tl.load(") == 2


def post_norm(x, residual, gain, bias):
    return F.layer_norm(residual + F.silu(x), gain.shape, gain, bias)


@pytest.mark.parametrize("rows", [(1,), (3, 23)])
def test_column_sums_are_begun_with_the_rows(rows):
    report = checked(post_norm, (*rows, 77), (*rows, 77), (77,), (77,), train=True)
    assert report.launches <= 3


def test_a_norms_backward_reads_its_data_once_at_any_width():
    report = planned(post_norm, (10000, 3000), (10000, 3000), (3000,), (3000,), train=True)
    assert kinds(report) == ["reduction"] * 3
    assert report.bytes < 8.6 * 10000 * 3000 * 2  # three tensors forward, and five backward
    assert_fits_the_gpu(report)


def test_reads_across_a_transpose_are_tiled():
    def function(x, y):
        return (y + x.permute(0, 2, 1)).contiguous()

    assert "M_BLOCK" in checked(function, (3, 70, 90), (3, 90, 70), dynamic=True).kernels[0].config
    report = planned(function, (4, 1024, 2048), (4, 2048, 1024))
    assert "ld.global.b16" not in report.kernels[0].compile().ptx
    assert_fits_the_gpu(report)


def test_independent_small_kernels_are_one_launch():
    def function(a, b, c):
        return a.exp(), b.softmax(0), c.sum() + a.sum(), c[:2].cumsum(0)

    report = checked(function, (300,), (7, 40), (5, 3))
    assert kinds(report) == ["bundle", "reduction"]
    assert_fits_the_gpu(report)


def test_a_bundle_never_overtakes_a_reader_of_what_it_overwrites():
    def function(a, b, c):
        first = c.exp()
        total = (b @ b).sum() + b.t() @ b
        a.mul_(2), b.add_(1)
        return first, total, b[0] * a.sum()

    mine = [sample(9), sample(5, 5), sample(3)]
    eagers = [x.clone() for x in mine]
    assert_same(
        [*compiled(function)(*mine), *mine], [*function(*eagers), *eagers], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, new, at: cache.index_copy_(1, at, new),
        lambda cache, new, at: cache[:, 5:7].copy_(new),
    ],
    ids=["by index", "by slice"],
)
def test_a_small_update_of_an_input_touches_only_its_elements(update):
    def function(cache, new, at):
        update(cache, new * 2, at)
        return cache[:, :8].sum(1)

    cache, new, at = sample(3, 1000, 8), sample(3, 2, 8), torch.tensor([6, 1], device=DEVICE)
    twin = cache.clone()
    assert_same([compiled(function)(cache, new, at), cache], [function(twin, new, at), twin])
    assert tw.explain(function, cache, new, at).bytes < cache.nbytes / 20


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (
            lambda x, w, r: F.dropout(F.gelu(x @ w), 0.1) + r,
            [(8192, 1024), (1024, 4096), (8192, 4096)],
        ),
        (lambda x: [(x + k).abs().mean(1) for k in range(12)], [(1024, 65536)]),
        (geglu_with_biases, [(5000, 1536), (4000, 1536), (4000,), (4000, 1536), (4000,)]),
        (lambda x, a, b: F.mish(x @ a) * F.gelu(x @ b), [(8000, 1024), (1024, 4096), (1024, 4096)]),
    ],
    ids=["dropout in an epilogue", "many long folds", "a gated layer", "a costly gate"],
)
def test_heavy_kernels_do_not_spill(function, shapes):
    assert_fits_the_gpu(planned(function, *shapes))


def test_an_epilogue_of_four_tiles_gets_no_tall_tile():
    """That would spill on Triton 3.9."""

    def function(x, w, bias, first, second, residual, branch):
        y = F.linear(x, w, bias)
        return y, residual + branch * first + y * second

    shapes = (50176, 512), (128, 512), *[(128,)] * 3, *[(50176, 128)] * 2
    report = planned(function, *shapes)
    assert [kernel.config["M_BLOCK"] for kernel in report.kernels] == [128]
    assert_fits_the_gpu(report)


def test_partial_results_evaluate_in_eager():
    program = tw.parse("x: f32[9, 8]; w: f32[8, 300]; return logsumexp(matmul(x, w), axes=1)")
    parted = tw.PassManager(["decompose", "reduce_in_parts"]).run(program)
    assert {"partial_max", "partial_sum"} <= {node.op.name for node in parted}
    x, w = sample(9, 8), sample(8, 300)
    assert_same(tw.evaluate(parted, x, w), (x @ w).logsumexp(1))
