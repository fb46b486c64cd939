"""Ops that torch traces only for CUDA tensors, and tensors too large for any other engine."""

import copy

import pytest
import torch
from torch import nn

from tests.helpers import assert_same, compiled, sample
from tests.runtime.cuda.real import in_its_own_process, on_a_gpu, relative_error

pytestmark = on_a_gpu


def step_of(model, run, x, autocast):
    with torch.autocast("cuda", torch.float16, enabled=autocast):
        y = run(x)
    y = y[0] if isinstance(y, tuple) else y
    y.backward(torch.linspace(0, 999, y.numel(), device="cuda").cos().view_as(y).to(y.dtype))
    return [y, *(weight.grad for weight in model.parameters()), *model.buffers()]


def assert_trains_as_eager(model, x, tolerance, autocast=False, **options):
    other = copy.deepcopy(model.cuda())
    ours = step_of(other, compiled(other, **options), x, autocast)
    for got, want in zip(ours, step_of(model, model, x, autocast), strict=True):
        assert got.dtype == want.dtype and relative_error(got, want) < tolerance


def test_cudnns_batch_norm_updates_its_statistics():
    model = nn.Sequential(nn.Conv2d(8, 24, 3, bias=False), nn.BatchNorm2d(24))
    assert_trains_as_eager(model, sample(6, 8, 14, 14) + 2, 1e-2, autocast=True)


def test_the_fused_rms_norm_gets_kernels():
    model = nn.Sequential(nn.Linear(192, 192), nn.RMSNorm(192)).bfloat16()
    assert_trains_as_eager(model, sample(48, 192, dtype=torch.bfloat16), 2e-2)


def test_autocasts_softmax_from_fp16_to_fp32():
    model = nn.Sequential(nn.Linear(48, 48), nn.Softmax(1), nn.Linear(48, 48), nn.LogSoftmax(1))
    assert_trains_as_eager(model, sample(40, 48), 2e-2, autocast=True)


def test_the_fused_lstm_cell_keeps_its_workspace():
    assert_trains_as_eager(nn.LSTMCell(24, 40), sample(6, 24), 1e-4, fallback="allow")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_embedding_bag_gives_the_shapes_that_were_traced(mode):
    bags = torch.randint(30, (6, 7), device="cuda")
    assert_trains_as_eager(nn.EmbeddingBag(30, 24, mode=mode), bags, 1e-4, fallback="allow")


def test_a_grouped_product_has_eagers_padded_rows():
    def product(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends)

    x, w = sample(80, 64, dtype=torch.bfloat16), sample(4, 28, 64, dtype=torch.bfloat16)
    inputs = x, w, torch.tensor([32, 48, 48, 80], device="cuda").int()
    assert_same(compiled(product)(*inputs), product(*inputs), check_stride=True, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_scaled_product_in_fp8_saturates_as_cublas_does(dtype):
    def product(x, y, scale):
        return torch._scaled_mm(x, y.T, scale, scale, out_dtype=dtype)

    x = torch.tensor([64, -64, 2**-6, torch.nan], device="cuda").repeat(8)[:, None].repeat(1, 32)
    inputs = x.to(dtype), x.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    assert_same(compiled(product)(*inputs).float(), product(*inputs).float())


@in_its_own_process
def test_offsets_beyond_two_billion():
    x = torch.empty(65_600, 32_768, dtype=torch.int8, device="cuda")
    for rows in x.chunk(16):
        rows.random_(-99, 99)
    tail, picked = x[-50:], torch.tensor([65_599, 1, 65_536], device="cuda")
    assert_same(compiled(lambda x: x - 3)(x)[-50:], tail - 3)
    assert_same(compiled(lambda x: x.T.contiguous())(x)[:, -50:], tail.T)
    assert_same(compiled(lambda x: x.amin(1))(x)[-50:], tail.amin(1))
    assert_same(compiled(lambda x, at: x[at])(x, picked), torch.stack([x[-1], x[1], x[65_536]]))


@in_its_own_process
def test_a_product_of_over_two_billion_elements():
    x, w = sample(65_792, 64, dtype=torch.bfloat16), sample(64, 32_768, dtype=torch.bfloat16)
    y = compiled(lambda x, w: (x @ w).abs(), gemm="triton")(x, w)
    for rows in (slice(300), slice(-300, None)):
        assert relative_error(y[rows], (x[rows] @ w).abs()) < 1e-2
