"""Attention's values and gradients, at lengths and head sizes that no tile divides."""

import math

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.fusion.attention import spellings
from tests.fusion.attention.spellings import ages, scores
from tests.helpers import DEVICE, assert_same, compiled, sample

TRAINING = ["attention", "reduction", "attention", "attention"]


def heads(queries=37, keys=45, size=24, dtype=torch.float32, grad=True):
    shapes = (queries, size), (keys, size), (keys, size - 4)
    return [sample(2, 2, *shape, dtype=dtype, grad=grad) for shape in shapes]


def step(function, inputs):
    y = function(*inputs)
    trained = [x for x in inputs if x.requires_grad]
    upstream = torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype)
    return [y, *(torch.autograd.grad(y, trained, upstream) if trained else ())]


def fused(function, **options):
    return compiled(function, gpu_tiles=True, attention="kernel", **options)


def assert_agrees(function, inputs, **options):
    assert_same(step(fused(function, **options), inputs), step(function, inputs))


@pytest.mark.parametrize("function", spellings.TRAINED, ids=lambda f: f.__name__)
@pytest.mark.sampled(9)
def test_a_spelling_trains_in_three_kernels_and_a_row_sum(function, kinds):
    assert_agrees(function, heads())
    assert kinds.count("attention") == 3
    assert "matmul" not in kinds
    assert kinds == TRAINING or function.__name__ in (
        "baddbmm",
        "grouped",
        "grouped_einsum",
        "sdpa_grouped",
    )


@pytest.mark.parametrize("function", [spellings.by_hand, spellings.normalised_last])
def test_a_softmax_written_out_is_one_kernel_in_inference(function, kinds):
    assert_agrees(function, heads(grad=False))
    assert kinds == ["attention"]


