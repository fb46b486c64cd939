"""Programs on which CINN and PIR test their own passes, with the op counts that those reach."""

import io
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample


def after(name, program):
    return tw.PassManager([name]).run(program)


def inputs_for(program):
    return [sample(*value.shape, dtype=value.dtype) for value in program.inputs]


def assert_all_give(want, programs, inputs, **tolerances):
    for program in programs:
        assert_same(tw.evaluate(program, *inputs), want, **tolerances)
        assert_same(tw.compile(program)(*inputs), want, **tolerances)


# Transposes folded into GEMMs


@pytest.mark.parametrize("batch", [(), (3,)], ids=["plain", "batched"])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("right", [False, True])
def test_each_transposed_factor_saves_one_op(batch, left, right):
    b = tw.NetBuilder()
    x = b.create_input("float32", (*batch, 6, 8) if left else (*batch, 8, 6), "x")
    y = b.create_input("float32", (*batch, 7, 6) if right else (*batch, 6, 7), "y")
    c = b.create_input("float32", (*batch, 8, 7), "c")
    program = b.build(b.matmul(x.T if left else x, y.T if right else y) + c)
    folded = after("fold_transposes", program)

    assert len(program) - len(folded) == left + right
    for each in (program, folded):
        report = tw.explain(each)
        assert (report.launches, len(report.kernels)) == (1, 1)
    x, y, c = inputs = inputs_for(program)
    want = (x.mT if left else x) @ (y.mT if right else y) + c
    assert_all_give(want, [program, folded], inputs)


def test_a_product_with_two_readers_still_loses_its_transposes():
    b = tw.NetBuilder()
    twos, ones = b.fill_constant((2, 20), 2.0, "a"), b.fill_constant((2, 20), 1.0, "x")
    c, z = b.create_input("float32", (121, 20), "c"), b.create_input("float32", (20, 121), "z")
    shared = c @ twos.T
    program = b.build((shared - b.matmul(c, twos, transpose_y=True)) + (shared + z.T @ ones.T))
    folded = after("fold_transposes", program)

    assert len(program) - len(folded) == 3
    assert tw.explain(program).launches <= 2 and tw.explain(folded).launches <= 2
    c, z = inputs = inputs_for(program)
    want = (2 * c.sum(1) + z.sum(0))[:, None].expand(121, 2)
    assert_all_give(want, [program, folded], inputs)


def test_a_batched_shared_product_also_loses_its_batch_broadcast():
    b = tw.NetBuilder()
    twos = b.fill_constant((2, 20), 2.0, "a")
    batch_of_twos = b.fill_constant((16, 2, 20), 2.0, "b")
    ones = b.fill_constant((16, 2, 20), 1.0, "x")
    d, z = b.create_input("float32", (121, 20), "d"), b.create_input("float32", (16, 20, 121), "z")
    shared = b.broadcast_to(d, (16, 121, 20), (1, 2)) @ batch_of_twos.T
    spread = b.broadcast_to(b.matmul(d, twos, transpose_y=True), (16, 121, 2), (1, 2))
    program = b.build((shared - spread) + (shared + z.T @ ones.T))
    folded = after("fold_transposes", program)

    assert len(program) - len(folded) == 4
    removed = Counter(node.op.name for node in program) - Counter(node.op.name for node in folded)
    assert removed == {"transpose": 3, "broadcast_to": 1}
    assert tw.explain(program).launches <= 3 and tw.explain(folded).launches <= 3
    d, z = inputs = inputs_for(program)
    want = (2 * d.sum(1) + z.sum(1))[..., None].expand(16, 121, 2)
    assert_all_give(want, [program, folded], inputs)


# GEMM epilogues, forward and backward

WIDTHS = (64, 64, 128, 64, 64)
ACTIVATIONS = (None, "relu", "gelu", "gelu")


def four_layers(filled=False, every_gradient=False, automatic=False):
    """The leaves are the input, each layer's weight and bias, and the upstream gradient."""
    b = tw.NetBuilder()

    def leaf(shape, value):
        if filled:
            return b.fill_constant(shape, value, dtype="float16")
        return b.create_input("float16", shape)

    x = hidden = leaf((1, 512, WIDTHS[0]), 1.5)
    layers = []
    for before, width, activation in zip(WIDTHS, WIDTHS[1:], ACTIVATIONS):
        weight, bias = leaf((before, width), 1.5), leaf((width,), 1.0)
        product = b.matmul(hidden, weight)
        total = b.add(product, bias)
        result = getattr(b, activation)(total) if activation else total
        layers.append((hidden, weight, bias, product, total, result, activation))
        hidden = result
    gradient = leaf(hidden.shape, 1.0)
    if automatic:
        learnt = [value for layer in layers for value in layer[1:3]] if every_gradient else []
        return b.build([hidden, *b.grad(hidden, [x, *learnt], upstream=gradient)])

    others = []
    for operand, weight, bias, product, total, result, activation in reversed(layers):
        if activation == "gelu":
            gradient = b.gelu_grad(total, gradient)
        elif activation == "relu":
            gradient = b.relu_grad(result, gradient)
        gradient, by_bias = b.add_grad(product, bias, gradient)
        gradient, by_weight = b.matmul_grad(operand, weight, gradient)
        others = [by_weight, by_bias, *others]
    return b.build([hidden, gradient, *(others if every_gradient else [])])


