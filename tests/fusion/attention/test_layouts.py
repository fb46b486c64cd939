"""What an attention kernel streams comes in wide, pipelined loads, from a copy if need be."""

import dataclasses
import math
import re

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.fusion.attention.accuracy import assert_errs_like_eager, with_gradients
from tests.helpers import assert_same, compiled, sample, small_chip
from triweld.tools import sass

sdpa = F.scaled_dot_product_attention
QUICK_MEMORY = dataclasses.replace(small_chip(), bandwidth=3e12, launch_seconds=0)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def planned(function, *inputs, **options):
    report = tw.explain(function, *inputs, attention="kernel", **{"target": "sm_90"} | options)
    return [kernel for kernel in report.kernels if kernel.kind == "attention"]


def permuted(q, k, v, table):
    return sdpa(q, k, v, table.permute(2, 0, 1))


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("function", "length", "depth", "extra"),
    [
        (permuted, 512, 64, [empty(512, 512, 12)]),
        (sdpa, 197, 64, [empty(12, 197, 197)]),
        (sdpa, 577, 64, [empty(577, 577, dtype=torch.bool)]),
        (sdpa, 512, 36, []),
    ],
    ids=["permuted bias", "odd bias", "odd mask", "odd heads"],
)
def test_every_tile_in_the_loop_comes_by_tma(function, length, depth, extra):
    (kernel,) = planned(function, *[empty(32, 12, length, depth) for _ in "qkv"], *extra)
    loop = kernel.source.partition("for start in")[2]
    assert "tl.load" not in loop and "_desc" in loop


def with_key_vectors(q, k, v, keep, bias):
    scores = q @ k.mT + bias[:, None, None]
    return scores.masked_fill(~keep[:, None, None], -math.inf).softmax(-1) @ v


def test_narrow_vectors_over_the_keys_come_by_tma():
    vectors = empty(32, 512, dtype=torch.bool), empty(32, 512)
    (kernel,) = planned(with_key_vectors, *[empty(32, 12, 512, 64) for _ in "qkv"], *vectors)
    (loop,) = sass.innermost_loops(sass.disassembled(kernel.compile().cubin))
    assert sass.matching(loop, "HGMMA") and not sass.matching(loop, "LDG.")


@pytest.mark.parametrize(
    ("keys", "of_a_buffer"),
    [
        (256, lambda x: x[:, :256]),
        (243, lambda x: x[:, 16:259]),
        (243, lambda x: x[:1, :243].expand(2, -1)),
    ],
    ids=["whole", "sliced", "expanded"],
)
@pytest.mark.parametrize("way", ["simulated", "gpu"])
@pytest.mark.sampled(2)
def test_values_with_vectors_by_tma(keys, of_a_buffer, way, request):
    request.getfixturevalue(way)
    q, k, v = (sample(2, 1, n, 16, dtype=torch.half) for n in (128, keys, keys))
    vectors = sample(2, 272) > -0.5, sample(2, 272, dtype=torch.half)
    inputs = [q, k, v, *map(of_a_buffer, vectors)]
    options = {"target": small_chip(), "attention": "kernel"}
    (kernel,) = planned(with_key_vectors, *inputs, target=small_chip())
    described = [x.tensor for x in kernel._launch.kernel.descriptors]
    assert [x.dtype for x in described if x.rank == 2] == [torch.bool, torch.half]
    assert_errs_like_eager(compiled(with_key_vectors, **options), with_key_vectors, inputs)


def test_tf32_operands_are_contiguous_along_their_depth(tf32):
    (kernel,) = planned(sdpa, *[empty(16, 12, 512, 64, dtype=torch.float32) for _ in "qkv"])
    assert set(re.findall(r"cp\.async\.c[ag]\S* [^;]*\], (0x\w+)", kernel.compile().ptx)) == {
        "0x10"
    }


def test_a_small_kernel_gets_no_copy():
    report = tw.explain(permuted, *[empty(2, 2, 40, 16) for _ in "qkv"], empty(40, 40, 2))
    assert [step.kind for step in report.steps] == ["attention"]


def test_the_gradient_of_a_windows_bias_fills_the_chip():
    kernels = planned(sdpa, *[empty(4096, 3, 49, 32) for _ in "qkv"], empty(3, 49, 49), train=True)
    assert len(kernels) == 4 and min(kernel.programs for kernel in kernels) > 64


def test_tiles_shrink_where_they_would_be_mostly_padding():
    (kernel,) = planned(sdpa, *[empty(256, 4, 144, 32) for _ in "qkv"])
    assert (kernel.config["M_BLOCK"], kernel.config["J_BLOCK"]) == (64, 64)


@pytest.mark.parametrize(
    ("function", "depth", "extra"),
    [
        (permuted, 16, lambda: torch.randn(70, 70, 2).half()),
        (sdpa, 16, lambda: torch.rand(70, 70) < 0.8),
        (sdpa, 12, lambda: torch.randn(70, 70).half()),
    ],
    ids=["permuted bias", "odd mask", "odd heads and bias"],
)
@pytest.mark.sampled(1)
def test_values_from_the_copies(function, depth, extra, simulated):
    inputs = [*(torch.randn(2, 2, 70, depth).half() for _ in "qkv"), extra()]
    options = {"target": QUICK_MEMORY, "attention": "kernel"}
    assert tw.explain(function, *inputs, **options).steps[0].kind != "attention"
    assert_errs_like_eager(compiled(function, **options), function, inputs)


def test_values_from_transposed_tf32_operands(tf32, simulated):
    inputs = [torch.randn(2, 2, 96, 16) for _ in "qkv"]
    options = {"target": QUICK_MEMORY, "attention": "kernel"}
    assert tw.explain(sdpa, *inputs, **options).steps[0].kind != "attention"
    got = compiled(sdpa, **options)(*inputs)
    assert_same(got, sdpa(*(x.double() for x in inputs)).float(), atol=5e-3)


@pytest.mark.parametrize("windows", [48, 47])
@pytest.mark.sampled(1)
def test_values_of_a_bias_gradient_that_is_summed_in_parts(windows):
    inputs = [*(torch.randn(windows, 1, 49, 8) for _ in "qkv"), torch.randn(49, 49)]
    chip = dataclasses.replace(small_chip(), multiprocessors=8)
    leaves = [x.requires_grad_() for x in inputs]
    assert min(x.programs for x in planned(sdpa, *leaves, train=True, target=chip)) > 1
    run = compiled(sdpa, target=chip, attention="kernel")
    assert_same(with_gradients(run, inputs), with_gradients(sdpa, inputs))


def test_a_cpu_gathers_no_permuted_bias(native):
    inputs = *(sample(4, 4, 96, 16) for _ in "qkv"), sample(96, 96, 4)
    with torch.no_grad():
        (plan,) = tw.explain(permuted, *inputs, attention="kernel", target="cpu").plans
        (launch,) = (x for x in plan.launches if "softmax" in plan.kernels[x.kernel].name)
        (bias,) = (x for x in map(plan.buffers.get, launch.tensors) if x.shape[-2:] == (96, 96))
        assert 1 in bias.strides[-2:]
        assert_same(compiled(permuted, attention="kernel")(*inputs), permuted(*inputs))
