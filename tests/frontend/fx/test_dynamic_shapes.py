import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = (q @ k.mT / x.size(1) ** 0.5).softmax(-1) @ v
        return self.norm(x + mixed.transpose(1, 2).flatten(2)).mean(1)


@pytest.mark.parametrize("dynamic", [True, None], ids=["asked for", "automatic"])
@pytest.mark.sampled(1)
def test_new_sizes_retrace_nothing_and_rerun_no_pass(dynamic, monkeypatch):
    model = Block().to(DEVICE)
    run = compiled(model, dynamic, gemm="triton")  # weighing cuBLAS would group an epilogue anew

    def check(*sizes):
        x = sample(*sizes, 16, grad=True)
        got, want = (
            [y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])]
            for y in (run(x), model(x))
        )
        assert_same(got, want, rtol=1e-4, atol=1e-4)

    check(3, 5), check(4, 7)
    monkeypatch.setattr(tw.PassManager, "run", lambda *_: pytest.fail("a pass ran again"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in ((2, 2), (5, 16), (2, 33), (17, 3), (2, 130)):
            check(*sizes)


def test_one_softmax_serves_rows_that_fit_registers_and_rows_that_do_not():
    run = compiled(lambda x: x.softmax(-1), dynamic=True)
    run(sample(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for width in (2, 17, 4096, 8193, 20000):
            x = sample(3, width)
            assert_same(run(x), x.softmax(-1))


def test_a_symbolic_softmax_keeps_its_128_bit_loads():
    x = torch.empty(8192, 4096, dtype=torch.bfloat16, device="meta")
    (kernel,) = tw.explain(lambda x: x.softmax(-1), x, dynamic=True, target="sm_90").kernels
    assert "4096" not in kernel.source
    binary = kernel.compile()
    assert "ld.global.v4.b32" in binary.ptx
    assert "ld.global.b16" not in binary.ptx
    assert binary.spill_bytes == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 1:-1:2].flip(1) * 2,
        lambda x: torch.cat([x, x[:, : x.size(1) // 2]], 1).cumsum(1),
        lambda x: F.pad(x, (0, -x.size(1) % 4)).view(x.size(0), -1, 4).amax(2),
        lambda x: F.max_pool2d(x[None], 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x[None], 2) + 1,
        lambda x: F.interpolate(x[None], scale_factor=1.5, mode="linear"),
        lambda x: x.t().reshape(-1).roll(3) + torch.arange(x.numel(), device=x.device),
        lambda x: x.tril(-1).repeat(2, 1).sum(0),
        lambda x: x[:, -3:].sum(1) + x[:, :9].sum(1),
    ],
)
def test_sizes_derived_from_symbols(function):
    run = compiled(function, dynamic=True)
    for shape in ((6, 10), (7, 13), (4, 22)):
        x = sample(*shape, grad=True)
        got, want = ([y, *torch.autograd.grad(y.square().sum(), x)] for y in (run(x), function(x)))
        assert_same(got, want, rtol=1e-4, atol=1e-4)


def test_numbers_that_change_between_calls():
    def function(x, shift, rate):
        return (x + shift) * rate, x[shift:] + 1, torch.full_like(x, shift)

    run, x = compiled(function, dynamic=None), sample(9, dtype=torch.float64)
    for shift, rate in ((2, 0.1), (3, 0.7), (-4, 1e-50), (-2, 1 + 1e-12), (5, -3.0)):
        assert_same(run(x, shift, rate), function(x, shift, rate), rtol=1e-15, atol=0)


def test_arithmetic_on_sizes_does_not_wrap():
    def function(x):
        return x[:3] * 0 + x.size(0) ** 3

    run = compiled(function, dynamic=True)
    for size in (5, 2000):
        assert_same(run(sample(size)), function(sample(size)))


def test_a_size_made_from_a_number_of_either_sign_needs_no_fallback():
    def function(x, w, offset):
        kept = x[:, : x.size(1) + offset]
        return kept.sin() @ w, kept.reshape(-1, kept.size(1), 2, 2) * 2

    run, x, w = compiled(function, dynamic=True), sample(3, 9, 4), sample(4, 5)
    for offset in (-2, -3):
        assert_same(run(x, w, offset), function(x, w, offset))