def four_layers_in_torch(*leaves):
    *learnt, upstream = (leaf.double().requires_grad_() for leaf in leaves)
    hidden = learnt[0]
    for weight, bias, activation in zip(learnt[1::2], learnt[2::2], ACTIVATIONS):
        hidden = hidden @ weight + bias
        hidden = getattr(F, activation)(hidden) if activation else hidden
    return [hidden.detach(), *torch.autograd.grad(hidden, learnt, upstream)]


def moderate_leaves(program):
    """Weights are scaled down so that every layer's values stay near 1."""
    return [x / 8 if x.ndim == 2 else x for x in inputs_for(program)]


def error(got, exact):
    """By norm: rounding moves a few values across relu's kink, and each is then far off."""
    return float((got.double() - exact).norm() / exact.norm())


def test_epilogue_fusion_brings_32_ops_to_at_most_20():
    program = four_layers(filled=True)
    fused = after("fuse_gemm_epilogues", program)

    assert len(program) == 32
    assert len(fused) <= 20
    leaves = [
        [node.attrs for node in p if node.op.name == "fill_constant"] for p in (program, fused)
    ]
    assert len(leaves[0]) == 10
    assert sorted(map(str, leaves[1])) == sorted(map(str, leaves[0]))
    # On some CPUs oneDNN makes NaN of gelu(inf), unlike torch's own kernels.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        want = tw.evaluate(program)  # infinities and NaNs, which have to be in the same places
        assert_all_give(want, [program, fused], [])


@pytest.mark.parametrize(("every_gradient", "most"), [(False, 8), (True, 12)])
def test_four_layers_and_their_backward_take_few_launches(every_gradient, most):
    by_hand = four_layers(every_gradient=every_gradient)
    automatic = four_layers(every_gradient=every_gradient, automatic=True)

    assert tw.explain(by_hand).launches <= most
    assert tw.explain(after("fuse_gemm_epilogues", by_hand)).launches <= most
    assert tw.explain(automatic).launches <= tw.explain(by_hand).launches


@pytest.mark.parametrize("every_gradient", [False, True])
def test_four_layers_give_the_same_values_however_they_are_built(every_gradient):
    by_hand = four_layers(every_gradient=every_gradient)
    automatic = four_layers(every_gradient=every_gradient, automatic=True)
    leaves = moderate_leaves(by_hand)
    eager, exact = tw.evaluate(by_hand, *leaves), four_layers_in_torch(*leaves)

    assert len(eager) == (10 if every_gradient else 2)
    assert all(error(got, want) < 0.03 for got, want in zip(eager, exact))
    assert_same(tw.evaluate(automatic, *leaves), eager, rtol=0, atol=0)
    for program in (by_hand, automatic, after("fuse_gemm_epilogues", by_hand)):
        for results in (tw.evaluate(program, *leaves), tw.compile(program)(*leaves)):
            for got, reference, want in zip(results, eager, exact):
                assert (got.dtype, got.shape) == (torch.float16, want.shape)
                assert error(got, want) <= 2 * error(reference, want)


# Common subexpressions


def commuted_sums():
    b = tw.NetBuilder()
    x = b.create_input("float32", (32, 16, 1), "A")
    y = b.create_input("float32", (32, 1, 1), "B", const=True)
    total = (x + y) + (y + x)
    stacked = b.concat([b.transpose(total, (2, 1, 0)) for _ in range(3)], 0)
    return b.build(b.reduce_max(stacked, 0, keepdim=True))


def commuted_sums_in_torch(x, y):
    return (2 * (x + y)).permute(2, 1, 0)


def respelt_shapes():
    b = tw.NetBuilder()
    x = b.create_input("float32", (32, 16), "A")
    y = b.create_input("float32", (32, 1), "B", const=True)
    parts = [b.reshape(y, (4, -1)), b.reshape(y, (4, 8))]
    return b.build([x + x, x + x, b.concat(parts, 0), b.concat(parts, 0), b.concat(parts, 1)])


def respelt_shapes_in_torch(x, y):
    parts = [y.reshape(4, 8)] * 2
    return 2 * x, 2 * x, torch.cat(parts), torch.cat(parts), torch.cat(parts, 1)


