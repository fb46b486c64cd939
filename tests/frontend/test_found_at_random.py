"""What random programs have found, each with its right value."""

import math

import pytest
import torch

import triweld as tw
from tests.helpers import assert_fits_the_gpu, assert_same, compiled, sample
from tests.random_programs.case import Case, Input
from tests.random_programs.check import check
from triweld.graph.types import DTYPE_NAMES


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_lays_its_result_out_by_the_indices_too(dynamic):
    def function(x, index):
        return x[0, 0][index], x[:, index], x[index, :, index], x.mT[index, index], x[..., index]

    x, index = sample(3, 4, 5), (sample(7, 2, dtype=torch.int64) % 3).T
    got, want = compiled(function, dynamic)(x, index), function(x, index)
    assert_same(got, want, check_stride=True)


@pytest.mark.parametrize("fuse", [False, True])
def test_an_input_is_written_by_a_kernel_that_reads_none_of_it(fuse):
    def function(x, new):
        x[::2] = new * 2

    x, new = sample(1, 3), sample(1, 3)
    compiled(function, fuse=fuse)(x, new)
    assert_same(x, new * 2)


def attention_by_hand(b, q, k, v):
    scores = q @ k.T / 3
    weights = b.exp(scores - b.reduce_max(scores, -1, True))
    return (v.T @ (weights / b.reduce_sum(weights, -1, True)).T).T


def test_the_gradient_of_attentions_maximum_finds_the_score_that_it_came_from():
    b = tw.NetBuilder()
    heads = [b.create_input("float16", (20, 16)) for _ in "qkv"]
    y = attention_by_hand(b, *heads)
    program = b.build([y, *b.grad(y, heads)])
    inputs = [sample(20, 16, dtype=torch.float16) for _ in "qkv"]
    assert_same(tw.compile(program)(*inputs), tw.evaluate(program, *inputs), atol=1e-2)


def test_float64_attention_with_a_mask_in_memory_compiles():
    b = tw.NetBuilder()
    q, k, v = (b.create_input("float64", (64, 32)) for _ in "qkv")
    program = b.build(b.softmax(b.select(b.create_input("bool", (64, 64)), q @ k.T, -1e4)) @ v)
    assert_fits_the_gpu(tw.explain(program, target="sm_90"))


def test_the_best_score_has_a_weight_of_exactly_one_before_it_is_normalised():
    def function(q, k, v):
        scores = q @ k.T
        return (scores - scores.amax(-1, keepdim=True)).exp() @ v

    q = sample(16, 64, dtype=torch.bfloat16)  # each query matches itself by far the best
    inputs = q, q.clone(), sample(16, 16, dtype=torch.bfloat16)
    assert [kernel.kind for kernel in tw.explain(function, *inputs).kernels] == ["attention"]
    assert_same(compiled(function)(*inputs), inputs[2])


@pytest.mark.parametrize("length", [4, 9000])
def test_logsumexp_gives_finite_elements_no_gradient_beside_an_infinity(length):
    b = tw.NetBuilder()
    y = b.logsumexp(given := b.create_input("float32", (3, length)), 1)
    x = sample(3, length)
    x[0, 0], x[0, 1], x[1] = math.inf, 1e4, -math.inf
    want = x.requires_grad_().logsumexp(1)
    got = tw.compile(b.build([y, b.grad(y, given)]))(x.detach())
    assert_same(got, [want, *torch.autograd.grad(want.sum(), x)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_with_stepped_values_errs_only_by_rounding_its_weights(dtype):
    """Such values send eager to its math backend, which keeps the weights in fp32."""
    q, k, v = (sample(1, 2, 16, 32, dtype=dtype)[..., ::2] for _ in "qkv")
    attend = torch.nn.functional.scaled_dot_product_attention
    got = compiled(lambda *x: attend(*x), attention="kernel")(q, k, v)
    scores = q.double() @ k.double().mT / 4
    weights = (scores - scores.amax(-1, True)).exp()
    exact = weights @ v.double() / weights.sum(-1, True)
    rounded = (weights.to(dtype).double() @ v.double() / weights.sum(-1, True)).to(dtype)
    assert (got == rounded).float().mean() > 0.98
    assert (got - exact).norm() < 2 * (attend(q, k, v) - exact).norm()
    heads = tuple(Input(name, DTYPE_NAMES[dtype], q.shape, ("stepped",)) for name in "qkv")
    line = "y = F.scaled_dot_product_attention(q, k, v, is_causal=True)"
    inputs = *heads, heads[0]._replace(name="dy")
    options = {"attention": "kernel"}
    check(Case("torch", inputs, (line,), ("y",), gradients=("q", "v"), options=options))


def test_a_load_of_one_number_in_a_convolutions_loop_is_not_prefetched():
    inputs = Input("x", "f16", (2, 3, 4, 16)), Input("w", "f16", (1, 3, 3, 3), values=0.25)
    lines = ("y = sum(conv(x, w, 2, 1, 1, 1), [0, 3], True)",)
    options = {"gpu_tiles": True, "level": 1, "convolution": "triton"}
    case = Case("builder", inputs, lines, ("y",), options=options, form=8, flags=("wide", "split"))
    check(case, engine="native")
