"""A CPU's convolutions that sum strips of pixels in its registers."""

import dataclasses
import re
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_round_trips, assert_same, compiled, sample
from tests.layers.test_infinite_weights import tap_by_tap
from triweld.fusion.targets.cpu import this_cpu
from triweld.runtime.cpu.building import FLAGS
from triweld.runtime.cpu.lowering import INCLUDE

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="these kernels are a CPU's")

FORMS = {
    "depthwise": (F.conv2d, (2, 20, 5, 19), (20, 1, 5, 5), {"padding": 2, "groups": 20}),
    "strided": (F.conv2d, (1, 8, 7, 37), (8, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 8}),
    "multiplied": (F.conv2d, (1, 9, 6, 9), (18, 1, 2, 3), {"dilation": 2, "groups": 9}),
    "groups of 4": (F.conv2d, (2, 20, 4, 6), (20, 4, 3, 3), {"padding": 1, "groups": 5}),
    "groups of 24": (F.conv2d, (1, 48, 4, 8), (48, 24, 3, 3), {"stride": 2, "groups": 2}),
    "stem": (F.conv2d, (1, 3, 56, 60), (32, 3, 3, 7), {"padding": (1, 3), "stride": 2}),
    "ragged": (F.conv2d, (1, 5, 28, 29), (40, 5, 3, 3), {"padding": 1}),
    "one long axis": (F.conv1d, (2, 8, 50), (8, 1, 35), {"padding": 3, "groups": 8}),
    "three axes": (F.conv3d, (1, 4, 3, 4, 5), (4, 1, 3, 3, 3), {"padding": 1, "groups": 4}),
}


def slow_cpu(vector_bytes=64):
    """On it, toy images are worth laying out weights for."""
    return dataclasses.replace(this_cpu(), scalar_rate=1e3, vector_bytes=vector_bytes)


def in_strips(report):
    return ["for visit in" in kernel.source for kernel in report.kernels]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("vector_bytes", [64, 32])
@pytest.mark.sampled(6)
def test_each_form_with_its_inputs_gradient(vector_bytes, name, native):
    convolve, x_shape, w_shape, keywords = FORMS[name]
    x, w, target = sample(*x_shape, grad=True), sample(*w_shape) / 8, slow_cpu(vector_bytes)

    def layer(x, w):
        return convolve(x, w, **keywords).tanh()

    assert any(in_strips(tw.explain(layer, x, w, target=target)))
    results = compiled(layer, target=target, tuning=False)(x, w), layer(x, w)
    upstream = torch.randn_like(results[1])
    assert_same(*([y, *torch.autograd.grad(y, x, upstream)] for y in results))


