"""Every kind and config of kernel as it is compiled, at small ragged sizes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from benchmarks.workloads import models
from tests.codegen_triton.test_configs import CASES, first_launch, variants
from tests.helpers import FLOATS, INTEGERS, assert_same, compiled, small_chip
from tests.ptx.engine import Simulator
from tests.runtime.cpu.programs import PROGRAMS, check
from triweld.codegen_triton.host.planning import plan_of
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.graph.eager.evaluate import run_program
from triweld.graph.nodes import OPS
from triweld.graph.ops.pointwise import Pointwise

pytestmark = pytest.mark.usefixtures("simulated")
CPU = torch.device("cpu")
on_both = pytest.mark.parametrize("target", ["sm_80", "sm_90"])


@on_both
@pytest.mark.parametrize("function", PROGRAMS)
@pytest.mark.sampled(7)
def test_each_kind_of_kernel(function, target):
    check(function, target=target)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(8)
def test_each_config_of_a_matmul(name, capability):
    launch, sizes = first_launch(*CASES[name], chip := small_chip(capability))
    alone = SingleLaunch(launch)
    shapes = [[sizes.get(str(n), n) for n in x.shape] for x in alone.program.inputs]
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    want = run_program(alone.program, inputs, sizes, CPU)
    configs = list(variants(launch).values())
    for tiles in configs if name == "plain" else (configs[0], configs[-1]):
        got = Simulator(chip).load(plan_of(alone.module_with(tiles)))()(inputs.copy(), sizes, CPU)
        assert_same(got, want, rtol=2e-2, atol=0.13)


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@on_both
def test_tf32_keeps_ten_bits_and_a_bias_gradient_all(target, tf32):
    def gradients(dy, x):
        return dy.T @ x, dy.sum(0)

    dy, x = torch.randn(100, 136), torch.randn(100, 72)
    (product, sums), want = compiled(gradients, target=target)(dy, x), gradients(dy, x)
    assert 1e-4 < (product - want[0]).abs().max() < 0.1
    assert_same(sums, want[1])


@on_both
def test_tf32_operands_are_rounded_to_nearest(target, tf32):
    """Cut off instead, each would be 1."""
    x = torch.full((64, 32), 1 + 3 * 2.0**-12)
    assert torch.all(compiled(torch.mm, target=target)(x, x.T) == 32 * (1 + 2.0**-10) ** 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_function_of_floats(dtype):
    """Large angles take libdevice's slow path, which has calls, tables and local memory."""
    ops = [op for op in OPS.values() if isinstance(op, Pointwise)]
    ops = [op for op in ops if op.domain.name == "FLOATS" and op.infer.__module__[:7] == "triweld"]
    b = tw.NetBuilder()
    x = b.create_input(dtype, (40,))
    program = b.build([b.apply(op, *[x, x * 0.75, x][: op.arity]) for op in ops])
    edges = [0, 1, -1, 3e4, 1e10, 1e30, torch.inf, torch.nan]
    given = torch.cat([torch.randn(32), torch.tensor(edges)]).to(dtype)
    assert_same(tw.compile(program)(given), tw.evaluate(program, given))


@on_both
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS[:2]])
def test_atomic_additions(dtype, target):
    def scattered(x, at):
        return x.index_add(0, at, x[at])

    x, at = torch.randint(-3, 4, (9, 6)).to(dtype), torch.randint(9, (30,))
    assert_same(compiled(scattered, target=target)(x, at), scattered(x, at))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.log_softmax(1), x.var(1), x.cumsum(1) / 100),
        lambda x: x.sum() / 100,
        lambda x: (F.layer_norm(x.view(-1, 100), [100]), x.view(-1, 100).sum(0)),
        lambda x: (x[0, :70] + 1, x[1, :90].sum(), x[2, :9].exp()),
    ],
    ids=["long rows", "split", "rows and columns", "horizontal fusion"],
)
def test_each_form_of_a_reduction(function):
    x = torch.randn(3, 8300)
    assert_same(compiled(function, target=small_chip())(x), function(x), atol=1e-4)


