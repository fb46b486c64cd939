"""Patterns from whole models whose plainest plan is slow. Each gets a good one, and is right."""

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from benchmarks.audit.__main__ import findings
from tests.helpers import DEVICE, assert_fits_the_gpu, assert_same, compiled, sample
from triweld.codegen_triton.emit import writer
from triweld.fusion.targets.gpu import GpuTarget
from triweld.tools import sass


def image(*shape, dtype=torch.float32):
    return sample(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def unmarked(function, *inputs):
    torch.compiler.reset()
    report = tw.explain(function, *inputs, target="sm_90")
    assert not list(findings(report))
    return report


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return image(*shape).clamp(-1, 1).round()


def assert_as_eager(function, *inputs, **options):
    assert_same(compiled(function, target="sm_90")(*inputs), function(*inputs), **options)


def sum_beside_a_copied_operand(dy, x):
    rows = (dy * 2).permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    return rows.T @ x, rows.sum(0)


def test_a_sum_that_its_gemm_cannot_take_is_split():
    dy, x = sample(1024, 3, 49, 32, dtype=torch.half), sample(1024 * 49, 384, dtype=torch.half)
    unmarked(sum_beside_a_copied_operand, dy, x)


def test_values_of_a_sum_beside_a_copied_operand(every_engine):
    dy, x = whole_numbers(32, 3, 49, 32).contiguous(), whole_numbers(1, 1, 32 * 49, 16)[0, 0]
    assert_as_eager(sum_beside_a_copied_operand, dy, x)


def sums_of_one_kernel(x, *others):
    return [(x * y).sum(0) for y in others]


def test_small_sums_are_split_if_their_kernel_is_large():
    inputs = [sample(3136, 512, dtype=torch.bfloat16) for _ in range(6)]
    report = unmarked(sums_of_one_kernel, *inputs)
    assert report.kernels[0].programs >= report.target.multiprocessors
    assert_as_eager(sums_of_one_kernel, *(x.clamp(-1, 1).round() for x in inputs))


def summed_pooling_gradient(dy, x, winners):
    geometry = [3, 3], [2, 2], [1, 1], [1, 1], False
    dx = torch.ops.aten.max_pool2d_with_indices_backward(dy, x, *geometry, winners)
    return (dx * x).sum((0, 2, 3))


def pooled(*shape):
    y, winners = F.max_pool2d(x := whole_numbers(*shape), 3, 2, 1, return_indices=True)
    return y, x, winners


def test_the_parts_of_a_pooling_gradient_follow_its_image():
    report = unmarked(summed_pooling_gradient, *pooled(16, 64, 56, 56))
    assert report.kernels[0].programs >= report.target.multiprocessors


def test_values_of_a_pooling_gradient_in_parts(every_engine):
    assert_as_eager(summed_pooling_gradient, *pooled(2, 16, 67, 66))


def pooling_between_norms(x, w):
    y = F.group_norm(x, 1, w, w)
    z = x + F.avg_pool2d(y, 3, 1, 1, count_include_pad=False) - y
    return z, F.group_norm(z, 1, w, w)


@pytest.mark.parametrize("shape", [(64, 512, 7, 7), (64, 128, 28, 28)])
def test_what_a_window_reads_is_computed_once(shape):
    x, w = image(*shape, dtype=torch.bfloat16), sample(shape[1], dtype=torch.bfloat16)
    unmarked(pooling_between_norms, x, w)


def test_values_of_pooling_between_norms(every_engine):
    assert_as_eager(pooling_between_norms, image(2, 48, 15, 14), sample(48), atol=1e-4, rtol=1e-4)


def pooling_beside_a_gemm(x, y, w):
    return (F.max_pool2d(x, 3, 2, 1) + F.conv2d(y, w)).relu()


def test_large_pooling_stays_out_of_an_epilogue():
    shapes = (16, 256, 37, 37), (16, 128, 19, 19), (256, 128, 1, 1)
    inputs = [whole_numbers(*shape).bfloat16() for shape in shapes]
    (gemm,) = (x for x in unmarked(pooling_beside_a_gemm, *inputs).kernels if x.kind == "matmul")
    assert not any("pool" in op for op in gemm.ops)
    assert_as_eager(pooling_beside_a_gemm, *inputs)


def depthwise_weight_gradient(dy, x, w):
    geometry = [1, 1], [w.shape[2] // 2] * 2, [1, 1], False, [0, 0], len(w)
    return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [False, True, False])[1]


def test_the_taps_of_a_tall_window_share_wide_loads():
    x, w = image(4, 384, 32, 32, dtype=torch.bfloat16), sample(384, 1, 9, 9, dtype=torch.bfloat16)
    first = tw.explain(depthwise_weight_gradient, x, x.clone(), w, target="sm_90").kernels[0]
    assert first.source.count("tl.load") < first.source.count("tl.fma") / 2
    assert "ld.global.v4.b32" in first.compile().ptx and not first.compile().spill_bytes


@pytest.mark.parametrize(("window", "rows"), [(9, 8), (13, 10), (19, 5)])
def test_values_of_a_tall_windows_gradient(window, rows, every_engine):
    dy, x = (whole_numbers(2, 8, rows, 6) for _ in range(2))
    run = compiled(depthwise_weight_gradient, target="sm_90", convolution="triton")
    w = sample(8, 1, window, window)
    assert_same(run(dy, x, w), depthwise_weight_gradient(dy, x, w))


@pytest.mark.parametrize(("offset", "is_wide"), [(8, True), (1, False)])
def test_a_strided_view_is_as_aligned_as_its_start(offset, is_wide, every_engine):
    def doubled(x):
        return (x + 1).as_strided((32, 64), (128, 1), offset) * 2

    x = sample(4200)
    last = tw.explain(doubled, x, target="sm_90").kernels[-1]
    assert ("ld.global.v4" in last.compile().ptx) == is_wide
    assert_as_eager(doubled, x)


def test_a_kernel_of_many_tensors_gives_each_thread_few_elements(every_engine):
    def updated(x, *others):
        return [x / y.sqrt() + z for y, z in zip(others[::2], others[1::2])]

    inputs = [torch.rand(256, device=DEVICE) + 1 for _ in range(81)]
    unmarked(updated, *inputs)
    assert_as_eager(updated, *inputs)


def test_updates_that_share_only_a_rate_run_side_by_side(every_engine):
    def step(weights, gradients, rate):
        for weight, gradient in zip(weights, gradients):
            weight.sub_(gradient * rate.exp())

    def tensors(make, *shapes):
        return [[make(shape) for shape in shapes] for _ in "wg"]

    large = tensors(lambda n: torch.empty(n, device="meta"), *[(768, 3072)] * 3, *[(768,)] * 3)
    (launch,) = tw.explain(step, *large, torch.empty((), device="meta")).kernels
    assert len(launch._launch.kernel.schedules) == 6
    weights, gradients = tensors(lambda n: sample(*n), (40, 70), (40, 70), (5,))
    expected, rate = [x.clone() for x in weights], sample()
    compiled(step)(weights, gradients, rate), step(expected, gradients, rate)
    assert_same(weights, expected)


def halved(tensors):
    return [x / 2 for x in tensors]


def test_equal_parts_of_a_launch_share_their_machine_code():
    tensors = [torch.empty(n << 18, device="meta") for n in (2, 3) * 12]
    (launch,) = tw.explain(halved, tensors).kernels
    loads = sass.matching(sass.disassembled(launch.compile().cubin), "LDG.")
    assert list(map(sass.width_of, loads)) == [16, 16]


@pytest.mark.sampled(2)
def test_values_of_parts_that_share_their_code(every_engine):
    tensors = [sample(n) for n in (256, 70, 512, 70, 128)]
    tensors += [sample(256, dtype=torch.float64), sample(257)[1:], sample(0)]
    assert_as_eager(halved, tensors)
    assert_as_eager(halved, [tensors[0], tensors[2], tensors[1], tensors[3]])


def normalised_products(x, w, *variances):
    for variance in variances:
        x = x @ w * (1 / (variance + 1e-5).sqrt())
    return x


def test_what_each_thread_would_repeat_is_stored_by_one_launch():
    def kernels(rows):
        shapes = (rows, 256), (256, 256), *[(256,)] * 6
        inputs = [torch.empty(shape, device="meta", dtype=torch.half) for shape in shapes]
        torch.compiler.reset()
        return tw.explain(normalised_products, *inputs, gemm="triton").kernels

    assert ["sqrt_rn(" in x.source for x in kernels(1 << 17)] == [1] + [0] * 6
    assert len(kernels(64)) == 6


@pytest.mark.sampled(2)
def test_values_of_stored_broadcasts(every_engine, monkeypatch):
    monkeypatch.setattr(GpuTarget, "special_function_instructions", 10**6)
    inputs = sample(40, 16), sample(16, 16) / 4, sample(16).abs() + 1, sample(16).abs() + 2
    assert tw.explain(normalised_products, *inputs, target="sm_90").launches == 3
    assert_as_eager(normalised_products, *inputs)


def embedding_beside_heads(ids, table, heads, w):
    return F.embedding(ids, table) + F.linear(heads.transpose(1, 2).flatten(2), w)


def test_a_gather_leaves_room_for_the_pointers_of_operands():
    ids = torch.empty(2, 1500, dtype=torch.int64, device="meta")
    shapes = (32064, 3072), (2, 32, 1500, 96), (3072, 3072)
    rest = [torch.empty(shape, device="meta", dtype=torch.half) for shape in shapes]
    assert_fits_the_gpu(tw.explain(embedding_beside_heads, ids, *rest, gemm="triton"))


def test_vectors_over_the_columns_leave_room_for_them_too():
    def normalised(x, w, mean, factor, scale, bias):
        return (F.conv2d(x, w, padding=1) - mean) * factor * scale + bias

    shapes = (64, 35, 35, 64), (96, 3, 3, 64), *[(1, 1, 1, 96)] * 4
    inputs = [torch.empty(x, device="meta").half().permute(0, 3, 1, 2) for x in shapes]
    (kernel,) = tw.explain(normalised, *inputs, convolution="triton").kernels
    assert kernel.compile().registers <= 192


@pytest.mark.parametrize("function", [torch.sum, torch.softmax])
def test_lanes_follow_runs_of_odd_length(function):
    x = torch.empty(256, 64, 208, device="meta", dtype=torch.half)[..., :197]
    (kernel,) = tw.explain(lambda x: function(x, 1), x).kernels
    # Lanes that went along the reduced axis would each load from a sector of their own, and then
    # combine through hundreds of shuffles.
    assert len(sass.matching(sass.disassembled(kernel.compile().cubin), "SHFL")) < 10


@pytest.mark.sampled(2)
def test_values_in_runs_of_odd_length(every_engine, monkeypatch):
    def centred(x):
        return x - x.sum(1, keepdim=True)

    monkeypatch.setattr(writer, "LANES_DEFAULT_TO_THE_LAST_AXIS", True)
    x = whole_numbers(1, 3, 40, 16)[0].contiguous()[..., :7]
    assert "tl.store(tl.trans(" in tw.explain(centred, x, target="sm_90").source
    assert_as_eager(centred, x)


def norm_of_a_transposed_sum(x, y):
    return F.layer_norm(x + F.gelu(y[..., :-1]).mT, x.shape[-1:])


def test_a_row_that_is_transposed_as_it_loads_is_read_once():
    shapes = (8, 499, 768), (8, 768, 500)
    inputs = [torch.empty(shape, device="meta", dtype=torch.half) for shape in shapes]
    (kernel,) = unmarked(norm_of_a_transposed_sum, *inputs).kernels
    assert kernel.source.count("tl.load(") == 2 and "for start" not in kernel.source


@pytest.mark.sampled(2)
def test_values_of_rows_that_are_transposed_as_they_load(every_engine):
    assert_as_eager(norm_of_a_transposed_sum, sample(2, 9, 520), sample(2, 520, 10))
