"""Convolutions as implicit GEMMs and as direct kernels, and the library beside them."""

import copy
import functools
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triweld as tw
from benchmarks.workloads import images
from tests.helpers import DEVICE, assert_round_trips, assert_same, compiled, sample
from triweld.fusion.rewrites.column_statistics import ColumnStatistics
from triweld.fusion.targets.target import Target
from triweld.runtime.cpu.processor import Processor

# The function, the shapes of the input and the weight, and the keywords.
FORMS = {
    "padded": (F.conv2d, (2, 16, 6, 5), (24, 16, 3, 3), {"padding": 1}),
    "strided": (F.conv2d, (2, 9, 7, 8), (7, 9, 3, 2), {"padding": (1, 2), "stride": (2, 3)}),
    "depthwise": (F.conv2d, (2, 5, 7, 6), (5, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 5}),
    "stem": (F.conv2d, (2, 3, 9, 8), (8, 3, 5, 4), {"padding": 2, "stride": 2}),
    "one tap": (F.conv2d, (2, 5, 3, 4), (7, 5, 1, 1), {}),
    "dilated groups": (
        F.conv1d,
        (2, 18, 11),
        (16, 9, 3),
        {"stride": 2, "dilation": 3, "groups": 2},
    ),
    "narrow groups": (F.conv3d, (1, 4, 3, 4, 3), (6, 2, 2, 2, 1), {"padding": 1, "groups": 2}),
    "transposed": (
        F.conv_transpose2d,
        (2, 5, 3, 4),
        (5, 3, 3, 3),
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
}


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_trains_like_eager(name, dtype=torch.float32, **options):
    convolve, x_shape, w_shape, keywords = FORMS[name]
    filters = w_shape[convolve is F.conv_transpose2d]
    leaves = [(sample(*n, dtype=dtype) / 4).requires_grad_() for n in (x_shape, w_shape, [filters])]

    def layer(*operands):
        return convolve(*operands, **keywords).tanh()

    results = compiled(layer, **options)(*leaves), layer(*leaves)
    upstream = torch.randn_like(results[1]) / 4
    got, want = ([y, *torch.autograd.grad(y, leaves, upstream)] for y in results)
    assert_same(got, want)
    assert [x.stride() for x in got] == [x.stride() for x in want]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled(10)
def test_each_form_with_its_gradients(name, engine):
    assert_trains_like_eager(name, convolution="triton")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the compiled code has run on the GPU itself")
@pytest.mark.parametrize("name", ["padded", "strided", "depthwise"])
@pytest.mark.sampled(2)
def test_they_are_right_as_compiled_for_a_gpu(name, simulated):
    assert_trains_like_eager(name, torch.half, convolution="triton")


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("filled", ["input", "weight", "upstream"])
@pytest.mark.sampled(4)
def test_a_filled_operand_is_still_padded_with_zeros(filled, name, engine):
    convolve, x_shape, w_shape, keywords = FORMS[name]

    def step(x, w):
        x = torch.full_like(x, 0.5) if filled == "input" else x
        w = torch.full_like(w, 0.5) if filled == "weight" else w
        y, pullback = torch.func.vjp(functools.partial(convolve, **keywords), x, w)
        return y, *pullback(torch.full_like(y, 0.5) if filled == "upstream" else y.cos())

    x, w = sample(*x_shape) / 4, sample(*w_shape) / 4
    assert_same(compiled(step, convolution="triton")(x, w), step(x, w))


@pytest.mark.parametrize("name", ["strided", "transposed"])
def test_the_library_gives_the_same(name, native):
    assert_trains_like_eager(name, convolution="library")


def program_with_gradients(x_shape, w_shape, **attrs):
    b = tw.NetBuilder()
    x, w = (b.create_input("float32", shape) for shape in (x_shape, w_shape))
    y = b.tanh(b.conv2d(x, w, **attrs))
    return b.build([y, *b.grad(y, [x, w])])


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.sampled(3)
def test_symbolic_sizes_and_empty_batches(groups, every_engine):
    shape = 3, 3 // groups, 3, 2
    program = program_with_gradients(
        ("n", 3, "h", "w"), shape, strides=(2, 1), paddings=1, groups=groups
    )
    run = tw.compile(program, convolution="triton")
    for sizes in ((2, 3, 7, 5), (0, 3, 4, 3), (1, 3, 2, 1)):
        inputs = sample(*sizes), sample(*shape) / 4
        assert_same(run(*inputs), tw.evaluate(program, *inputs))


def test_every_stage_prints_and_evaluates():
    program = program_with_gradients((2, 3, 5, 6), (4, 3, 3, 3), strides=2, paddings=1)
    lowered = tw.explain(program, convolution="triton").programs[-1]
    assert_round_trips(lowered)
    inputs = sample(2, 3, 5, 6), sample(4, 3, 3, 3) / 4
    assert_same(tw.evaluate(lowered, *inputs), tw.evaluate(program, *inputs))


def test_a_nan_in_a_gradient_reaches_only_its_own_window(engine):
    x, w = sample(1, 8, 8, 8, grad=True), sample(8, 8, 3, 3)
    upstream = torch.ones(1, 8, 4, 4, device=DEVICE)
    upstream[0, 0, 1, 1] = torch.nan
    layer = functools.partial(F.conv2d, stride=2, padding=1)
    (dx,) = torch.autograd.grad(compiled(layer, convolution="triton")(x, w), x, upstream)
    assert dx[..., 1:4, 1:4].isnan().all() and dx.isnan().sum() == 8 * 9


@pytest.mark.sampled(2)
def test_statistics_begin_in_the_epilogues_both_ways(every_engine):
    """Around a mean of 1,000, a sum of plain squares would lose the variance."""
    b = tw.NetBuilder()
    x, w = b.create_input("float32", (3, 8, 7, 7)), b.create_input("float32", (8, 8, 3, 3))
    y = b.conv2d(x, w, paddings=1) + 1000.0
    centred = y - b.reduce_mean(y, [0, 2, 3], True)
    variance = b.reduce_var(y, [0, 2, 3], True, 0)
    z = b.conv2d(b.tanh(centred * b.rsqrt(variance)), w)
    program, inputs = (
        b.build([variance, *b.grad(z, [x])]),
        (sample(3, 8, 7, 7), sample(8, 8, 3, 3) / 8),
    )
    with (
        mock.patch.object(Target, "longest_unsplit_reduction", 1000),
        mock.patch.object(ColumnStatistics, "_pays", return_value=True),
    ):
        assert_same(
            tw.compile(program, convolution="triton")(*inputs),
            tw.evaluate(program, *inputs),
            rtol=1e-3,
            atol=2e-3,
        )
        kernels = tw.explain(program, convolution="triton").kernels
    assert sum(k.kind == "matmul" and "part = tile_m" in k.source for k in kernels) == 2


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (2, 1, 1, 2), (3, 2, 0, 1, True)])
def test_the_gradient_of_max_pooling_needs_no_scatter(window, engine):
    x = sample(2, 3, 8, 7).round().requires_grad_()  # with ties

    def pool(x):
        return F.max_pool2d(x, *window)

    upstream = torch.randn_like(pool(x))
    assert_same(*(torch.autograd.grad(f(x), x, upstream) for f in (compiled(pool), pool)))
    assert "scatter" not in [step.kind for step in tw.explain(pool, x, train=True).steps]


