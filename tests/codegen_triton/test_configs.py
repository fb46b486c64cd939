"""Every config that a matmul kernel can take: its values, and what it compiles to."""

import itertools

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, assert_same, sample, small_chip
from triweld.codegen_triton.host.planning import plan_of
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.compiler import Options
from triweld.compiler.choosing.kernels import KernelRegion
from triweld.compiler.engines import gpu_of
from triweld.fusion.rewrites.library_calls import cublas
from triweld.fusion.targets.gpu import target_of
from triweld.graph.eager.evaluate import run_program
from triweld.runtime.cuda.binary import compile_all
from triweld.runtime.interpreter.kernel import interpreted

M, K, N = 264, 72, 280  # ragged for every tile, and rows end on 16 bytes
CASES = {
    "plain": ([(M, K), (K, N)], lambda b, x, w: x @ w),
    "both transposed": ([(K, M), (N, K)], lambda b, x, w: x.T @ w.T),
    "transposed result": ([(M, K), (K, N)], lambda b, x, w: b.relu((x @ w).T)),
    "bias, residual, two results": (
        [(M, K), (N, K), (N,), (M, N)],
        lambda b, x, w, bias, rest: [y := x @ w.T + bias, b.cast(y, "float32") * rest],
    ),
    "slices": ([(M + 8, 3 * K), (K, N)], lambda b, x, w: x[8:, K : 2 * K] @ w),
    "heads": (
        [(2, 136, 2, K), (2, 1, K, 136)],
        lambda b, x, w: b.transpose(x, (0, 2, 1, 3)) @ w,
    ),
    "shared factor": ([(M, K), (N, K), (N, K)], lambda b, x, u, w: b.relu(x @ u.T) * (x @ w.T)),
    "sum of products": ([(M, K), (K, N), (M, 40), (40, N)], lambda b, x, u, y, w: x @ u + y @ w),
    "bias gradient": ([(K, M), (K, N)], lambda b, dy, x: [dy.T @ x, b.reduce_sum(dy, 0)]),
    "symbolic rows": ([("m", K), (K, N)], lambda b, x, w: b.relu(x @ w)),
    "skinny": ([(3, 520), (N, 520)], lambda b, x, w: b.relu(x @ w.T)),
}


def first_launch(shapes, build, target):
    b = tw.NetBuilder()
    program = b.build(build(b, *(b.create_input("bfloat16", shape) for shape in shapes)))
    sizes = dict.fromkeys(program.symbols, M)
    kernels = tw.explain(program, target=target, sizes=sizes, gemm="triton").kernels
    return kernels[0]._launch, sizes


def library_alternative(launch):
    return KernelRegion(launch, Options()).library


def variants(launch):
    """The best candidate with each combination of the three switches."""
    candidates = reversed(launch.kernel.schedules[0].candidates)
    return {(config.tma, config.persistent, config.subtiled): config for config in candidates}


def assert_right(single, module, sizes):
    shapes = [[sizes.get(str(n), n) for n in x.shape] for x in single.program.inputs]
    inputs = [sample(*shape, dtype=torch.bfloat16) for shape in shapes]
    if (gpu := gpu_of(inputs[0].device)) is None:
        got = interpreted(plan_of(module))(inputs.copy(), sizes, DEVICE)
    else:
        got = gpu.load(plan_of(module))(inputs.copy(), sizes, gpu.device, gpu.stream(), ())
    assert_same(got, run_program(single.program, inputs, sizes, DEVICE), rtol=2e-2, atol=0.13)


@pytest.mark.parametrize("name", CASES)
def test_every_config_gives_the_same_values(name):
    launch, sizes = first_launch(*CASES[name], small_chip(target_of(DEVICE).capability))
    single, found = SingleLaunch(launch), variants(launch)
    for config in found.values():
        assert_right(single, single.module_with(config), sizes)
    counts = {"shared factor": 4, "sum of products": 2, "bias gradient": 2, "skinny": 2}
    assert len(found) == counts.get(name, 8) or not launch.specialisation.target.has_tma


@pytest.mark.parametrize("name", CASES)
def test_cublas_and_an_epilogue_give_them_too_with_no_copy_of_a_factor(name):
    launch, sizes = first_launch(*CASES[name], target_of(DEVICE))
    single, library = SingleLaunch(launch), library_alternative(launch)
    calls = [node for node in library if node.op is cublas]
    assert all(x.node is None or x.node.op.library for node in calls for x in node.operands)
    assert_right(single, single.module_of(library), sizes)


