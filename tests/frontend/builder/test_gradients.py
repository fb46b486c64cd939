"""`grad` of every case against torch.autograd, in fp64, to the second derivative."""

import pytest
import torch

import triweld as tw
from tests.frontend.builder.cases import FAMILIES, OPERANDS
from tests.frontend.builder.harness import (
    NAMED,
    ODD,
    Draft,
    assert_none,
    differences,
    draw,
    in_torch,
    operands_of,
    ordinary,
)
from tests.helpers import DEVICE, assert_round_trips, assert_same, sample

DIFFERENTIABLE = [family for family in FAMILIES if family != "casts"]
# Where torch has no derivative, the case leaves fp64, or its value is NaN.
SKIPPED = ("x // ", "// divisor", "floor_divide", "% divisor", "cast(", "float16", "var(scalar)")


def autograd(ys, xs, upstream):
    """As `grad`: zero for an operand that nothing depends on."""
    pairs = [(y, dy) for y, dy in zip(ys, upstream, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in xs]
    ys, upstream = zip(*pairs)
    return torch.autograd.grad(ys, xs, upstream, create_graph=True, materialize_grads=True)


def assert_gradients_agree(cases, sizes, values=ordinary, order=2, named=False):
    tensors = draw(cases, torch.float64, sizes, values)
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    draft = Draft(tensors, NAMED if named else sizes)
    b, expected = draft.builder, {}
    for case in cases:
        wrt = [name for name in operands_of(case) if leaves[name].requires_grad]
        results = None if any(word in case for word in SKIPPED) else in_torch(case, leaves, sizes)
        if not wrt or not results or not any(y.is_floating_point() for y in results):
            continue
        ys = [y for y in draft.add(case) if y.dtype.is_floating_point]
        want = [y for y in results if y.is_floating_point()]
        del draft.outputs[case]
        for level in range(1, order + 1):
            upstream = {f"d{len(tensors) + k}": torch.randn_like(y) for k, y in enumerate(want)}
            tensors |= upstream
            seeds = [b.create_input(y.dtype, y.shape, name) for y, name in zip(ys, upstream)]
            ys = b.grad(ys, [draft.inputs[name] for name in wrt], seeds)
            want = autograd(want, [leaves[name] for name in wrt], upstream.values())
            label = f"derivative {level} of {case}"
            draft.outputs[label], expected[label] = ys, [dx.detach() for dx in want]
    assert expected
    problems = []
    for how, runner in draft.runners().items():
        problems += differences(how, draft.run(runner, tensors, sizes), expected)
    assert_none(problems)


@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_first_and_second_derivatives(family):
    assert_gradients_agree(FAMILIES[family], ODD)


@pytest.mark.parametrize(
    "family", ["reductions", "views", "slices", "lookups", "matmuls", "images"]
)
def test_gradients_with_named_sizes(family):
    assert_gradients_agree(FAMILIES[family], {"m": 4, "n": 6, "k": 2}, order=1, named=True)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 3, 2), (3, 2, 0)], ids=str)
@pytest.mark.parametrize("family", ["broadcasts", "rows", "views", "lookups", "matmuls"])
def test_gradients_of_empty_and_unit_shapes(family, sizes):
    assert_gradients_agree(FAMILIES[family], dict(zip(ODD, sizes)), order=1)


def ties_and_zeros(name, shape, dtype):
    if OPERANDS[name].between or OPERANDS[name].dtype:
        return ordinary(name, shape, dtype)
    return torch.randint(-1, 3, shape).to(dtype)


def test_gradients_at_ties_zeros_and_kinks():
    cases = """abs(x); relu(x); relu6(x * 3); leaky_relu(x); maximum(x, y); minimum(x, y); x ** 2
        x ** 0; x ** 5; pow(abs(x), y + 2); reduce_max(x, 1); reduce_min(cube)
        reduce_prod(x, 1); cumprod(x); cumprod(cube, 0); sort(x); pool2d(image, "max", 3, 2, 1)
        pool2d(image, "max", global_pooling=True); copysign(x, y); logsumexp(x, 1)"""
    cases = [case.strip() for case in cases.replace("\n", ";").split(";")]
    assert_gradients_agree(cases, ODD, ties_and_zeros, order=1)


def test_the_gradient_of_clip_passes_at_a_bound():
    """torch's own choice here differs between versions."""
    b = tw.NetBuilder()
    x = b.create_input("float32", (5,), "x")
    run = tw.compile(b.build(b.grad(b.clip(x, 0, 1), x)))
    assert run(torch.tensor([-1, 0, 0.5, 1, 2], device=DEVICE)).tolist() == [0, 1, 1, 1, 0]