def test_the_gradient_of_a_pooled_sum_goes_to_the_winners_alone(every_engine):
    gradient = torch.func.grad(lambda x: F.max_pool2d(x, 3, 2).sum())
    x = sample(2, 3, 8, 7)
    assert_same(compiled(gradient)(x), gradient(x))


class UNetBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 12, 3, padding=1)
        self.up, self.last = nn.ConvTranspose2d(12, 8, 2, stride=2), nn.Conv2d(16, 2, 3, padding=1)
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        skip = F.silu(self.norm(self.first(x)))
        return self.last(torch.cat([self.up(self.down(F.max_pool2d(skip, 2)).tanh()), skip], 1))


def convnext():
    return pytest.importorskip("timm").models.convnext.ConvNeXt(
        depths=(1, 1, 0, 0), dims=(8, 12, 12, 12), patch_size=1, ls_init_value=0.5, num_classes=3
    )


@pytest.mark.parametrize("build", [UNetBlock, convnext])
def test_a_training_step_matches_eager(build, native):
    eager, x = build().to(DEVICE), sample(2, 3, 16, 20)
    twin = copy.deepcopy(eager)
    results = compiled(twin, convolution="triton")(x), eager(x)
    assert_same(*results)
    assert results[0].stride() == results[1].stride()
    for y in results:
        y.square().mean().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (twin, eager)), rtol=1e-3)


