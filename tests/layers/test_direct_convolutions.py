"""A GPU's kernels for depthwise convolutions, images of few channels, and pooling."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import assert_fits_the_gpu, assert_round_trips, assert_same, compiled, sample
from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.tools import sass

# On it, toy images are worth copying and taking in strips.
TINY_CHIP = dataclasses.replace(DEFAULT_TARGET, multiprocessors=1, scalar_rate=1e7)
FORMS = {
    "7 by 7": (F.conv2d, (2, 16, 11, 23), (16, 1, 7, 7), {"padding": 3, "groups": 16}),
    "strided": (F.conv2d, (2, 8, 13, 9), (8, 1, 7, 5), {"padding": 2, "stride": 2, "groups": 8}),
    "dilated": (F.conv2d, (1, 5, 14, 9), (10, 1, 4, 3), {"dilation": 2, "groups": 5}),
    "narrow groups": (F.conv2d, (2, 6, 8, 6), (4, 3, 3, 3), {"padding": 1, "groups": 2}),
    "one axis": (F.conv1d, (3, 24, 200), (24, 1, 15), {"padding": 7, "groups": 24}),
    "one long axis": (F.conv1d, (1, 8, 50), (8, 1, 35), {"padding": 3, "groups": 8}),
    "three axes": (F.conv3d, (1, 4, 6, 4, 5), (4, 1, 3, 3, 3), {"padding": 1, "groups": 4}),
    "stem": (F.conv2d, (2, 3, 13, 12), (8, 3, 7, 7), {"padding": 3, "stride": 2}),
    "ragged channels": (F.conv2d, (2, 10, 6, 5), (13, 10, 3, 3), {"padding": 1}),
}


def assert_trains_like_eager(name, dtype=torch.float32, dynamic=False):
    convolve, x_shape, w_shape, keywords = FORMS[name]
    shapes = x_shape, w_shape, w_shape[:1]
    leaves = [(sample(*shape, dtype=dtype) / 4).requires_grad_() for shape in shapes]

    def layer(*operands):
        return convolve(*operands, **keywords).tanh()

    ours = compiled(layer, dynamic, target=TINY_CHIP, convolution="triton", gpu_tiles=True)
    results = ours(*leaves), layer(*leaves)
    upstream = torch.randn_like(results[1]) / 16
    got, want = ([y, *torch.autograd.grad(y, leaves, upstream)] for y in results)
    assert_same(got, want)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled(7)
def test_each_form_with_its_gradients(name, engine):
    assert_trains_like_eager(name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the compiled code runs on the GPU itself")
@pytest.mark.parametrize("name", ["7 by 7", "strided", "one axis", "stem"])
@pytest.mark.sampled(2)
def test_they_are_right_as_compiled_for_a_gpu(name, simulated):
    assert_trains_like_eager(name, torch.half)


def test_strips_serve_any_size(engine):
    b = tw.NetBuilder()
    x, w = b.create_input(tw.Float(32), (2, 8, "rows", 40), "x"), sample(8, 1, 5, 5)
    y = b.conv2d(x, b.parameter(w, "w"), paddings=2, groups=8)
    run = tw.compile(b.build(y), target=TINY_CHIP, convolution="triton")
    for rows in (23, 1, 17, 32):
        given = sample(2, 8, rows, 40)
        assert_same(run(x=given), F.conv2d(given, w, padding=2, groups=8))


def test_an_infinite_pixel_reaches_only_its_own_windows(engine):
    x, w = sample(1, 3, 16, 16), sample(8, 3, 7, 7)
    x[0, 1, 2, 9] = torch.inf

    def stem(x, w):
        return F.conv2d(x, w, stride=2, padding=3).isfinite()

    assert torch.equal(compiled(stem, target=TINY_CHIP, convolution="triton")(x, w), stem(x, w))


def images(*shape, dtype=torch.bfloat16):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return x.contiguous(memory_format=torch.channels_last)


def code_of(kernel):
    return sass.disassembled(kernel.compile().cubin)


def test_a_large_window_is_a_loop_whose_rows_share_wide_loads():
    x, w = images(64, 384, 14, 14), images(384, 1, 7, 7)
    report = tw.explain(lambda x, w: F.conv2d(x, w, padding=3, groups=384), x, w, target="sm_90")
    assert_fits_the_gpu(report)
    assert_round_trips(report.programs[0])
    (loop,) = sass.innermost_loops(code_of(report.kernels[-1]))
    loads, products = sass.matching(loop, "LDG"), sass.matching(loop, "FFMA")
    assert set(map(sass.width_of, loads)) == {16}
    assert len(products) / (8 * len(loads)) > 2  # with no sharing, each takes two loads


def test_an_image_of_three_channels_is_not_loaded_element_by_element():
    x, w = images(128, 3, 224, 224), images(64, 3, 7, 7)
    report = tw.explain(lambda x, w: F.conv2d(x, w, stride=2, padding=3), x, w, target="sm_90")
    code = code_of(report.kernels[-1])
    assert not sass.matching(code, "LDG.")
    assert min(map(sass.width_of, sass.matching(code, "LDGSTS"))) >= 8


def test_pooling_is_pointwise_code_with_no_shared_memory():
    report = tw.explain(lambda x: F.max_pool2d(x, 3, 2, 1), images(128, 64, 112, 112))
    (kernel,) = report.kernels
    assert (kernel.kind, kernel.compile().shared_bytes) == ("pointwise", 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: x.unflatten(0, (3, 1)).softmax(0),
        lambda x: ((x * -0.0).abs() * -1).sum(0).signbit(),
        lambda x: ((x > 0).sum(0), (x > 0).any(0), x.to(torch.int8).prod(0), x.var(0)),
    ],
)
@pytest.mark.sampled(8)
def test_unrolled_reductions_give_eagers_values(function, every_engine):
    x = (sample(3, 4, 12, 11) * 2).round().contiguous(memory_format=torch.channels_last)
    report = tw.explain(function, x, target=TINY_CHIP)
    assert "reduction" not in [kernel.kind for kernel in report.kernels]
    assert_same(compiled(function, target=TINY_CHIP)(x), function(x))
