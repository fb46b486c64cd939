"""fp8 as a dtype, and GEMMs in fp8 and int8."""

import pytest
import torch

import triweld as tw
from benchmarks.reporting.plans import plan
from benchmarks.workloads import inference
from tests.helpers import DEVICE, assert_round_trips, assert_same, compiled, sample, small_chip
from triweld.__main__ import main
from triweld.codegen_triton.emit import fp8
from triweld.graph.types import QUARTER_FLOATS
from triweld.tools import sass

E4M3, E5M2 = QUARTER_FLOATS
LAYER = """
def layer(x: f32[n, 64], w: f8e4m3[48, 64]):
    y = matmul(cast(x, dtype=f8e4m3), w, transpose_y=True, dtype=f32)
    return y, cast(y, dtype=f8e5m2), flip(w, axes=(0,))
"""
both = pytest.mark.parametrize("dtype", QUARTER_FLOATS, ids=str)


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8, device=DEVICE).view(dtype)


def assert_same_codes(got, want):
    """But for the sign of a NaN."""
    assert got.dtype == want.dtype
    is_nan = want.float().isnan()
    assert torch.equal(got.float().isnan(), is_nan)
    assert torch.equal(got.view(torch.uint8)[~is_nan], want.view(torch.uint8)[~is_nan])


def around_each_tie(dtype):
    numbers = every_code(dtype).float()[:128].nan_to_num(0, 0).sort().values
    beyond = 2 * numbers[-1:] - numbers[-2:-1]
    ties = (torch.cat([numbers[1:], beyond]) + numbers) / 2
    special = torch.tensor([torch.inf, torch.nan, 1e30, 1e-30, 1e-42], device=DEVICE)
    near = [ties.nextafter(ties * 0), ties.nextafter(ties * 2)]
    sizes = torch.cat([numbers, ties, *near, beyond, special])
    return torch.cat([sizes, -sizes])


@both
def test_casts_are_torchs_to_the_bit(dtype, every_engine):
    def casts(x, codes):
        narrowed = [x.to(each).to(dtype) for each in (torch.float32, torch.bfloat16, torch.half)]
        return [*narrowed, codes.to(E4M3).to(E5M2)], [codes.float(), codes.half(), codes.bool()]

    inputs = around_each_tie(dtype), every_code(dtype)
    (narrow, wide), (right, exact) = compiled(casts)(*inputs), casts(*inputs)
    for got, want in zip(narrow, right):
        assert_same_codes(got, want)
    assert_same(wide, exact, rtol=0, atol=0)


def test_under_a_torch_that_does_not_saturate_an_overflow_is_nan(monkeypatch, every_engine):
    monkeypatch.setattr(fp8, "_saturates", lambda: False)
    x = torch.tensor([448, 464, 464.01, -1e9, torch.inf], device=DEVICE)
    got = compiled(lambda x: x.to(E4M3))(x).float()
    assert got[:2].tolist() == [448, 448] and got[2:].isnan().all()


@both
def test_fp8_is_moved_compared_and_cached(dtype, every_engine):
    def function(codes, cache, x):
        cache[3:8] = x.to(dtype)
        joined = torch.cat([codes[::3], torch.full((3,), 1.5, device=x.device).to(dtype)])
        return torch.where(joined == joined, joined, joined[:1]), codes[x.long()]

    caches, x = [every_code(dtype) for _ in range(2)], sample(5) * 9
    got = compiled(function)(every_code(dtype), caches[0], x)
    for mine, right in zip(
        [*got, caches[0]], [*function(every_code(dtype), caches[1], x), caches[1]]
    ):
        assert_same_codes(mine, right)


@both
def test_the_builder_the_text_and_a_file_hold_fp8(dtype, tmp_path):
    b, codes = tw.NetBuilder("layer"), sample(40, 24).to(dtype)
    x = b.create_input("bfloat16", ("rows", 40), "x")
    program = b.build(b.matmul(b.cast(x, dtype), b.parameter(codes, "w"), dtype="float32"))
    assert_round_trips(program)
    program.save(tmp_path / "layer.tw")
    loaded, x = tw.load(tmp_path / "layer.tw").to(DEVICE), sample(7, 40, dtype=torch.bfloat16)
    for run in (tw.compile(loaded), lambda x: tw.evaluate(loaded, x)):
        assert_same(run(x), x.to(dtype).float() @ codes.float(), atol=1e-2)


def test_fp8_is_not_promoted():
    with pytest.raises(tw.TriweldError, match="cast the fp8 first"):
        tw.parse("x: f8e4m3[4]; y: f32[4]; return add(x, y)")


