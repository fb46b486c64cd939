"""Derivatives of gradients, through modules, compiled programs and captured ops."""

import copy
import itertools
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import triweld as tw
from benchmarks.workloads import burgers
from tests.helpers import DEVICE, sample
from triweld.compiler import CompiledProgram
from triweld.frontend.bridge import layer
from triweld.graph.ops.matmul import is_gemm

pytestmark = pytest.mark.usefixtures("native")

KINKS = torch.tensor([-1e3, -100, -20, -6, -3, -1, -0.5, 0, 0, 0.5, 1, 3, 6, 20, 100, 1e3])
CHANCES = torch.tensor([0, 1e-8, 0.1, 0.5, 0.5, 0.9, 1, 1])
TIES = torch.tensor([[0, 0, 0, 0], [0.3, 0, -1.2, 0.7], [1, 1, 1, 1], [-0.4, 2, 0.9, -1.5]])
PLACES = torch.tensor([[0, 0, 3, 1]] * 4)
OPS = [
    *((KINKS, f"F.{x}(x)") for x in "elu selu celu softplus logsigmoid relu mish gelu".split()),
    (KINKS, "F.prelu(x, x[9:10])"),
    (KINKS, "F.huber_loss(x, 0 * x, reduction='none')"),
    (CHANCES, "F.binary_cross_entropy(x, CHANCES.flip(0))"),
    (TIES, "x.norm(dim=1)"),
    (TIES, "torch.linalg.det(x + 3 * torch.eye(4))"),
    (TIES, "F.layer_norm(x, (4,), x[3], x[1])"),
    (TIES, "F.group_norm(x[None], 2, x[3], x[1])"),
    (TIES, "F.batch_norm(x, None, None, x[3], x[1], True)"),
    (TIES, "x.gather(1, PLACES) * F.embedding(PLACES, x, padding_idx=0)[0]"),
    (TIES, "F.conv2d(x[None, None], x[None, None, 2:, :3], x[3, :1], 2, 1) ** 2"),
    (TIES, "F.max_pool2d(x[None], 3, 2, 1) ** 2"),
    (TIES, "F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)"),
]


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)


def derivatives(function, x, order):
    """Each order's gradient for `x`, and the first one's for its upstream gradient."""
    y, found = function(x := x.clone().requires_grad_()), []
    for k in range(order):
        dy = torch.linspace(0.5, 1.5, y.numel()).view(y.shape).to(y).requires_grad_()
        (y,) = grad(y, x, dy, create_graph=True)
        found += [y] if k else [y, *grad(y.sum(), dy, retain_graph=True)]
    return found


def penalised(model, x):
    """The weights' gradients of a critic's loss with a gradient penalty."""
    y = model(x := x.clone().requires_grad_())
    (slope,) = grad(y.sum(), x, create_graph=True)
    loss = y.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return grad(loss, list(model.parameters()))


@pytest.mark.parametrize(("x", "text"), OPS, ids=[text for _, text in OPS])
def test_a_captured_ops_second_derivative_is_eagers(x, text):
    function = eval(f"lambda x: {text}")
    program, order = tw.capture(function, x), 3 if text in ("F.elu(x)", "F.softplus(x)") else 2
    with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
        want = derivatives(function, x, order)
    assert_close(derivatives(lambda x: tw.evaluate(program, x), x, order), want)


@pytest.mark.parametrize(
    "function", [lambda x: F.layer_norm(x, (3,)), lambda x: torch._weight_norm(x, x[:, :1])]
)
def test_what_a_norm_saves_is_no_constant(function):
    """Eager takes it for one, in the third derivative of the first and the second of the other."""
    program = tw.capture(function, x := torch.randn(2, 3, dtype=torch.float64))

    def slope(x):
        return grad(tw.evaluate(program, x).pow(3).sum(), x, create_graph=True)[0]

    assert gradcheck(slope, x.requires_grad_(), fast_mode=True)
    assert gradgradcheck(slope, x, fast_mode=True)


def running_products(x):
    return torch.stack(list(itertools.accumulate(x.unbind(-1), torch.mul)), -1)


def reflections(x):
    """The product of the reflectors in the first rows of `x`, whose last row has their scales."""
    q = identity = torch.eye(4, dtype=x.dtype)
    for v, tau in zip((x[:4].tril(-1) + identity).T, x[-1]):
        q = q - tau * torch.outer(q @ v, v)
    return q