@pytest.mark.parametrize(("width", "groups"), [(19, 16), (2, 16), (19, 4)])
def test_an_infinite_weight_never_meets_the_padding(width, groups, native):
    x, w = sample(1, 16, 3, width), sample(16, 16 // groups, 5, 5)
    w[1, 0, 0, 0], w[-1, -1, 2, -1] = torch.inf, -torch.inf
    run = compiled(F.conv2d, target=slow_cpu(), convolution="triton")
    assert_same(run(x, w, None, 1, 2, 1, groups), tap_by_tap(x, w, groups, 1, 2))


def test_ragged_channels_that_are_one_broadcast_plane(native):
    def layer(x, w):
        return F.conv2d(x.expand(2, 20, 5, 4), w, padding=1, groups=20)

    x, w = sample(2, 1, 5, 4), sample(20, 1, 3, 3)
    assert_same(compiled(layer, target=slow_cpu(), convolution="triton")(x, w), layer(x, w))


def test_overlapping_strips_update_an_input_once(engine):
    def update(total, x, w):
        total += F.conv2d(x, w, padding=1, groups=16)

    x = sample(1, 16, 2, 17).contiguous(memory_format=torch.channels_last)
    totals, w = [x.clone(), x.clone()], sample(16, 1, 3, 3)
    compiled(update, target=slow_cpu(), convolution="triton")(totals[0], x, w)
    update(totals[1], x, w)
    assert_same(*totals)


@pytest.mark.parametrize(("filters", "groups"), [(24, 24), (120, 1)])
def test_a_convolution_begins_the_mean_of_each_plane(filters, groups, native):
    def excite(x, w):
        y = F.conv2d(x, w, padding=1, groups=groups).tanh()
        return y * y.mean((2, 3), keepdim=True), y.sum(3, keepdim=True)

    x = sample(2, 24, 23, 17).contiguous(memory_format=torch.channels_last)
    w, options = sample(filters, 24 // groups, 3, 3) / 8, {"target": slow_cpu(), "tuning": False}
    x[1, 0, 5, 8] = torch.nan
    report = tw.explain(excite, x, w, convolution="triton", **options)
    (source,) = (x.source for x in report.kernels if "for visit in" in x.source)
    assert "for strip in" in source
    assert_round_trips(report.programs[-1])
    assert_same(compiled(excite, convolution="triton", **options)(x, w), excite(x, w))


def known_layer(x_shape, w_shape, **attrs):
    b = tw.NetBuilder()
    x, w = b.create_input("float32", x_shape), b.create_input("float32", w_shape, const=True)
    return b.build(b.relu(b.conv2d(x, w, **attrs)))


def test_one_kernel_takes_rows_that_are_shorter_than_its_strips(native):
    program, w = known_layer(("n", 5, "h", "w"), (32, 5, 3, 3), paddings=1), sample(32, 5, 3, 3)
    run = tw.compile(program, specialise=False)
    for sizes in ((2, 5, 3, 21), (1, 5, 4, 2), (0, 5, 2, 9), (1, 5, 1, 1), (1, 5, 2, 40)):
        x = sample(*sizes)
        assert_same(run(x, w), tw.evaluate(program, x, w))


def test_one_kernel_pools_rows_of_any_length(engine):
    b = tw.NetBuilder()
    x = b.create_input("float32", ("n", 5, "h", "w"))
    w = b.create_input("float32", (24, 5, 3, 3), const=True)
    program = b.build(b.reduce_mean(b.relu(b.conv2d(x, w, paddings=1)), (2, 3)))
    run, w = tw.compile(program, specialise=False, target="cpu"), sample(24, 5, 3, 3)
    for sizes in ((1, 5, 2, 9), (2, 5, 2, 2), (0, 5, 2, 9), (1, 5, 1, 17)):
        x = sample(*sizes)
        assert_same(run(x, w), tw.evaluate(program, x, w))


@pytest.mark.parametrize(
    ("filters", "groups", "cache"),
    [(40, 1, {"cache_bytes": 2048}), (16, 16, {"cache_bytes": 2048}), (16, 1, {"l1_bytes": 2048})],
    ids=["weights", "images", "planes"],
)
@pytest.mark.sampled(3)
def test_what_the_cache_cannot_hold_is_prefetched(filters, groups, cache, engine):
    program = known_layer((4, 16, 4, 9), (filters, 16 // groups, 3, 3), paddings=1, groups=groups)
    target = dataclasses.replace(slow_cpu(), multiprocessors=1, **cache)
    assert "__builtin_prefetch" in tw.explain(program, target=target).steps[-1].c_source
    x, w = sample(4, 16, 4, 9), sample(filters, 16 // groups, 3, 3)
    assert_same(tw.compile(program, target=target)(x, w), tw.evaluate(program, x, w))


def test_known_weights_are_laid_out_once_and_channels_first_is_read_as_it_lies():
    program = known_layer((1, 3, 9, 9), (32, 3, 3, 3), strides=2)
    report = tw.explain(program, target="cpu")
    assert in_strips(report) == [True]
    assert_round_trips(report.programs[-1])


@pytest.mark.parametrize("groups", [1, 64])
def test_gcc_keeps_the_sums_in_registers(groups):
    if not shutil.which(compiler := "x86_64-linux-gnu-gcc"):
        pytest.skip("gcc for x86 is not installed")
    program = known_layer((1, 64, 4, 28), (64, 64 // groups, 3, 3), paddings=1, groups=groups)
    source = tw.explain(program, target=slow_cpu()).steps[-1].c_source
    command = [
        compiler,
        *FLAGS,
        "-march=skylake-avx512",
        "-I",
        INCLUDE,
        "-S",
        "-o",
        "-",
        "-xc",
        "-",
    ]
    code = subprocess.check_output(command, input=source, text=True)
    assert "vfmadd" in code and not re.search(r"vfmadd.*\(%rsp", code)


def test_shuffled_concats_do_not_pile_up_in_one_kernel(native):
    def units(x, *branches):
        for branch in branches:
            x = torch.cat([x[:, :6], branch], 1).unflatten(1, (2, 6)).transpose(1, 2).flatten(1, 2)
        return x

    inputs = sample(1, 12, 3, 3), *sample(4, 1, 6, 3, 3)
    report = tw.explain(units, *inputs, target="cpu")
    assert max(kernel.source.count("tl.load") for kernel in report.kernels) <= 3
    assert_same(compiled(units)(*inputs), units(*inputs))


def test_pooling_is_written_out_and_a_short_softmax_is_not(native):
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1)

    def kinds(function):
        target = dataclasses.replace(this_cpu(), multiprocessors=1)
        return {kernel.kind for kernel in tw.explain(function, x, target=target).kernels}

    x = sample(4, 20, 9, 9).contiguous(memory_format=torch.channels_last)
    x[0, 0, 4, 4] = torch.nan
    assert "reduction" not in kinds(pool) and "reduction" in kinds(lambda x: x.softmax(0))
    assert_same(compiled(pool)(x), pool(x))


def test_pooling_has_its_own_kernel_ahead_of_a_norm_over_whole_images(native):
    def mixed(x):
        return F.group_norm(F.avg_pool2d(x, 3, 1, 1) - x, 1)

    x = sample(1, 64, 7, 7).contiguous(memory_format=torch.channels_last)
    kernels = tw.explain(mixed, x, target="cpu").kernels
    assert [x.kind for x in kernels if "avg_pool2d" in x.ops] == ["pointwise"]
    assert_same(compiled(mixed)(x), mixed(x))


@pytest.mark.parametrize("side", [6, 7])
def test_patches_that_do_not_overlap(side, native):
    program = known_layer((2, 3, 2 * side, 5 * side), (48, 3, side, side), strides=side)
    x, w = sample(2, 3, 2 * side, 5 * side), sample(48, 3, side, side) / 8
    assert in_strips(tw.explain(program, target="cpu"))[-1]
    assert_same(tw.compile(program)(x, w), tw.evaluate(program, x, w))


def test_a_residual_is_overwritten_where_it_is_read_though_strips_overlap(native):
    def block(x, w, v):
        shortcut = F.conv2d(x, w, padding=1).relu()
        total = (F.conv2d(x, v, padding=1) + shortcut).tanh()
        return total - total.flip(0)

    x = sample(2, 8, 40, 37).contiguous(memory_format=torch.channels_last)
    inputs, options = (
        (x, sample(64, 8, 3, 3) / 8, sample(64, 8, 3, 3) / 8),
        {"target": slow_cpu(), "tuning": False},
    )
    (plan,) = tw.explain(block, *inputs, **options).plans
    assert any(getattr(step, "donor", None) for step in plan.steps)
    assert_same(compiled(block, **options)(*inputs), block(*inputs))