def test_dropout_draws_the_same_numbers_in_both_directions():
    x = torch.ones(33, 70, requires_grad=True)
    y = compiled(F.dropout)(x)
    assert torch.equal(y, *torch.autograd.grad(y.sum(), x))
    assert 0.9 < y.mean() < 1.1 and 0.4 < y[:, 1:].eq(y[:, :-1]).float().mean() < 0.6


@on_both
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.sampled(1)
def test_attention_and_its_gradients_with_a_learned_bias(dtype, target):
    def attend(q, k, v, bias):
        return (q @ k.mT / 5 + bias).softmax(-1) @ v

    shapes = (2, 70, 24), (2, 45, 24), (2, 45, 40), (70, 45)
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    got, want = (
        (y := run(*leaves), *torch.autograd.grad(y.sin().sum(), leaves))
        for run in (compiled(attend, target=target), attend)
    )
    assert_same(got, want, atol=2e-2 if dtype == torch.float16 else 1e-4)


def test_symbolic_sizes_and_an_input_that_is_not_aligned():
    def layer(x, w):
        return (x @ w).softmax(-1)

    run, w = compiled(layer, dynamic=True), torch.randn(24, 40).half()
    for rows in (19, 32):
        x = torch.randn(rows * 24 + 1).half()[1:].view(rows, 24)
        assert_same(run(x, w), layer(x, w))


def test_an_index_out_of_range_fails_the_kernels_assertion():
    with pytest.raises(tw.TriweldError, match="an index is out of range for axis 0"):
        compiled(lambda x, at: x[at] * 2)(torch.ones(5), torch.tensor([1, 5]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.var_mean(x.view(-1, 3) + 100, 0),
        lambda x: (x[:140_001].logsumexp(0), x[:140_001].sign().cumsum(0)),
    ],
    ids=["variance", "softmax and scan"],
)
def test_a_row_in_padded_parts(function):
    x = torch.randn(150_003)
    assert_same(compiled(function, target=small_chip())(x), function(x), atol=1e-4)


def test_a_weight_gradient_in_padded_parts():
    def gradients(dy, x):
        return dy.T @ x, dy.sum(0)

    dy, x = (torch.randint(-1, 2, (4001, n)).half() for n in (24, 16))
    assert "zero_extend" in str(tw.explain(gradients, dy, x).programs[0])
    assert_same(compiled(gradients)(dy, x), gradients(dy, x), rtol=0)


@pytest.mark.parametrize("classes", [50, 8300])
def test_cross_entropys_backward_does_not_walk_its_one_hot_rows(classes):
    x, labels = torch.randn(3, classes, requires_grad=True), torch.tensor([7, -100, classes - 1])
    backward = tw.explain(F.cross_entropy, x, labels, train=True).kernels[-1].source
    assert "tl.sum(" not in backward and backward.count("for start in") <= 1
    got, want = (
        torch.autograd.grad(run(x, labels), x)
        for run in (compiled(F.cross_entropy), F.cross_entropy)
    )
    assert_same(got, want)


@pytest.mark.parametrize("function", [models.causal_attention, models.capped_window_attention])
@pytest.mark.sampled(1)
def test_attention_with_whole_and_masked_blocks(function):
    attend = function if function is models.causal_attention else partial(function, window=300)
    leaves = [torch.randn(1, 410, 16).bfloat16().requires_grad_() for _ in "qkv"]
    report = tw.explain(attend, *leaves, train=True)
    assert all("runs0" in x.source for x in report.kernels if x.kind == "attention")
    exact = [x.detach().float().requires_grad_() for x in leaves]
    got, want = (
        (
            y := run(*inputs).float(),
            *(x.float() for x in torch.autograd.grad(y.sin().sum(), inputs)),
        )
        for run, inputs in ((compiled(attend), leaves), (attend, exact))
    )
    assert_same(got, want, atol=2e-2, rtol=2e-2)


def test_a_ragged_last_block_and_compared_positions():
    def function(x):
        rows, columns = torch.arange(len(x))[:, None], torch.arange(4)
        banded = torch.where((rows - 40 > columns) & (2300 - columns >= rows), x, -1.0)
        return (x + 1).sum(0), (x - 9).amax(0), (x > -9).all(0), banded.sum(0)

    x = torch.randn(2304, 4)
    assert_same(compiled(function, target="sm_90")(x), function(x), rtol=1e-4, atol=1e-3)
