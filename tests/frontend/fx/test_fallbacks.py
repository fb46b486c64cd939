"""What has no kernel runs in torch, one op at a time, and the report names it."""

import pytest
import torch
import triton
import triton.language as tl

import triweld as tw
from tests.helpers import DEVICE, assert_same, compiled, sample
from triweld.runtime.interpreter.kernel import InterpretedKernel


@torch.library.custom_op("triweld_tests::row_stride", mutates_args=())
def row_stride(x: torch.Tensor, by: float) -> torch.Tensor:
    return x.contiguous() * by + x.stride(0)


row_stride.register_fake(lambda x, by: x.new_empty(x.shape))
row_stride.register_autograd(
    lambda ctx, dy: (dy * ctx.by, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]),
)


@torch.library.custom_op("triweld_tests::double_in_place", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def custom(x):
    return row_stride((x.sin() + 1).t()[1:], 3.0).cos() * 2


def mutating_custom(x):
    y = x + 1
    double_in_place(y[1])
    return y * y


def masked(x):
    picked = (x * 2)[x > 0]
    return (picked - picked.mean()).exp() + picked.size(0)


def item(x):
    return x.exp() * x.amax().item() + (x > 0).sum().item()


def spectrum(x):
    return torch.fft.rfft(x * 2 + 1).asinh().abs().sqrt() + 1


def branch(x):
    return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v * 2, (x + 1,)).exp() + 1


def loop(x):
    steps = torch.zeros((), dtype=torch.long, device=x.device)
    return (
        torch.while_loop(lambda k, v: k < 3, lambda k, v: (k + 1, v.cos()), (steps, x * 2))[1] + 1
    )


def special(x):
    return (
        torch.special.airy_ai(x + 1)
        * torch.linalg.pinv(x[:, :4] + 9 * torch.eye(4, device=x.device)).sum()
    )


CASES = {
    custom: "row_stride",
    mutating_custom: "auto_functionalized",
    masked: "index",
    item: "_local_scalar_dense",
    spectrum: "asinh",
    branch: "cond",
    loop: "while_loop",
    special: "pinv",
}


@pytest.fixture(autouse=True)
def _capture_data_dependent_ops():
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_runs_as_eager_does(function, dynamic):
    run = compiled(function, dynamic, fallback="allow")
    for x in (sample(4, 6), sample(4, 6) - 2, sample(4, 9)):
        assert_same(run(x), function(x))


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_is_named_with_kernels_on_both_sides(function):
    report = tw.explain(function, sample(4, 6))
    assert any(CASES[function] in name for name in report.fallbacks)
    assert report.steps[-1] in report.kernels
    assert len(report.kernels) >= 2


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_is_refused_on_request(function):
    with pytest.raises(tw.TriweldError, match="Triweld has no kernel for"):
        tw.explain(function, sample(4, 6), fallback="error")


@pytest.mark.parametrize("function", [custom, masked, spectrum, branch])
def test_gradients_pass_through(function):
    x = sample(4, 6, grad=True)
    got, want = (
        torch.autograd.grad(run(x).sum(), x)
        for run in (compiled(function, fallback="allow"), function)
    )
    assert_same(got, want, rtol=1e-4, atol=1e-4)


def test_random_fallbacks_keep_their_order():
    def function(x):
        return (
            torch.poisson(x.abs() * 9),
            torch.poisson(x.abs() * 9),
            torch.randperm(9, device=x.device),
        )

    x, results = sample(50), []
    for run in (compiled(function, fallback="allow"), function):
        torch.manual_seed(5)
        results.append(run(x))
    assert_same(*results)


@triton.jit
def add_one(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) + 1, at < count)


def with_own_kernel(x):
    doubled, result = x * 2, torch.empty_like(x)
    add_one[(triton.cdiv(x.numel(), 16),)](doubled, result, x.numel(), BLOCK=16)
    return result.sin()


@pytest.fixture
def launchable(monkeypatch):
    """With no GPU, let Dynamo capture a user's kernel, and let the interpreter launch it."""

    def interpreted(kernel, *args, grid, warmup, **kwargs):
        named = dict(zip(kernel.arg_names, args)) | kwargs
        *positional, block = (named[name] for name in kernel.arg_names)
        InterpretedKernel(kernel)[grid(named) if callable(grid) else grid](*positional, BLOCK=block)

    if DEVICE.type == "cpu":
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda **devices: True)
        monkeypatch.setattr(triton.JITFunction, "run", interpreted)


def test_a_users_triton_kernel_runs_between_ours(launchable):
    x = sample(40)
    assert_same(compiled(with_own_kernel, fallback="allow")(x), (x * 2 + 1).sin())
    report = tw.explain(with_own_kernel, x)
    assert report.fallbacks == ["triton_kernel_wrapper_functional"]
    assert [report.steps[k].ops[0] for k in (0, -1)] == ["mul", "sin"]
