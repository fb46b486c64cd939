"""What the tests share. Everything runs on CUDA where there is one."""

import dataclasses

import torch
import triton

import triweld as tw
from triweld.codegen_triton.host.single_launch import SingleLaunch
from triweld.compiler.choosing.kernels import first_that_fits
from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.runtime.cuda.binary import compile_kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# (rtol, atol): a few units in the last place, for values near 1.
TOLERANCES = {
    torch.float64: (1e-10, 1e-10),
    torch.float32: (2e-5, 2e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}


def sample(*shape, dtype=torch.float32, grad=False):
    """Random values of any dtype, on the test device."""
    if dtype.is_floating_point:
        return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 100)}.get(dtype, (-100, 100))
    return torch.randint(low, high, shape).to(DEVICE, dtype)


def assert_same(got, want, **options):
    """Equal in structure, dtype and shape, and close in value. A NaN matches only a NaN."""
    if isinstance(want, list | tuple):
        assert len(got) == len(want)
        for one, other in zip(got, want):
            assert_same(one, other, **options)
        return
    rtol, atol = TOLERANCES.get(getattr(want, "dtype", None), (0, 0))
    torch.testing.assert_close(
        got, want, **{"rtol": rtol, "atol": atol, "equal_nan": True} | options
    )


def compiled(function, dynamic=False, fullgraph=True, **options):
    """`torch.compile` from a clean slate. A fallback is an error unless the options allow it."""
    torch.compiler.reset()
    options = {"fallback": "error"} | options
    return torch.compile(
        function, backend="triweld", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def assert_fits_the_gpu(report, may_replace=False):
    """Every kernel compiles for the report's target, with no spills and within shared memory.

    With `may_replace`, that is asked of the config that a run takes where the planned one spills.
    """
    assert report.kernels
    for kernel in {(k.name, str(k.config)): k for k in report.kernels}.values():
        binary, launch = kernel.compile(), kernel._launch
        if may_replace and not binary.fits(report.target):
            config = first_that_fits(launch, binary)
            binary = compile_kernel(SingleLaunch(launch).launch_with(config).source)
        assert binary.spill_bytes == 0, kernel.name
        assert binary.shared_bytes <= report.target.shared_bytes, kernel.name


def on_triton(version):
    return triton.__version__.startswith(f"{version}.")


def assert_round_trips(program):
    assert str(tw.parse(str(program))) == str(program)


def small_chip(capability=90):
    """Two slow multiprocessors, on which small programs get the configs of large ones."""
    rates = {"bandwidth": 3e10, "matrix_rate": 8e12, "scalar_rate": 3e11}
    return dataclasses.replace(DEFAULT_TARGET, capability=capability, multiprocessors=2, **rates)