def test_cublas_gets_a_copy_of_an_operand_whose_symbolic_stride_is_negative():
    shapes = [(M, "k"), ("k", N)]
    launch, sizes = first_launch(shapes, lambda b, x, w: x[::-1] @ w, target_of(DEVICE))
    single = SingleLaunch(launch)
    assert_right(single, single.module_of(library_alternative(launch)), sizes)


def test_cublas_adds_a_linear_layers_bias_itself():
    shapes = (M, K), (N, K), (N,)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (call,) = library_alternative(
        tw.explain(torch.nn.functional.linear, *inputs).kernels[0]._launch
    )
    assert (call.op, len(call.operands)) == (cublas, 3)


@pytest.mark.parametrize(("target", "count"), [("sm_80", 4), ("sm_90", 8)])
def test_every_config_compiles_without_spills(target, count):
    launch, _ = first_launch([(8192, 4096), (4096, 4096)], lambda b, x, w: b.relu(x @ w.T), target)
    launches = {
        flags: SingleLaunch(launch).launch_with(config)
        for flags, config in variants(launch).items()
    }
    binaries = dict(zip(launches.values(), compile_all([x.source for x in launches.values()])))
    assert len(launches) == count
    for (tma, _, _), each in launches.items():
        assert binaries[each].fits(launch.specialisation.target)
        assert ("cp.async.bulk.tensor" in binaries[each].ptx) == tma
        assert ("wgmma" in binaries[each].ptx) == (target == "sm_90")


@pytest.mark.parametrize(("rows", "target"), [*itertools.product((1, 16), ("sm_80", "sm_90"))])
def test_a_skinny_product_fills_the_chip(rows, target):
    for columns, depth, launches in ((4096, 4096, 1), (256, 16384, 2)):
        b = tw.NetBuilder()
        x, w = (
            b.create_input("bfloat16", (rows, 1, depth)),
            b.create_input("bfloat16", (columns, depth)),
        )
        report = tw.explain(b.build(x @ w.T), target=target, gemm="triton")
        first = report.kernels[0]
        assert (report.launches, first.config["M_BLOCK"]) == (launches, 16)
        assert first.programs >= report.target.multiprocessors / 2
        assert first.compile().fits(report.target)


@pytest.mark.parametrize(("depth", "is_named"), [*itertools.product((4096, 4100), (False, True))])
def test_rows_that_do_not_end_on_16_bytes_keep_their_pointers(depth, is_named):
    b, k = tw.NetBuilder(), "k" if is_named else depth
    program = b.build(b.create_input("bfloat16", (4096, k)) @ b.create_input("bfloat16", (k, 4096)))
    report = tw.explain(
        program, sizes=dict.fromkeys(program.symbols, depth), target="sm_90", gemm="triton"
    )
    assert ("TMA" in report.kernels[0].choice) == (depth == 4096)


def test_a_kernel_planned_with_tma_compiles_without_it_for_an_older_chip():
    b = tw.NetBuilder()
    x = b.create_input("bfloat16", (4096, 4096))
    (kernel,) = tw.explain(b.build(x @ x), target="sm_90", gemm="triton").kernels
    assert "TMA, persistent, subtiled" in kernel.choice
    assert "cp.async.cg" in kernel.compile("sm_80").ptx


@pytest.mark.parametrize("shapes", [[(1, 512), (512, 4096)], [(16, 512), (512, 1)]], ids=str)
def test_a_broadcast_factor_compiles_for_sm_80(shapes):
    b = tw.NetBuilder()
    x, w = (b.create_input("bfloat16", shape) for shape in shapes)
    program = b.build(b.broadcast_to(x, (16, 512)) @ b.broadcast_to(w, (512, 4096)))
    assert "mma.sync" in tw.explain(program, target="sm_80").kernels[0].compile().ptx


def test_a_small_dynamic_batch_keeps_tma():
    b = tw.NetBuilder()
    x, w = b.create_input("bfloat16", ("batch", 1024, 768)), b.create_input("bfloat16", (768, 768))
    report = tw.explain(b.build(x @ w), sizes={"batch": 8}, gemm="triton")
    assert "TMA" in report.kernels[0].choice