@pytest.mark.parametrize(
    ("function", "size", "dtype"),
    [
        (spellings.causal, 40, torch.bfloat16),
        (spellings.capped_window, 64, torch.float16),
        (spellings.in_fp32, 80, torch.bfloat16),
        (spellings.causal_by_addition, 128, torch.float16),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_16_bits_err_at_most_twice_as_much_as_eager(function, size, dtype, kinds):
    inputs = heads(139, 139, size, dtype)
    exact = step(function, [x.detach().double().requires_grad_() for x in inputs])
    for got, eager, right in zip(step(fused(function), inputs), step(function, inputs), exact):
        assert got.dtype == dtype
        assert (got - right).norm() <= 2 * (eager - right).norm()
    assert kinds == TRAINING


def test_fp64(kinds):
    assert_agrees(spellings.causal, heads(19, 21, dtype=torch.float64))
    assert kinds == TRAINING


def test_one_query_against_a_long_cache(kinds):
    assert_agrees(spellings.alibi, heads(1, 531))
    assert kinds == TRAINING


def test_symbolic_lengths_and_a_head_that_outgrows_the_kernel(kinds):
    fast = fused(spellings.capped_window, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in (heads(), heads(5, 70)):
            assert_same(step(fast, inputs), step(spellings.capped_window, inputs))
        assert "matmul" not in kinds
        inputs = heads(5, 7, 300)
        assert_same(step(fast, inputs), step(spellings.capped_window, inputs), atol=1e-4)
    assert "matmul" in kinds


@pytest.mark.parametrize("empty", range(5), ids=["batch", "queries", "keys", "head", "values"])
@pytest.mark.parametrize("function", [F.scaled_dot_product_attention, spellings.causal])
def test_training_with_an_empty_axis(function, empty):
    b, m, n, d, e = (0 if axis == empty else size for axis, size in enumerate((2, 5, 7, 16, 16)))
    inputs = [sample(b, *shape, grad=True) for shape in ((m, d), (n, d), (n, e))]
    assert_agrees(function, inputs)


def test_one_head_that_outgrows_the_kernel_unfuses_every_attention(kinds):
    program = tw.parse("""
        narrow: f32[37, 16]; wide: f32[37, d]
        a = matmul(softmax(matmul(narrow, narrow, transpose_y=True), axis=1), narrow)
        b = matmul(softmax(matmul(wide, wide, transpose_y=True), axis=1), wide)
        return a, b
    """)
    run = tw.compile(program, gpu_tiles=True, attention="kernel")
    for size, attention_kernels in ((80, 2), (300, 0)):
        kinds.clear()
        inputs = sample(37, 16) / 4, sample(37, size) / 16
        assert_same(run(*inputs), tw.evaluate(program, *inputs))
        assert kinds.count("attention") == attention_kernels


@pytest.mark.parametrize(
    "shape", [(2, 2, 37, 45), (2, 37, 45), (37, 45), (2, 1, 1, 45), (2, 1, 1)], ids=str
)
def test_a_learned_bias_gets_its_gradient(shape, kinds):
    def function(q, k, v, bias):
        return (scores(q, k) + bias * (ages(q, k) if shape[-1] == 1 else 1) / 9).softmax(-1) @ v

    inputs = [*heads(), sample(*shape, grad=True)]
    assert_same(step(fused(function), inputs), step(function, inputs), atol=1e-4)
    assert "matmul" not in kinds


def test_a_bias_looked_up_by_distance(kinds):
    def function(q, k, v, table):
        return (scores(q, k) + table[:, ages(q, k).clamp(-4, 4) + 4]).softmax(-1) @ v

    assert_agrees(function, [*heads(), sample(2, 9, grad=True)])
    assert "matmul" not in kinds


def test_dropout_drops_the_same_weights_in_all_three_kernels(kinds):
    def function(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.25) @ v

    q, k, _ = heads(37, 45)
    inputs = [q, k, torch.eye(45, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()]
    got = step(fused(function), inputs)
    kept = got[0] != 0  # the values are the identity, so the result is the weights
    assert 0.7 < kept.float().mean() < 0.8
    assert_same(got, step(lambda q, k, v: (scores(q, k).softmax(-1) * kept / 0.75) @ v, inputs))
    assert kinds == TRAINING


def hidden_by(spelling, q, k, v, hidden):
    logits, lowest = scores(q, k), torch.finfo(q.dtype).min
    match spelling:
        case "-inf":
            return logits.masked_fill(hidden, -math.inf).softmax(-1) @ v
        case "lowest":
            return logits.masked_fill(hidden, lowest).softmax(-1) @ v
        case "added":
            return (logits + hidden * lowest).softmax(-1) @ v
        case "zeroed after":
            return logits.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v
    return F.scaled_dot_product_attention(q, k, v, ~hidden)


@pytest.mark.parametrize("spelling", ["-inf", "lowest", "added", "zeroed after", "sdpa"])
def test_a_fully_masked_row_gives_what_eager_gives(spelling, kinds):
    def by_position(q, k, v):
        return hidden_by(spelling, q, k, v, ages(q, k) < 48)  # a whole block of rows sees nothing

    hidden = sample(2, 1, 37, 45, dtype=torch.bool)
    hidden[0, 0, 5] = True
    assert_agrees(lambda *x: hidden_by(spelling, *x), [*heads(), hidden])
    assert_agrees(by_position, heads(70, 70, grad=False))
    assert kinds == [*TRAINING, "attention"]


def test_scores_that_are_huge_or_not_finite():
    q, k, v = heads(grad=False)
    q[0, 0, 0] *= 1e4
    q[0, 0, 1, 0], q[0, 1, 2, 0], k[1, 0, 40, 0] = math.inf, math.nan, math.nan
    assert_agrees(spellings.plain, [q, k, v])


def test_a_gradient_changed_on_the_way_is_not_taken_for_the_plain_one(kinds):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, dy):
            return dy * 2

    assert_agrees(lambda q, k, v: Doubled.apply(scores(q, k).softmax(-1)) @ v, heads())
    assert kinds == ["attention"] * len(kinds)


@pytest.mark.parametrize("trained", range(3))
def test_only_one_head_is_trained(trained, kinds):
    assert_agrees(spellings.causal, [x.requires_grad_(k == trained) for k, x in enumerate(heads())])
    assert kinds.count("attention") == 2


def test_under_a_checkpoint(kinds):
    def function(*inputs):
        def layer(*inputs):
            return spellings.causal(*inputs).sin()

        return torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False)

    assert_agrees(function, heads())
    assert "matmul" not in kinds


def test_keys_that_the_forward_overwrites():
    def function(q, k, v):
        y = spellings.plain(q, k.mT.contiguous().mT, v)
        k.mul_(2)
        return y

    q, k, v = heads()
    assert_same(*(step(f, [q, k.detach().clone(), v]) for f in (fused(function), function)))


def test_two_layers_share_a_learned_bias(kinds):
    def function(q, k, v, bias):
        bias = bias * 0.5
        return (scores((scores(q, k) + bias).softmax(-1) @ k, k) + bias).softmax(-1) @ v

    assert_agrees(function, [*heads(), sample(2, 2, 37, 45, grad=True)])
    assert "matmul" not in kinds


def test_a_row_sum_that_is_read_through_a_view_is_right_after_the_loop(kinds):
    def function(q, k, v):
        scores = q @ k.mT
        row_max = scores.amax(-1, keepdim=True)
        weights = (scores - row_max).exp()
        row_sum = weights.sum(-1).unsqueeze(-1)
        return (weights / row_sum) @ v, row_max + row_sum.log()

    inputs = [sample(2, 40, 16) for _ in range(3)]
    assert_same(compiled(function)(*inputs), function(*inputs))
    assert kinds == ["attention"]