def small_integers(*shape, dtype):
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("scaling", ["tensor", "rows"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.sampled(6)
def test_scaled_mm_is_one_kernel(scaling, dtype, every_engine):
    def function(x, y, left, right, bias):
        return torch._scaled_mm(x, y.T, left, right, bias, out_dtype=torch.bfloat16).relu()

    x, y = small_integers(70, 176, dtype=dtype), small_integers(48, 176, dtype=E4M3)
    shapes = [(), ()] if scaling == "tensor" else [(70, 1), (1, 48)]
    left, right = (2.0 ** small_integers(*shape, dtype=torch.float32) for shape in shapes)
    inputs = x, y, left, right, (bias := sample(48, dtype=torch.bfloat16))
    want = (x.float() @ y.float().T * left * right + bias).bfloat16().relu()
    assert torch.equal(compiled(function)(*inputs), want)
    assert [step.kind for step in tw.explain(function, *inputs).steps] == ["matmul"]


@pytest.mark.parametrize("transposed", [False, True])
def test_int_mm_is_exact_beyond_fp32(transposed, every_engine):
    x, y = (sample(n, 2200, dtype=torch.int8) for n in (19, 24))
    x[0], y[0], x[0, 0], y[0, 0] = -128, -128, 1, 1
    y = y.T if transposed else y.T.contiguous()
    want = (x.cpu().long() @ y.cpu().long()).int()
    assert want[0, 0] > 2**25 and torch.equal(compiled(torch._int_mm)(x, y).cpu(), want)


@pytest.mark.skipif(
    DEVICE.type == "cuda" or torch.__version__ < "2.12", reason="torch takes no uint8 there"
)
def test_int_mm_takes_unsigned_activations(every_engine):
    x, y = torch.randint(256, (19, 1100), dtype=torch.uint8), sample(24, 1100, dtype=torch.int8).T
    x[0], x[1], y[:, 0] = 255, 0, -128
    got = compiled(torch._int_mm, fallback="error")(x, y)
    assert torch.equal(got, (x.long() @ y.long()).int())

    def centred(x, y):
        return torch._int_mm(x, y.T) - 128 * y.sum(-1, dtype=torch.int32)

    assert "tl.sum" not in tw.explain(centred, x, y.T).source
    assert torch.equal(compiled(centred)(x, y.T), ((x.long() - 128) @ y.long()).int())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the compiled code has run on the GPU itself")
@pytest.mark.parametrize("dtype", [E4M3, torch.int8], ids=str)
def test_large_tiles_by_tma(dtype, simulated):
    b, summed = tw.NetBuilder(), "int32" if dtype == torch.int8 else "float32"
    x, y = (b.create_input(dtype, (n, 1040)) for n in (264, 256))
    program = b.build(b.matmul(x, y, transpose_y=True, dtype=summed))
    options = {"target": small_chip(), "gemm": "triton"}
    assert "TMA" in tw.explain(program, **options).kernels[0].choice
    x, y = (small_integers(n, 1040, dtype=dtype) for n in (264, 256))
    got = tw.compile(program, **options)(x, y)
    assert torch.equal(got.float(), x.float() @ y.float().T)


@pytest.mark.parametrize(
    ("function", "dtype"), [(inference.fp8_linear_gelu, E4M3), (inference.w8a8_linear, torch.int8)]
)
@pytest.mark.sampled(3)
def test_a_layer_quantises_its_input_at_symbolic_sizes(function, dtype, every_engine):
    codes, scales = small_integers(32, 80, dtype=dtype), sample(1, 32).abs() / 20
    fast = compiled(function, dynamic=True)
    for rows in (21, 70):
        x = sample(rows, 80, dtype=torch.bfloat16)
        assert_same(fast(x, codes, scales), function(x, codes, scales))


@pytest.mark.parametrize(
    ("name", "opcode"), [("fp8_linear_gelu", "QGMMA"), ("w8a8_linear", "IGMMA")]
)
def test_the_matching_tensor_cores_are_fed_by_tma(name, opcode):
    quantising, gemm = plan(name).kernels
    code = sass.disassembled(gemm.compile().cubin)
    assert quantising.kind == "reduction"
    assert sass.matching(code, opcode) and sass.matching(code, "UTMALDG")


@pytest.mark.parametrize("gemm", ["auto", "library"])
def test_the_library_can_take_such_a_gemm(gemm):
    x, y = sample(24, 32, dtype=torch.int8), sample(32, 16, dtype=torch.int8)
    assert torch.equal(compiled(torch._int_mm, gemm=gemm)(x, y), torch._int_mm(x, y))


def test_the_checker_and_the_tuner_take_fp8(tmp_path, native):
    (tmp_path / "layer.txt").write_text(LAYER, "utf-8")
    assert main(["check", str(tmp_path / "layer.txt")]) == 0
    inputs = small_integers(70, 64, dtype=torch.float32), small_integers(48, 64, dtype=E4M3)
    tuned = tw.compile(tw.parse(LAYER), mode="max-autotune", tuning_seconds=1)
    for got, want in zip(tuned(*inputs), tw.evaluate(tw.parse(LAYER), *inputs), strict=True):
        assert torch.equal(got.float(), want.float())
