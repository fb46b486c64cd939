"""The path that CUDA tensors take, as far as it goes with no GPU.

Triton's own JIT binds, specialises and compiles each launch for sm_90. Only the driver is fake: it
records what would be launched.
"""

import types

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import triweld as tw
from triweld.runtime import executable


@pytest.fixture
def launches(monkeypatch):
    recorded = []

    def launcher(source, metadata):
        return lambda *call: recorded.append((metadata, call[:3], call[9:]))

    utils = types.SimpleNamespace(
        load_binary=lambda *_: (None, 0, 0, 0, 1024),
        get_device_properties=lambda device: {"max_shared_mem": 232448},
    )
    driver = types.SimpleNamespace(
        get_current_device=lambda: "fake",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=utils,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(executable, "InterpretedKernel", lambda kernel: kernel)
    return recorded


def test_a_matmul_gets_its_grid_tensors_and_options(launches):
    b = tw.NetBuilder()
    x, w = torch.empty(1024, 256).half(), torch.empty(256, 2048).half()
    program = b.build(b.gelu(b.create_input(x.dtype, x.shape) @ b.create_input(w.dtype, w.shape)))
    y = tw.compile(program, gpu_tiles=True)(x, w)
    (planned,), ((metadata, grid, arguments),) = (
        tw.explain(program, target="sm_90").kernels,
        launches,
    )
    assert grid == (planned.programs, 1, 1)
    assert [tensor.data_ptr() for tensor in arguments[:3]] == [t.data_ptr() for t in (x, w, y)]
    assert (metadata.num_warps, metadata.num_stages) == tuple(planned.config.values())[-2:]
    assert not metadata.enable_fp_fusion
    assert metadata.shared == planned.compile().shared_bytes


@pytest.mark.parametrize("size", [1, 48])
def test_sizes_that_triton_specialises_still_compile(launches, size):
    b = tw.NetBuilder()
    x, ids = b.create_input("float32", ("n", "m")), b.create_input("int64", ("n",))
    rows = b.concat([b.gather(x, ids), x[:1]]) * x.shape[0]
    outputs = [b.softmax(rows), x.T @ x, b.reduce_sum(x, 0), b.scatter_add(x, x, ids)]
    run = tw.compile(b.build(outputs), gpu_tiles=True)
    run(torch.empty(size, size), torch.zeros(size, dtype=torch.long))
    assert len(launches) == tw.explain(run).launches
    assert sum(metadata.debug for metadata, _, _ in launches) == 2


def test_numbers_are_passed_in_full(launches):
    program = tw.parse("x: f64[8]; rate: number[f64[()]]; return multiply(x, rate)")
    for rate in (0.1, 0.0):
        tw.compile(program, gpu_tiles=True)(torch.empty(8, dtype=torch.float64), rate)
    bits = torch.tensor([0.1, 0.0], dtype=torch.float64).view(torch.int64)
    assert [arguments[1] for _, _, arguments in launches] == bits.tolist()