def twin_convolutions():
    b = tw.NetBuilder()
    x = b.create_input("float32", (1, 3, 224, 224), "A")
    image = x + b.create_input("float32", (1, 1, 224, 224), "B")
    weights = [b.fill_constant((64, 3, 7, 7), 1.0, name) for name in ("w1", "w2")]
    bias = b.fill_constant((1, 64, 112, 112), 2.0, "bias")
    first, second = (b.conv2d(image, w, strides=2, paddings=3) + bias for w in weights)
    return b.build([b.relu(first) + first, first + b.relu(second)])


def twin_convolutions_in_torch(x, y):
    total = F.conv2d(x + y, torch.ones(64, 3, 7, 7, device=DEVICE), stride=2, padding=3) + 2
    return (total.relu() + total,) * 2


@pytest.mark.parametrize(
    ("build", "in_torch", "before", "merged"),
    [
        (commuted_sums, commuted_sums_in_torch, 8, 5),
        (respelt_shapes, respelt_shapes_in_torch, 7, 4),
        (twin_convolutions, twin_convolutions_in_torch, 12, 7),
    ],
    ids=["commuted_sums", "respelt_shapes", "twin_convolutions"],
)
def test_equal_values_are_computed_once(build, in_torch, before, merged):
    program = build()
    smaller = after("cse", program)

    assert (len(program), len(smaller)) == (before, merged)
    inputs = inputs_for(program)
    want = in_torch(*inputs)
    assert_all_give(want, [program, smaller], inputs)
    assert_same(tw.compile(program, fuse=False)(*inputs), want)


def test_without_fusion_no_two_computing_ops_share_a_kernel():
    report = tw.explain(commuted_sums(), fuse=False)
    computing = [[op for op in kernel.ops if op != "transpose"] for kernel in report.kernels]
    assert computing == [["add"], ["add"], ["concat"], ["reduce_max"]]


def test_work_on_the_constant_input_is_done_ahead_of_the_runs():
    program = respelt_shapes()
    report = tw.explain(program)
    assert "concat" in {op for step in report.setup for op in step.ops}

    run = tw.compile(program)
    x, y = inputs_for(program)
    for output in run(x, y):
        output.zero_()
    assert_same(run(x), respelt_shapes_in_torch(x, y))
    run.bind(B=-y)
    assert_same(run(x), respelt_shapes_in_torch(x, -y))


# The pass manager


def test_a_sum_of_parameters_becomes_a_third_parameter():
    b = tw.NetBuilder()
    first = b.parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=DEVICE), "a")
    second = b.parameter(torch.tensor([[5.0, 6.0], [7.0, 8.0]], device=DEVICE), "b")
    b.set_parameter(first + second, "c")
    program, counts, log = b.build(), [], io.StringIO()

    class OpCount:
        def __init__(self, program):
            self.count = len(program)

    @tw.graph_pass(level=1, applies=lambda program: len(program) > 0)
    def count_ops(program, context):
        counts.append(context.analysis(OpCount).count)
        context.preserve(OpCount)

    manager = tw.PassManager([count_ops], print_before=True, print_after=True, file=log)
    manager.run(program)
    assert len(program) == 4 and counts == [4]
    assert log.getvalue().count(str(program)) == 2
    assert list(manager.timings) == ["count_ops"]

    for run in (tw.evaluate, lambda program: tw.compile(program)()):
        own = b.build()
        assert run(own) == ()
        assert sorted(own.parameters) == ["a", "b", "c"]
        assert own.parameters["c"].tolist() == [[6, 8], [10, 12]]
        assert own.parameters["c"].dtype == torch.float32


# The subgraph checker


def softmax_rows(by_hand):
    b = tw.NetBuilder()
    x = b.create_input("float32", (128, 128), "x")
    if not by_hand:
        return b.build(b.softmax(x))
    weights = b.exp(x - b.reduce_max(x, 1, keepdim=True))
    return b.build(weights / b.reduce_sum(weights, 1, keepdim=True))


def test_the_checker_passes_a_composite_at_the_originals_tolerances():
    checker = tw.SubGraphChecker(softmax_rows(by_hand=False))
    assert checker.check_result(rtol=1e-5, atol=1e-8)
    speed = checker.check_speed(repeats=1)
    assert speed.eager > 0 and speed.compiled > 0


def test_the_checker_compiles_a_hand_decomposed_program_in_its_place():
    checker = tw.SubGraphChecker(softmax_rows(by_hand=False), softmax_rows(by_hand=True))
    assert checker.check_result(rtol=1e-5, atol=1e-8)


def test_the_checker_passes_each_group_after_each_stage_has_run():
    stages = tw.PassManager(["decompose", "make_broadcasts_explicit", "cluster"])
    groups = stages.run(commuted_sums()).nodes + stages.run(softmax_rows(by_hand=False)).nodes
    assert groups and all(tw.SubGraphChecker(group).check_result() for group in groups)