def on_meta(module, *shape, layout=torch.channels_last):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta", memory_format=layout)
    return module.to("meta", torch.bfloat16), x


def test_a_model_with_channels_first_converts_its_input_once():
    block = images.Bottleneck(256, 64).to(memory_format=torch.contiguous_format)
    model = nn.Sequential(nn.Conv2d(32, 256, 3, padding=1), nn.MaxPool2d(2), block)
    model, x = on_meta(model, 64, 32, 56, 56, layout=torch.contiguous_format)
    report = tw.explain(model, x, train=True, convolution="triton")
    assert not report.library_calls
    large = [step for step in report.steps if step.bytes > x.nbytes and step.kind == "pointwise"]
    assert [
        step.ops for step in large if set(step.ops) <= {"convolution", "convolution_backward"}
    ] == [("convolution",), ("convolution_backward",)]


def test_on_a_gpu_only_what_is_bound_by_arithmetic_stays_with_the_library():
    model = nn.Sequential(nn.Conv2d(512, 512, 3), nn.ReLU(), nn.Conv2d(512, 32, 1), nn.ReLU())
    library, bias_and_relu, kernel = tw.explain(
        *on_meta(model.to(memory_format=torch.channels_last), 64, 512, 34, 34)
    ).steps
    assert library.kind == "library" and "cuDNN's: " in library.choice
    assert bias_and_relu.ops == ("convolution", "relu")
    assert kernel.kind == "matmul" and "cuDNN's: " in kernel.choice


@pytest.mark.parametrize("gemm", ["auto", "library"])
def test_the_option_gemm_does_not_take_a_convolution(gemm):
    layer = on_meta(nn.Conv2d(2048, 2048, 1, bias=False), 64, 2048, 14, 14)
    assert not tw.explain(*layer, convolution="triton", gemm=gemm).library_calls


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it stands in for the CPU's clock")
@pytest.mark.parametrize(("times", "kind"), [([1.0, 3.0], "matmul"), ([3.0, 1.0], "library")])
def test_both_ways_are_timed_and_later_plans_follow(times, kind, native, empty_cache):
    layer, x = nn.Conv2d(8, 8, 3).requires_grad_(False), sample(2, 8, 6, 6)
    with mock.patch.object(Processor, "seconds", side_effect=itertools.cycle(times)):
        assert_same(compiled(layer, mode="max-autotune", tuning_seconds=0)(x), layer(x))
    steps = tw.explain(layer, x, target="cpu").steps
    assert [x.kind for x in steps if re.search("(kernel|library): 1.0 s measured", x.choice)] == [
        kind
    ]


def test_integers_are_still_a_library_call():
    x, w = (sample(*shape, dtype=torch.int64).cpu() for shape in ((1, 2, 4, 4), (3, 2, 2, 2)))
    assert_same(compiled(F.conv2d, convolution="triton")(x, w), F.conv2d(x, w))
