"""Complex tensors run as kernels on pairs of reals, and agree with eager."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def complex_sample(*shape, dtype=torch.complex64, grad=False):
    return torch.randn(shape, dtype=dtype).to(DEVICE).requires_grad_(grad)


def assert_as_eager(function, run, *inputs):
    """The results, their layouts, and the gradients from lazily conjugated upstream ones."""
    got, want = run(*inputs), function(*inputs)
    assert_same(got, want, **CLOSE)
    assert [(y.stride(), y.is_conj()) for y in got] == [(y.stride(), y.is_conj()) for y in want]
    if leaves := [x for x in inputs if x.requires_grad]:
        upstream = [torch.randn_like(y).conj() for y in want]
        assert_same(*(torch.autograd.grad(ys, leaves, upstream) for ys in (got, want)), **CLOSE)


def rotary(x, angles):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return [torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)]


def mixed(z, w):
    scaled = (z.conj() * w.T - 2j) / (w.T.abs() + 1)
    return scaled, z.mH @ z, (w[:1] @ z).conj().imag, torch.cat([z, z.real]).sum(0).conj()


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(complex_sample(3, 2, 4))
        self.register_buffer("phases", complex_sample(4).conj())

    def forward(self, x):
        modes = torch.einsum("bix,iox->box", torch.fft.rfft(x)[..., :4], self.weight)
        return torch.fft.irfft(modes * self.phases, 8) + F.pad(modes.abs(), (0, 4))


@pytest.mark.sampled(2)
def test_a_rotary_embedding_is_one_kernel_each_way(every_engine):
    x, angles = sample(3, 17, 12, grad=True), sample(17, 6)
    assert_as_eager(rotary, compiled(rotary), x, angles)
    assert [step.kind for step in tw.explain(rotary, x, angles, train=True).steps] == [
        "pointwise"
    ] * 2


def test_a_gpu_moves_whole_vectors_of_pairs():
    report = tw.explain(
        lambda z, w: z * w, *(complex_sample(*x, 64) for x in ([64], [])), target="sm_90"
    )
    (binary,) = (kernel.compile() for kernel in report.kernels)
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", binary.ptx)
    assert sorted(accesses) == ["ld.global.v4.b32", "ld.global.v4.b32", "st.global.v4.b32"]
    assert not binary.shared_bytes


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.cfloat, False), (torch.cdouble, True)])
@pytest.mark.sampled(1)
def test_views_products_and_sums_have_eagers_layouts_and_gradients(dtype, dynamic):
    run = compiled(mixed, dynamic)
    for rows in (5, 3) if dynamic else (5,):
        z, w = (complex_sample(*x, dtype=dtype, grad=True) for x in ((rows, 6), (6, rows)))
        assert_as_eager(mixed, run, z, w)


def test_lazy_flags_and_aliases_are_kept():
    def function(z, x):
        return (
            z * x,
            z[1:].conj(),
            z.as_strided((2, 2), (1, 2)) + 1,
            torch.fft.fft(z[:, 1:]),
            z[:0].exp(),
        )

    z = complex_sample(3, 4).conj()
    x = complex_sample(4).conj().imag
    run = compiled(function)
    assert_as_eager(function, run, z, x)
    assert run(z, x)[1].data_ptr() == z[1:].data_ptr()


def test_an_input_is_updated_and_a_result_may_be():
    def function(z, w):
        z[1:].mul_(w.detach())
        return w * w

    z, w = complex_sample(3, 4), complex_sample(4, grad=True)
    expected = z.clone()
    results = [run(x, w).mul_(2) for run, x in ((compiled(function), z), (function, expected))]
    assert_same([z, results[0]], [expected, results[1]], **CLOSE)


FUNCTIONS = {
    name: getattr(torch, name) for name in "abs angle cos exp log reciprocal sin sqrt".split()
} | {
    "product": lambda z: z * z.flip(0),
    "quotient": lambda z: z / z.roll(40),
    "sum": lambda z: 1 + z,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.sampled(1)
def test_each_part_is_eagers_at_the_ends_of_the_range(dtype, engine):
    def function(z):
        return [each(z) for each in FUNCTIONS.values()]

    info = torch.finfo(dtype)
    sizes = 0, info.tiny / 64, 1e-4, 1, 1.5, math.log(info.max) + 0.5, info.max / 1.1, math.inf
    parts = [math.nan, *(sign * x for x in sizes for sign in (1.0, -1.0))]
    z = torch.view_as_complex(torch.tensor([*itertools.product(parts, parts)], dtype=dtype))
    z = z.to(DEVICE)
    for name, got, want in zip(FUNCTIONS, compiled(function)(z), function(z)):
        got, want = (torch.view_as_real(y.to(z.dtype)) for y in (got, want))
        is_open = want.isnan().flip(-1) & want.isinf()  # C99 leaves this sign open
        got, want = (torch.where(is_open, y.abs(), y) for y in (got, want))
        assert_same(
            got, want, rtol=16 * info.eps, atol=info.tiny, msg=lambda x, n=name: f"{n}: {x}"
        )


def test_an_op_with_no_lowering_is_a_named_call_between_kernels():
    def function(z):
        return [torch.linalg.pinv((z * 2).conj()).real * 2]

    z = complex_sample(2, 5)
    assert_as_eager(function, compiled(function, fallback="allow"), z)
    report = tw.explain(function, z)
    assert [step.kind for step in report.steps] == ["pointwise", "fallback", "pointwise"]


def test_a_captured_layer_is_saved_and_trains_on_pairs(tmp_path):
    model, x = Spectral(), sample(5, 3, 8, grad=True)
    x.data[0] = 0  # where the derivative of `abs` is a convention
    tw.capture(model, x[:2], sizes={"x": {0: "batch"}}).save(tmp_path / "layer.tw")
    layer = tw.as_module(tw.load(tmp_path / "layer.tw"), fallback="error").to(DEVICE)
    got, want = layer(x), model(x)
    dx, dw = torch.autograd.grad(want, [x, model.weight], want)
    found = torch.autograd.grad(got, [x, layer.weight], want)
    assert_same([got, *found], [want, dx, torch.view_as_real(dw)], **CLOSE)


def test_each_refusal_of_a_complex_number_names_the_way():
    b, z = tw.NetBuilder(), complex_sample(3)
    x = b.create_input("float32", (3, 2))
    for refused in (
        lambda: b.create_input("complex64", (3,)),
        lambda: b.parameter(z),
        lambda: x * 1j,
        lambda: tw.evaluate(b.build(-x), z),
        lambda: tw.capture(lambda z: z.abs(), z),
    ):
        with pytest.raises(tw.TriweldError, match="view_as_real"):
            refused()
    square = tw.capture(lambda x: torch.view_as_real(torch.view_as_complex(x) ** 2), sample(3, 2))
    pairs = tw.evaluate(b.build(b.call(square, x)), torch.view_as_real(z))
    assert_same(torch.view_as_complex(pairs), z * z)


def test_a_program_takes_and_gives_reals():
    with pytest.raises(tw.TriweldError, match="the input 'z' is complex"):
        tw.capture(lambda z: z.abs(), complex_sample(3))
    with pytest.raises(tw.TriweldError, match="output 0 is complex"):
        tw.capture(lambda x: x * 1j, sample(3))
    with pytest.raises(tw.TriweldError, match="rfft is complex"):
        torch.fft.rfft(tw.NetBuilder().create_input("float32", (4,)))
