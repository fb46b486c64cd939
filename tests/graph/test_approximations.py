"""GELU, SiLU and their gradients in 16 bits, over every input there is."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE
from tests.ptx.engine import simulating

CUBIC, SCALE = 0.044715, 2 * (2 / torch.pi) ** 0.5
# For each: eager's function, and one that loses nothing in the left tail.
FUNCTIONS = {
    "gelu": (F.gelu, lambda x: x * torch.erfc(-x / 2**0.5) / 2),
    "tanh": (
        functools.partial(F.gelu, approximate="tanh"),
        lambda x: x * torch.sigmoid(SCALE * (x + CUBIC * x**3)),
    ),
    "silu": (F.silu, F.silu),
}


def program(dtype):
    b = tw.NetBuilder()
    x, dout = (b.create_input(dtype, (1 << 16,)) for _ in range(2))
    gelus = [y for form in ("none", "tanh") for y in (b.gelu(x, form), b.gelu_grad(x, dout, form))]
    return b.build([*gelus, b.silu(x), b.silu_grad(x, dout)])


def with_gradients(x, side):
    x = x.detach().requires_grad_()
    results = (functions[side](x) for functions in FUNCTIONS.values())
    return [each for y in results for each in (y.detach(), *torch.autograd.grad(y.sum(), x))]


def units_apart(a, b):
    """In the last place. Two NaNs are equal, and so are the two zeros."""
    bits = (x.view(torch.int16).int() for x in (a, b))
    first, second = (torch.where(x < 0, -(x & 0x7FFF), x) for x in bits)
    return torch.where(a.isnan() & b.isnan(), 0, (first - second).abs())


@pytest.mark.parametrize(
    "where", ["checked", "native", "ptx"] if DEVICE.type == "cpu" else ["cuda"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_result_is_within_one_unit_in_its_last_place(dtype, where, monkeypatch):
    """Of the exact one, or of eager's where fp32 itself overflows or underflows."""
    monkeypatch.setenv("TRIWELD_CHECKED", str(int(where == "checked")))
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=DEVICE).view(dtype)
    with simulating() if where == "ptx" else contextlib.nullcontext():
        results = tw.compile(program(dtype))(x, torch.ones_like(x))
    references = with_gradients(x.double(), 1), with_gradients(x.float(), 0)
    for number, (got, exact, eager) in enumerate(zip(results, *references, strict=True)):
        is_extreme = (exact.abs() < 1e-35) | ~(x.float().abs() < 1e12)
        is_close = units_apart(got, exact.to(dtype)) <= 1
        is_close |= is_extreme & (units_apart(got, eager.to(dtype)) <= 1)
        assert is_close.all(), (number, x[~is_close], got[~is_close], exact[~is_close])


def test_fp32_keeps_the_exact_functions():
    assert "quick_" not in tw.explain(program(torch.float32)).source
    assert "libdevice." not in tw.explain(program(torch.float16)).source