ZEROS = torch.tensor([[0, 0, 0, 0, 1], [0.3, 0, -1.2, 0.7, 2], [0, 2, 0, 0.5, 3], [0, 0, 0, 2, 3]])
LARGE = (torch.arange(20.0).view(5, 4) * 7).sin() * 9
# With the highest order to try, and a formula that autograd differentiates rightly in fp64.
PLAINLY = [
    (ZEROS, "x.prod(1)", 4, "running_products(x)[:, -1]"),
    (ZEROS[1:3, 1:4], "x.prod()", 4, "running_products(x.flatten())[-1]"),
    (torch.tensor([0, 1e30, 0, 1e30]), "x.prod()", 1, "running_products(x)[-1]"),
    (ZEROS, "x.cumprod(1)", 3, "running_products(x)"),
    (ZEROS[1], "torch.linalg.vander(x, N=4)", 3, "torch.stack([x**k for k in range(4)], 1)"),
    (ZEROS, "x.logcumsumexp(1)", 3, "x.exp().cumsum(1).log()"),
    (ZEROS, "F.logsigmoid(x) ** 2", 3, "x.sigmoid().log() ** 2"),
    (ZEROS + 1, "x.digamma()", 3, "x.digamma()"),
    (LARGE, "torch.linalg.householder_product(x[:4], x[4])", 2, "reflections(x)"),
    (LARGE, "torch.ormqr(x[:4], x[4], x[1:], transpose=True)", 2, "reflections(x).T @ x[1:]"),
    (LARGE, "torch.ormqr(x[:4], x[4], x[3:], left=False)", 2, "x[3:] @ reflections(x)"),
]


@pytest.mark.parametrize(("x", "text", "order", "plainly"), PLAINLY, ids=[x[1] for x in PLAINLY])
def test_derivatives_are_right_where_the_usual_formula_is_not_smooth(x, text, order, plainly):
    program = tw.capture(eval(f"lambda x: {text}"), x)
    want = derivatives(eval(f"lambda x: {plainly}"), x.double(), order)
    assert_close(
        derivatives(lambda x: tw.evaluate(program, x), x, order), [y.float() for y in want]
    )


def test_a_compiled_products_second_derivative_is_right_at_zeros():
    b = tw.NetBuilder()
    x = b.create_input("float32", ("n", "m"))
    y = b.cumprod(x, 1) + b.reduce_prod(x, 1, keepdim=True)
    run = tw.compile(b.build(b.grad(b.grad(y, x), x)), tuning=False)
    y = running_products(x := ZEROS.to(DEVICE, copy=True).requires_grad_())
    y = y + y[:, -1:]
    for _ in range(2):
        (y,) = grad(y.sum(), x, create_graph=True)
    assert_close(run(x.detach()), y)


