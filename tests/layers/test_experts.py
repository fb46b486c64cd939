"""Grouped GEMMs, and the mixtures of experts that are made of them."""

import copy

import pytest
import torch

import triweld as tw
from benchmarks.workloads import layers
from tests.helpers import (
    DEVICE,
    assert_fits_the_gpu,
    assert_round_trips,
    assert_same,
    compiled,
    sample,
    small_chip,
)
from tests.ptx.memory import Fault
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.compiler.choosing import kernels

# Empty groups at the start, in the middle and at the end, one of several tiles, and rows left over.
ENDS = [0, 3, 3, 140, 141, 141]
LAYOUTS = {
    "rows": ((150, 24), (6, 24, 40)),
    "depth": ((24, 150), (150, 40)),
    "columns": ((6, 40, 24), (24, 150)),
}


def vector(numbers, dtype=torch.int32):
    return torch.tensor(numbers, dtype=dtype, device=DEVICE)


def group_by_group(x, y, ends):
    if x.ndim == 3:
        return group_by_group(y.T, x.mT, ends).T
    groups = list(map(slice, [0, *ends.tolist()], ends.tolist()))
    if y.ndim == 2:
        return torch.stack([x[:, part] @ y[part] for part in groups])
    rest = x.new_zeros(len(x) - ends[-1], y.shape[-1])
    return torch.cat([*(x[rows] @ matrix for rows, matrix in zip(groups, y)), rest])


def product_with_gradients(x_shape, y_shape, groups, dtype="float32"):
    b = tw.NetBuilder()
    x, y = (b.create_input(dtype, shape) for shape in (x_shape, y_shape))
    result = b.tanh(b.grouped_matmul(x, y, b.create_input("int32", (groups,))) * 0.1) + 1
    return b.build([result, *b.grad(result, [x, y])])


def in_eager(x, y, ends):
    x, y = (each.detach().requires_grad_() for each in (x, y))
    result = torch.tanh(group_by_group(x, y, ends) * 0.1) + 1
    return [result.detach(), *torch.autograd.grad(result.sum(), [x, y])]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_with_its_gradients(layout, engine):
    x, y = (sample(*shape) for shape in LAYOUTS[layout])
    program, ends = product_with_gradients(*LAYOUTS[layout], len(ENDS)), vector(ENDS)
    assert_round_trips(program)
    assert_same(tw.evaluate(program, x, y, ends), in_eager(x, y, ends))
    assert_same(tw.compile(program, fallback="error")(x, y, ends), in_eager(x, y, ends))


def test_symbolic_rows_and_groups(engine):
    run = tw.compile(product_with_gradients(("rows", 8), ("groups", 8, 5), "groups"))
    for rows, ends in ((70, [20, 20, 61]), (1, [1]), (0, [0, 0]), (70, [0, 0, 0])):
        inputs = sample(rows, 8), sample(len(ends), 8, 5), vector(ends)
        assert_same(run(*inputs), in_eager(*inputs))


@pytest.mark.sampled(2)
def test_a_gated_expert_trains_in_seven_launches(every_engine):
    def by_loops(x, gate, up, down, ends):
        gates, values = (group_by_group(x, weights.mT, ends) for weights in (gate, up))
        return group_by_group(torch.nn.functional.silu(gates) * values, down.mT, ends)

    shapes = (150, 64), (6, 72, 64), (6, 72, 64), (6, 64, 72)
    leaves = [(sample(*x, dtype=torch.bfloat16) / len(x) ** 2).requires_grad_() for x in shapes]
    ends, upstream = vector(ENDS), sample(150, 64, dtype=torch.bfloat16)
    options = {"target": small_chip(int(every_engine[3:]))} if "sm_" in every_engine else {}
    results = [f(*leaves, ends) for f in (compiled(layers.experts, **options), by_loops)]
    assert_same(*([y, *torch.autograd.grad(y, leaves, upstream)] for y in results))
    report = tw.explain(layers.experts, *leaves, ends, train=True)
    assert [step.kind for step in report.steps] == ["grouped_matmul"] * 7


def test_a_nan_stays_in_its_own_group(every_engine):
    x, y, ends = sample(24, 150), sample(150, 40), vector(ENDS)
    x[:, [2, 145]], y[[140, 149]] = torch.nan, torch.inf
    b = tw.NetBuilder()
    inputs = (b.create_input(each.dtype, each.shape) for each in (x, y, ends))
    assert_same(
        tw.compile(b.build(b.grouped_matmul(*inputs)))(x, y, ends), group_by_group(x, y, ends)
    )


