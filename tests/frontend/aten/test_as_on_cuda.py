"""What eager does otherwise on CUDA than on a CPU. Fake CUDA tensors show it with no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import triweld as tw
from benchmarks.workloads import gpu
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.frontend.aten.decompositions import decompositions

aten = torch.ops.aten


def on_cuda(*tensors):
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in tensors]


def traced_for_cuda(function, *tensors):
    """The graph that Triweld lowers for CUDA tensors. It runs on any."""
    with FakeTensorMode():
        return make_fx(function, decompositions())(*on_cuda(*tensors))


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_shuffle_has_the_strides_of_torchs_generic_kernel(groups, layout):
    images = sample(2, 4, 3, 3).contiguous(memory_format=layout)
    got = traced_for_cuda(lambda x: F.channel_shuffle(x, groups), images)(images)
    want = aten.native_channel_shuffle.default.decompose(images, groups)
    assert_same(got, want, check_stride=True)


@pytest.mark.parametrize("divide", [torch.div, aten.div.Scalar], ids=["Tensor", "Scalar"])
def test_dividing_by_a_constant_multiplies_by_its_reciprocal(divide, every_engine):
    x = sample(512)
    product = (x.cpu() * torch.tensor(1 / 448)).to(x.device)
    assert not torch.equal(product.cpu(), x.cpu() / 448)
    assert torch.equal(compiled(traced_for_cuda(lambda x: divide(x, 448), x))(x), product)
    assert torch.equal(compiled(lambda x: divide(x, 448))(x), x / 448)


def test_dividing_by_zero_gives_infinities():
    x = torch.tensor([-1.0, 0.0, 1.0])
    assert_same(traced_for_cuda(lambda x: x / 0, x)(x), x / 0)


def test_the_absolute_value_of_a_bool_is_itself(every_engine):
    b, x = tw.NetBuilder(), sample(3, 40, dtype=torch.bool)
    program = b.build(b.abs(b.create_input("bool", x.shape)))
    assert_same([tw.evaluate(program, x), tw.compile(program, fallback="error")(x)], [x, x])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_scaled_product_in_fp8_saturates(dtype):
    def product(x, y, scale):
        return torch._scaled_mm(x, y.T, scale, scale, out_dtype=dtype)

    rows = torch.tensor([64, -64, 2**-6, torch.nan], device=DEVICE).repeat(4)[:, None].repeat(1, 32)
    inputs = *(rows.to(torch.float8_e4m3fn) for _ in range(2)), torch.ones((), device=DEVICE)
    largest = torch.finfo(dtype).max
    got = compiled(traced_for_cuda(product, *inputs))(*inputs)
    assert_same(got.float(), (rows @ rows.T).clamp(-largest, largest))


def test_torch_takes_the_small_fp8_workload():
    _, (x, codes, scales), _ = gpu.build("fp8_linear_gelu", gpu.small)
    operands = x.to(codes.dtype), codes.T, torch.ones(len(x), 1), scales
    with FakeTensorMode():
        product = torch._scaled_mm(*on_cuda(*operands), out_dtype=x.dtype)
    assert product.shape == (len(x), len(codes))