def test_a_scattered_product_has_no_second_derivative():
    """torch's first one masks zeros, so differentiating it would be wrong at two of them."""
    program = tw.capture(lambda x: x.scatter_reduce(1, PLACES, x, "prod"), x := TIES.clone())
    (slope,) = grad(tw.evaluate(program, x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(tw.TriweldError, match="backward of scatter_reduce_backward"):
        slope.sum().backward()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        return 3 * dy * ctx.saved_tensors[0] ** 2


def test_a_once_differentiable_function_has_no_second_derivative():
    program = tw.capture(lambda x: Cube.apply(x), x := torch.randn(3))
    (slope,) = grad(tw.evaluate(program, x.requires_grad_()).sum(), x, create_graph=True)
    assert_close(slope, 3 * x**2)
    with pytest.raises(tw.TriweldError, match="Cube is once_differentiable"):
        slope.sum().backward()


def test_a_second_derivative_survives_saving_and_serves_any_size(tmp_path):
    def function(x):
        return F.elu(F.max_pool2d(x, 2))

    tw.capture(function, torch.randn(2, 1, 4, 6), sizes={"x": {0: "n"}}).save(tmp_path / "f.tw")
    program, x = tw.load(tmp_path / "f.tw"), torch.randn(3, 1, 4, 6).round() * 60
    b = tw.NetBuilder()
    y = b.call(program, given := b.create_input("float32", ("n", 1, 4, 6)))
    got = tw.evaluate(b.build(b.grad(b.grad(y, given), given)), x)
    (slope,) = grad(function(x.requires_grad_()).sum(), x, create_graph=True)
    assert_close(got, grad(slope.sum(), x)[0])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("prepare", [tw.as_module, tw.compile])
def test_gradgradcheck(prepare):
    b = tw.NetBuilder()
    x, w = b.create_input("float64", ("n", 3)), b.create_input("float64", (3, 3))
    run = prepare(b.build((x @ w).tanh() @ w), tuning=False)
    assert gradgradcheck(run, [sample(n, 3).double().requires_grad_() for n in (2, 3)])


def test_a_module_has_every_order_at_any_size():
    b = tw.NetBuilder()
    module = tw.as_module(b.build(b.create_input("float32", ("n",)).exp().sin()), tuning=False)
    for x in (sample(5), sample(0)):
        assert_close(derivatives(module, x, 4), derivatives(lambda x: x.exp().sin(), x, 4))


def test_a_gradient_penalty_trains_through_a_module_among_other_layers():
    inner = nn.Sequential(nn.Conv2d(2, 3, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(12, 4))
    eager = nn.Sequential(nn.Conv2d(1, 2, 1), inner, nn.Tanh(), nn.Linear(4, 1)).to(DEVICE)
    model, x = copy.deepcopy(eager), sample(5, 1, 4, 4)
    model[1] = tw.as_module(tw.capture(inner, sample(5, 2, 4, 4)), tuning=False)
    assert_close(penalised(model, x), penalised(eager, x))


def test_a_physics_informed_step_repeats_no_gemm_and_skips_unwanted_ones(monkeypatch):
    model, x = burgers.network(5, depth=3).to(DEVICE), sample(7, 2)
    program, want, gemms = tw.capture(model, x), burgers.by_autograd(model)(x), []
    original = CompiledProgram.__call__

    def counting(self, *args):
        products = filter(is_gemm, self._simplified)
        gemms.append(sum(2 not in y.shape and 1 not in y.shape for y in map(_weights, products)))
        return original(self, *args)

    monkeypatch.setattr(CompiledProgram, "__call__", counting)
    assert_close(burgers.by_autograd(tw.as_module(program, tuning=False))(x), want)
    assert gemms == [2, 4, 8, 4, 4]  # for each of two hidden layers: 1, 2, and back 4, 2 and 2
    assert_close(tw.evaluate(burgers.loss_program(program, with_gradients=True), x), want)


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 3), nn.Linear(3, 3)

    def forward(self, x, offset):
        return self.second((self.first(x) + offset).tanh()).sin()


def test_what_the_forward_saved_serves_each_backward_that_follows(monkeypatch):
    """Only a second derivative needs the shifted offset, which nothing else keeps alive."""
    monkeypatch.setattr(layer, "CompiledProgram", lambda program, _: partial(tw.evaluate, program))
    model, x, offset = Offset().to(DEVICE), sample(6, 2, grad=True), sample(6, 3, grad=True)
    module = tw.as_module(tw.capture(model, x, offset), tuning=False)

    def results(run, weights):
        leaves = [x, offset, *weights]
        y = run(x, shifted := offset * 2)
        (slope,) = grad(y.sum(), x, create_graph=True)
        del shifted
        penalty = grad(slope.square().sum(), leaves[:-1], retain_graph=True)
        (curvature,) = grad(slope.square().sum(), x, create_graph=True)
        return penalty, grad((curvature * slope).sum() + y.sum(), leaves)

    want = results(model, model.parameters())
    for run in (module, partial(checkpoint, module, use_reentrant=False)):
        assert_close(results(run, module.parameters()), want)


def _weights(gemm):
    """What has the shape of the layer's weights, and so tells the hidden layers from the others."""
    return next(x for x in (*gemm.operands, gemm.result) if 7 not in x.shape)


def test_dropout_keeps_its_mask():
    b = tw.NetBuilder()
    module = tw.as_module(b.build(b.dropout(b.create_input("float32", (64,)).exp(), 0.5)))
    y = module(x := sample(64, grad=True))
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert_close([slope, *grad(slope.sum(), x)], [y, y])


def test_an_input_that_the_first_derivative_does_not_need_is_saved_only_if_asked():
    b, x = tw.NetBuilder(), sample(8, grad=True)
    program = b.build(sum(b.create_input("float32", (8,), name) for name in "abc").sin())
    lean, saving = tw.as_module(program), tw.as_module(program, save_inputs=True)

    def curvature(y):
        return grad(grad(y.sum(), x, create_graph=True)[0].sum(), x, retain_graph=True)[0]

    y, want = lean(a := x * 2, x, x), -16 * (4 * x).sin()
    assert_close(curvature(y), want)
    assert_close(curvature(saving(x * 2, x, x)), want)
    assert_close(curvature(checkpoint(saving, x * 2, x, x, use_reentrant=False)), want)
    a.add_(1)
    with pytest.raises(tw.TriweldError, match="'a', which has changed"):
        curvature(y)
    reference = weakref.ref(a)
    del a
    assert reference() is None
    with pytest.raises(tw.TriweldError, match=r"(?s)'a', which has been freed.*save_inputs=True"):
        curvature(y)
    assert_close(grad(y.sum(), x)[0], 4 * (4 * x).cos())


def test_under_torch_compile_the_error_points_to_as_module():
    x, function = sample(4, grad=True), torch.compile(torch.sin, backend=tw.backend)
    (slope,) = grad(function(x).sum(), x, create_graph=True)
    assert_close(slope, x.cos())
    with pytest.raises(RuntimeError, match=r"(?s)double backward.*tw\.as_module"):
        slope.sum().backward()