def test_rows_are_gathered_and_weights_widened_as_they_load(every_engine):
    inputs = sample(9, 32), vector([5, 0, 8] * 5), sample(4, 32, 48, dtype=torch.int8)
    b, ends = tw.NetBuilder(), vector([2, 2, 9, 14], torch.int64)
    x, rows, codes, stops = (b.create_input(each.dtype, each.shape) for each in (*inputs, ends))
    program = b.build(b.grouped_matmul(b.gather(x, rows, 0), b.cast(codes, "float32") / 64, stops))
    wanted = group_by_group(inputs[0][inputs[1]], inputs[2] / 64, ends)
    assert_same(tw.compile(program)(*inputs, ends), wanted)
    assert tw.explain(program).launches == 1


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assert ends a GPU's context")
@pytest.mark.parametrize("layout", ["rows", "depth"])
def test_bad_ends_are_errors(layout, every_engine, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    b, tensors = tw.NetBuilder(), [sample(*shape) for shape in LAYOUTS[layout]]
    inputs = [*(b.create_input("float32", x.shape) for x in tensors), b.create_input("int64", (6,))]
    run = tw.compile(b.build(b.grouped_matmul(*inputs)))
    for last in ([90, 80], [90, 151], [-1, 150], [90, 2**32 + 100]):
        with pytest.raises(tw.TriweldError, match="must not fall, and must lie between 0 and 150"):
            run(*tensors, vector([0, 0, 0, 0, *last], torch.int64))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a trap ends a GPU's context")
def test_beside_wgmma_bad_ends_are_a_trap(simulated):
    x, y = sample(256, 32, dtype=torch.half), sample(2, 32, 64, dtype=torch.half)
    run = tw.compile(product_with_gradients(x.shape, y.shape, 2, "half"), target=small_chip())
    with pytest.raises(Fault, match="traps"):
        run(x, y, vector([100, 257]))


@pytest.mark.parametrize(
    ("shapes", "dtype", "message"),
    [
        (((8, 4), (3, 4, 5), (2,)), "int32", "one end for each"),
        (((8, 4), (2, 5, 5), (2,)), "int32", "cannot contract 4 with 5"),
        (((8, 4), (2, 4, 5), (2,)), "float32", "a vector of int32 or int64"),
        (((2, 8, 4), (2, 4, 5), (2,)), "int32", "cannot multiply"),
    ],
)
def test_operands_that_do_not_fit_are_refused(shapes, dtype, message):
    b = tw.NetBuilder()
    with pytest.raises(tw.TriweldError, match=message):
        b.grouped_matmul(*map(b.create_input, ("float32", "float32", dtype), shapes))


def test_every_gemm_option_keeps_the_kernel():
    program = product_with_gradients((4096, 512), (8, 512, 512), 8, "bfloat16")
    for gemm in ("auto", "library"):
        kinds = [step.kind for step in tw.explain(program, gemm=gemm).steps]
        assert kinds == ["grouped_matmul"] * 3
    assert_fits_the_gpu(tw.explain(program, target="sm_80"))


@pytest.mark.parametrize(("family", "dtype"), [("Mixtral", "float32"), ("Qwen3Moe", "bfloat16")])
@pytest.mark.sampled(1)
def test_hugging_faces_blocks_train_with_no_fallback(family, dtype, native):
    import transformers

    if DEVICE.type == "cuda" and dtype == "float32":
        pytest.skip("transformers then loops over the experts, and torch cannot trace its backward")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 48}
    sizes |= {"num_local_experts": 8, "num_experts": 8, "num_experts_per_tok": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 8}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1, **sizes)
    model = transformers.AutoModel.from_config(config, experts_implementation="grouped_mm")
    block = model.layers[0].mlp.to(DEVICE, getattr(torch, dtype))
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    x, found = sample(2, 19, 32, dtype=getattr(torch, dtype), grad=True), []
    for each in (compiled(copy.deepcopy(block)), block):
        loss = each(x).float().square().sum() / 8
        found.append([loss.to(x.dtype), *torch.autograd.grad(loss, [x, *each.parameters()])])
    assert_same(*found)


def test_tuning_gives_each_layout_even_groups():
    """Ends that fall would trap on a GPU, and end its context."""
    report = tw.explain(product_with_gradients((96, 32), (12, 32, 32), 12, "bfloat16"))
    for kernel in report.kernels:
        (ends,) = kernels._even_groups(SingleLaunch(kernel._launch), {}).values()
        assert ends.tolist() == list(range(8, 97, 8))
