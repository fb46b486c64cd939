import dataclasses

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, FLOATS, assert_fits_the_gpu, assert_same, sample
from triweld.fusion.targets.gpu import DEFAULT_TARGET

# A chip with one multiprocessor gets the largest tiles even for products small enough to interpret.
ONE_CORE = dataclasses.replace(
    DEFAULT_TARGET,
    multiprocessors=1,
    bandwidth=3e12 / 132,
    matrix_rate=800e12 / 132,
    scalar_rate=30e12 / 132,
)


def product(x_shape, y_shape, dtype, epilogue=lambda b, y: y, **attrs):
    b = tw.NetBuilder()
    x, y = b.create_input(dtype, x_shape, "x"), b.create_input(dtype, y_shape, "y")
    return b.build(epilogue(b, b.matmul(x, y, **attrs)))


def whole_numbers(*shape, dtype):
    """Their products and sums are exact, so any misplaced element shows."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("transpose_x", "transpose_y"), [(a, b) for a in (False, True) for b in (False, True)]
)
def test_ragged_edges_over_several_gpu_tiles(dtype, transpose_x, transpose_y):
    x, y = whole_numbers(137, 150, dtype=dtype), whole_numbers(150, 71, dtype=dtype)
    stored = [
        v.T.contiguous() if turned else v for v, turned in ((x, transpose_x), (y, transpose_y))
    ]
    program = product(
        *(v.shape for v in stored), dtype, transpose_x=transpose_x, transpose_y=transpose_y
    )
    (kernel,) = tw.explain(program).kernels
    assert kernel.programs > 2
    assert kernel.config["K_BLOCK"] < 150
    assert torch.equal(
        tw.compile(program, gpu_tiles=True)(*stored), (x.double() @ y.double()).to(dtype)
    )


def test_the_largest_tiles_in_a_ragged_last_group():
    x, y = (
        whole_numbers(1400, 1032, dtype=torch.bfloat16),
        whole_numbers(1032, 504, dtype=torch.bfloat16),
    )
    program = product(x.shape, y.shape, "bfloat16")
    (kernel,) = tw.explain(program, target=ONE_CORE, gemm="triton").kernels
    assert (kernel.config["M_BLOCK"], kernel.config["N_BLOCK"], kernel.programs) == (128, 256, 1)
    got = tw.compile(program, gpu_tiles=True, target=ONE_CORE, gemm="triton")(x, y)
    assert torch.equal(got, (x.float() @ y.float()).bfloat16())


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((3, 37, 20), (3, 20, 45)),
        ((2, 3, 37, 20), (20, 45)),
        ((37, 20), (3, 20, 45)),
        ((2, 1, 5, 20), (1, 3, 20, 1)),
        ((1, 1), (1, 1)),
        ((4, 0), (0, 3)),
    ],
)
@pytest.mark.parametrize("gpu_tiles", [False, True])
def test_batches_broadcast(x_shape, y_shape, gpu_tiles):
    x, y = sample(*x_shape), sample(*y_shape)
    run = tw.compile(
        product(x_shape, y_shape, "float32", lambda b, v: v + 1, alpha=0.3), gpu_tiles=gpu_tiles
    )
    assert_same(run(x, y), x @ y * 0.3 + 1)


def test_a_nan_beyond_an_edge_does_not_leak_in():
    x, y = (torch.full((40, 40), torch.nan, device=DEVICE) for _ in range(2))
    x[:21, :19], y[:19, :23] = 1, 2
    run = tw.compile(product((21, 19), (19, 23), "float32"), gpu_tiles=True)
    assert run(x[:21, :19], y[:19, :23]).unique().tolist() == [38]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_kept_in_fp32(dtype):
    x = torch.ones(1, 4096, dtype=dtype, device=DEVICE)
    assert tw.compile(product((1, 4096), (4096, 1), dtype), gpu_tiles=True)(x, x.T).item() == 4096


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma_async")]
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_products_are_pipelined_onto_tensor_cores(dtype, target, instruction):
    report = tw.explain(
        product((4096, 2048), (1024, 2048), dtype, transpose_y=True), target=target, gemm="triton"
    )
    assert_fits_the_gpu(report)
    ptx = report.kernels[0].compile().ptx
    assert instruction in ptx
    assert ("cp.async.cg" if target == "sm_80" else "cp.async.bulk.tensor") in ptx


def test_fp32_uses_no_tensor_cores_by_default():
    program = product((2048, 1024), (1024, 2048), "float32")
    report = tw.explain(program, target="sm_90", gemm="triton")
    assert_fits_the_gpu(report)
    assert "mma" not in report.kernels[0].compile().ptx


def test_fp32_follows_torchs_precision_setting(tf32):
    report = tw.explain(
        product((2048, 1024), (1024, 2048), "float32"), target="sm_90", gemm="triton"
    )
    assert_fits_the_gpu(report)
    assert "tf32" in report.kernels[-1].compile().ptx


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (1, 4096, 4096, "bfloat16"),
        (1000, 777, 3001, "float16"),
        (2048, 768, 50257, "bfloat16"),
        (1024, 512, 1024, "float64"),
        ("rows", 768, 3072, "bfloat16"),
        ("rows", "rows", 4096, "bfloat16"),
    ],
)
def test_awkward_products_fit_the_chip(m, k, n, dtype):
    program = product((m, k), (n, k), dtype, lambda b, y: b.relu(y), transpose_y=True)
    assert_fits_the_gpu(tw.explain(program, target="sm_90", sizes={m: 4001} if m == "rows" else {}))


def test_tiles_follow_the_shape():
    def tile(m, n):
        program = product((m, 4096), (4096, n), "bfloat16")
        config = tw.explain(program, target="sm_90", gemm="triton").kernels[0].config
        return config["M_BLOCK"], config["N_BLOCK"]

    assert tile(8192, 8192) == (128, 256)
    assert tile(1024, 1024) in ((64, 128), (128, 64))
    assert tile(8, 8192)[0] == 16


def test_a_bias_gradient_keeps_the_loop_free_of_shuffles():
    b = tw.NetBuilder()
    x, dy = b.create_input("bfloat16", (8192, 128)), b.create_input("bfloat16", (8192, 16384))
    report = tw.explain(b.build([x.T @ dy, b.reduce_sum(dy, 0)]), target="sm_90", gemm="triton")
    assert report.launches == 1
    assert_fits_the_gpu(report)
    ptx = report.kernels[0].compile().ptx
    assert "shfl.sync.bfly" not in ptx[ptx.index("wgmma.mma_async") : ptx.rindex("wgmma.mma_async")]