def test_saturating_activations_have_finite_gradients():
    cases = [f"{name}(x)" for name in "sigmoid tanh silu gelu softplus erf softmax".split()]
    cases += ["log_softmax(x)", "logsumexp(x, 1)", 'gelu(x, "tanh")']
    assert_gradients_agree(
        cases, ODD, lambda name, shape, dtype: 2000 * sample(*shape, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gradients_have_the_dtype_of_their_variable(dtype):
    b = tw.NetBuilder()
    x, bias = b.create_input(dtype, (64, 9), "x"), b.create_input("float32", (9,), "bias")
    program = b.build(b.grad(b.tanh(b.cast(x + bias, dtype)), [x, bias]))
    leaves = [sample(64, 9, dtype=dtype, grad=True), sample(9, grad=True)]
    want = torch.autograd.grad((leaves[0] + leaves[1]).to(dtype).tanh().sum(), leaves)
    got = tw.compile(program)(*leaves)
    assert_same(got[0], want[0])
    assert_same(got[1], want[1], rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("family", ["broadcasts", "reductions", "matmuls", "norms"])
def test_16_bit_gradients_are_close_to_the_exact_ones(family):
    tensors = draw(FAMILIES[family], torch.float16, ODD)
    leaves = {n: x.double().requires_grad_() for n, x in tensors.items() if x.is_floating_point()}
    draft, expected = Draft(tensors, ODD), {}
    for case in FAMILIES[family]:
        wrt = [name for name in operands_of(case) if name in leaves]
        y = in_torch(case, tensors | leaves, ODD)[0]
        if y.requires_grad and not any(word in case for word in SKIPPED):
            inputs = [draft.inputs[name] for name in wrt]
            draft.outputs[case] = draft.builder.grad(draft.add(case)[0], inputs)
            exact = autograd([y], [leaves[name] for name in wrt], [torch.ones_like(y)])
            expected[case] = [dx.detach().half() for dx in exact]
    got = draft.run(tw.compile(draft.build()), tensors, ODD)
    assert_none(differences("compiled", got, expected))


def test_a_variable_that_the_result_ignores_has_a_zero_gradient():
    b = tw.NetBuilder()
    x, y = (b.create_input("float32", ("n",), name) for name in "xy")
    program = b.build(b.grad(b.floor(x) + b.stop_gradient(y) * 2, [x, y]))
    assert_same(tw.compile(program)(sample(3), sample(3)), [torch.zeros(3, device=DEVICE)] * 2)


def test_gradient_by_an_intermediate_and_by_what_it_came_from():
    b = tw.NetBuilder()
    x = b.create_input("float32", (4,), "x")
    hidden = b.sin(x)
    program = b.build([*b.grad(hidden * hidden + x, [hidden, x]), b.grad(x, x)])
    assert_round_trips(program)
    x = sample(4)
    want = [2 * x.sin(), 2 * x.sin() * x.cos() + 1, torch.ones_like(x)]
    assert_same(tw.compile(program)(x), want)


def test_an_upstream_of_none_is_ones():
    b = tw.NetBuilder()
    x, dy = b.create_input("float32", (4,), "x"), b.create_input("float32", (4,), "dy")
    program = b.build(b.grad([x * 2, x * 3], x, [None, dy]))
    x, dy = sample(4), sample(4)
    assert_same(tw.compile(program)(x, dy), 2 + 3 * dy)


def test_a_training_step_lowers_the_loss():
    b = tw.NetBuilder()
    x, target = b.create_input("float32", ("n", 4), "x"), b.create_input("float32", ("n",), "t")
    w = b.parameter(torch.zeros(4, device=DEVICE), "w")
    loss = b.mean(b.square(x @ w - target))
    b.set_parameter(w - 0.2 * b.grad(loss, w), "w")
    step = tw.compile(b.build(loss))
    x = sample(50, 4)
    losses = [float(step(x, x.sum(1))) for _ in range(20)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 1e-3 * losses[0]


def test_a_group_is_differentiated_through_its_ops():
    b = tw.NetBuilder()
    x, body = b.create_input("float32", (4,)), tw.parse("x: f32[4]; return sin(exp(x))")
    program, data = b.build(b.grad(b.apply(tw.ops.group, x, body=body), x)), sample(4)
    assert_same(tw.compile(program)(data), data.exp().cos() * data.exp())


EMPTY_CONVOLUTIONS = [{name: 0} for name in ("batch", "channels", "height", "filters")]


def empty_convolution(batch=2, channels=6, height=5, filters=4, named=False):
    """A program that gives it and its gradients, the inputs, and the right results."""
    shapes = [(batch, height, 5, channels), (filters, channels // 2, 1, 3)]
    b = tw.NetBuilder()
    x = b.create_input("float32", ("n", "h", 5, channels) if named else shapes[0])
    w = b.create_input("float32", shapes[1])
    y = b.conv2d(x, w, paddings=1, groups=2, data_format="NHWC")
    want = [
        torch.zeros(shape, device=DEVICE) for shape in [(batch, height + 2, 5, filters), *shapes]
    ]
    return b.build([y, *b.grad(y, [x, w])]), [sample(*shape) for shape in shapes], want


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("sizes", EMPTY_CONVOLUTIONS)
def test_an_empty_convolution_gives_zeros(sizes, named):
    program, inputs, want = empty_convolution(**sizes, named=named)
    assert_same(tw.evaluate(program, *inputs), want)
    assert_same(tw.compile(program)(*inputs), want)


def test_an_empty_window_is_refused():
    b = tw.NetBuilder()
    x = b.create_input("float32", (2, 3, 5, 5))
    with pytest.raises(tw.TriweldError, match=r"window of f32\[4, 3, 0, 1\] is empty"):
        b.conv2d(x, b.create_input("float32", (4, 3, 0, 1)))
    b = tw.NetBuilder()
    x, w = b.create_input("float32", (2, 3, 5, 5)), b.create_input("float32", (4, 3, "k", 1))
    with pytest.raises(tw.TriweldError, match=r"conv2d .* but k is 0"):
        tw.compile(b.build(b.conv2d(x, w)))(sample(2, 3, 5, 5), sample(4, 3, 0, 1))
