"""What the interpreter cannot show: the PTX of each kind of kernel, and the generated module."""

import ast
import re

import pytest
import torch

import triweld as tw
from tests.helpers import DEVICE, assert_fits_the_gpu, assert_same, compiled, sample


def explained(function, *types, **options):
    b = tw.NetBuilder()
    outputs = function(b, *(b.create_input(dtype, shape) for dtype, shape in types))
    return tw.explain(b.build(outputs), **{"target": "sm_90"} | options)


MATRIX, IDS = ("bfloat16", (2048, 1024)), ("int64", (2048,))
KINDS = {
    "pointwise": ("pointwise", lambda b, x, ids: b.gelu(x) * x[0]),
    "gather": ("pointwise", lambda b, x, ids: b.lookup_table(x, ids) + 1),
    "random": ("pointwise", lambda b, x, ids: b.dropout(x)),
    "row": ("reduction", lambda b, x, ids: b.layer_norm(x)),
    "long row": ("reduction", lambda b, x, ids: b.softmax(b.reshape(x, (64, -1)))),
    "column": ("reduction", lambda b, x, ids: b.argmax(x, 0)),
    "scan": ("reduction", lambda b, x, ids: b.cumsum(b.reshape(x, (64, -1)))),
    "scatter": ("scatter", lambda b, x, ids: b.scatter_add(x, x, ids)),
    "matmul": ("matmul", lambda b, x, ids: b.silu(x @ x.T)),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_kernel_fits_an_h100(name):
    kind, function = KINDS[name]
    report = explained(function, MATRIX, IDS)
    assert kind in [kernel.kind for kernel in report.kernels]
    assert_fits_the_gpu(report)


@pytest.mark.parametrize("name", ["pointwise", "gather", "row", "long row", "column"])
def test_memory_bound_kernels_load_128_bits(name):
    assert "ld.global.v4.b32" in explained(KINDS[name][1], MATRIX, IDS).kernels[0].compile().ptx


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_product_is_rounded_before_it_is_added(dtype):
    ptx = explained(lambda b, x, y, z: x * y + z, *[(dtype, (1024,))] * 3).kernels[0].compile().ptx
    multiply, add = (re.search(rf"\b{op}\.rn\.", ptx) for op in ("mul", "add"))
    assert multiply
    assert add
    assert not re.search(r"\bfma\.", ptx)


def test_division_is_correctly_rounded():
    ptx = explained(lambda b, x, y: x / y, *[("float32", (1024,))] * 2).kernels[0].compile().ptx
    assert "div.rn.f32" in ptx


def test_an_index_is_checked_on_the_device():
    assert "__assertfail" in explained(KINDS["gather"][1], MATRIX, IDS).kernels[0].compile().ptx


@pytest.mark.parametrize("rows", [2**20, "rows"])
@pytest.mark.parametrize("name", ["pointwise", "row", "matmul"])
def test_offsets_are_64_bit_only_when_they_have_to_be(name, rows):
    function = (lambda b, x, w: x @ w) if name == "matmul" else KINDS[name][1]
    kernels = []
    for count in (2**10, 2**20):
        sizes = {"rows": count} if rows == "rows" else {}
        types = ("float16", ("rows" if sizes else count, 4096)), ("float16", (4096, 64))
        kernels += explained(function, *types, sizes=sizes).kernels[:1]
    assert ["tl.program_id(0).to(tl.int64)" in kernel.source for kernel in kernels] == [False, True]
    assert kernels[1].compile().spill_bytes == 0


def test_a_stride_past_32_bits_is_followed():
    storage = torch.empty(2**31 + 8, dtype=torch.uint8, device=sample(1).device)
    x = storage.as_strided((3, 4), (2**30, 1)).copy_(sample(3, 4, dtype=torch.uint8))
    b = tw.NetBuilder()
    assert_same(tw.compile(b.build(b.create_input("uint8", (3, 4)) + 1))(x), x + 1)


def test_equal_layers_share_one_kernel_and_buffers_die_early():
    def function(b, x, w):
        for _ in range(3):
            x = b.tanh(x @ w)
        return x

    report = explained(function, ("float32", (8, 8)), ("float32", (8, 8)))
    assert [kernel.name for kernel in report.kernels] == ["matmul_tanh_0"] * 3
    kernel, host = (
        node for node in ast.parse(report.source).body if isinstance(node, ast.FunctionDef)
    )
    assert (kernel.name, host.name) == ("matmul_tanh_0", "run")
    assert re.findall(r"del (.*)", report.source) == ["input_0", "t0", "t1, input_1"]
    assert re.search(r"# test_kernels.py:\d+  x = b.tanh\(x @ w\)", report.kernels[0].source)


def test_a_kernel_of_many_ops_keeps_its_anchor_in_its_name():
    def function(b, x):
        return b.softmax(b.tanh(b.exp(b.relu(x + 1) * 2)))

    (kernel,) = explained(function, MATRIX).kernels
    assert kernel.name == "add_relu_multiply_softmax_0"


@pytest.mark.parametrize("length", [1, 2, 40, 20_000])
def test_the_sum_of_a_one_hot_row_keeps_its_special_values(length, engine):
    def total(at, weights):
        is_hot = torch.arange(length, device=at.device) == at[:, None]
        return (torch.where(is_hot, -1.0, 0.0) * weights[:, None] + 0.25).sum(1)

    at = torch.tensor([0, length - 1, -1, length, 0, 0], device=DEVICE)
    weights = torch.tensor([2, 3, 4, 5, torch.inf, torch.nan], device=DEVICE)
    assert_same(compiled(total)(at, weights), total(at, weights))
