"""The matrix product's forms, called directly, so that many shapes cost no compilation."""

import ctypes
import itertools
import struct

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same, compiled
from triweld.runtime.cpu.launching import GEMM_LIBRARIES
from triweld.runtime.cpu.processor import Processor
from triweld.runtime.cpu.toolchain import find_toolchain

PACKING_BYTES = 1 << 20
GUARD = 77.0


def laid_out(rows, columns, layout, dtype):
    """Small whole numbers, whose sums are exact, inside a larger tensor."""
    shape = (columns + 2, rows + 3) if layout == "t" else (rows + 2, 2 * columns + 3)
    whole = torch.full(shape, GUARD, dtype=dtype)
    view = {"n": whole[:, :columns], "t": whole.T[:, :columns], "s": whole[:, ::2]}[layout]
    return whole, view[:rows, :columns].copy_(torch.randint(-3, 4, (rows, columns)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layouts", [*map("".join, itertools.product("nt", repeat=3)), "ssn"])
def test_every_form_is_exact_and_stays_inside_its_memory(layouts, dtype):
    processor = Processor(find_toolchain())
    multiply = processor.shared_library(*GEMM_LIBRARIES[f"f{dtype.itemsize * 8}"]).multiply
    scratch = torch.zeros(PACKING_BYTES + 128, dtype=torch.uint8)
    shapes = [*itertools.product([1, 2, 5, 16, 17], [1, 7, 16, 70], [0, 1, 33, 600])]
    for number, (m, n, k) in enumerate([*shapes, (1100, 130, 520), (70, 1100, 257)]):
        sizes = (m, k), (k, n), (m, n)
        (_, x), (_, y), (whole, result) = map(laid_out, *zip(*sizes), layouts, [dtype] * 3)
        adds, want = number % 2, whole.clone()
        want.as_strided(result.shape, result.stride()).copy_(x @ y + result * adds)
        matrices = (word for z in (x, y, result) for word in (z.data_ptr(), *z.stride()))
        end = ctypes.c_void_p(scratch.data_ptr() + 64 + PACKING_BYTES)
        multiply(struct.pack("4i9q3iq", m, n, k, adds, *matrices, 0, 0, 0, 0), end)
        assert torch.equal(whole, want), (m, n, k)
    assert not scratch[:64].any() and not scratch[-64:].any()


@pytest.mark.parametrize("shape", [(1, 900, 700), (700, 1100, 300), (40, 30, 5000)])
def test_a_product_of_many_tiles_has_its_epilogue_and_its_gradients(shape):
    def layer(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).tanh()

    m, n, k = shape
    leaves = [
        x.requires_grad_() for x in (torch.randn(m, k), torch.randn(n, k) / k, torch.randn(n))
    ]
    got, want = (
        (y := run(*leaves), *torch.autograd.grad(y.sum(), leaves))
        for run in (compiled(layer), layer)
    )
    assert_same(got, want, atol=1e-3)


@pytest.mark.parametrize("function", [torch.matmul, lambda x, y: (x @ y).mT.contiguous()])
def test_a_bare_gemm_sums_straight_into_its_result(function):
    x, y = torch.randn(3, 601, 300), torch.randn(3, 300, 531)
    (kernel,) = tw.explain(function, x, y, target="cpu").kernels
    assert ".result = {argument" in kernel.c_source and "tile0" not in kernel.c_source
    assert_same(compiled(function)(x, y), function(x, y), atol=1e-3)


def test_a_gemm_with_another_reader_keeps_its_tile():
    def function(x, y):
        return (z := x @ y), z.relu()

    x, y = torch.randn(70, 300), torch.randn(300, 50)
    assert ".result = {tile0" in tw.explain(function, x, y, target="cpu").kernels[0].c_source
    assert_same(compiled(function)(x, y), function(x, y), atol=1e-3)


def test_symbolic_sizes_bound_the_loops_so_that_no_operand_is_copied():
    def layer(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).relu()

    inputs = torch.randn(1000, 700), torch.randn(1500, 700), torch.randn(1500)
    source = tw.explain(layer, *inputs, target="cpu", dynamic=True).kernels[0].c_source
    assert ".left = {argument" in source and ".right = {argument" in source
    assert "SCATTER" not in source
    assert_same(compiled(layer, dynamic=True)(*inputs), layer(*inputs), atol=1e-3)
