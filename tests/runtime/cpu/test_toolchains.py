"""The same kernels from both compilers, for each width of vector, and under AddressSanitizer."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import triweld as tw
from tests.runtime.cpu import emulated_arm
from tests.runtime.cpu.programs import PROGRAMS, check
from triweld.runtime.cpu.building import FLAGS
from triweld.runtime.cpu.launching import GEMM_LIBRARIES
from triweld.runtime.cpu.lowering import INCLUDE
from triweld.runtime.cpu.toolchain import Toolchain

IS_X86 = platform.machine() == "x86_64"
HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} is not installed")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("chip", ["native", "x86-64-v3", "x86-64"])
@pytest.mark.sampled(3)
def test_every_kind_of_kernel_is_right(compiler, chip, monkeypatch):
    require(compiler)
    if not {"native": True, "x86-64-v3": HAS_AVX2, "x86-64": IS_X86}[chip]:
        pytest.skip(f"this CPU does not run {chip}")
    monkeypatch.setenv("CC", f"{compiler} -march={chip}")
    for function in PROGRAMS:
        check(function)


DELICATE = """
x: f32[19]; y: f32[19]; z: f64[19]
reordered = subtract(add(x, y), y); fused = subtract(multiply(x, x), y)
return not_equal(x, x), reordered, fused, divide(x, 3), add(x, 0.0), multiply(z, 0.1)
"""


def assert_exact_arithmetic():
    """Each result would change under one of the liberties that a compiler can take."""
    x = torch.tensor([torch.nan, torch.inf, -0.0, 1e-40, 1 + 2**-12, *range(5, 19)])
    y, program = (x * x).nan_to_num(0, 0) * 2 ** (x > 9).mul(20), tw.parse(DELICATE)
    inputs = x, y, x.double()
    want = [each.nan_to_num().view(torch.uint8) for each in tw.evaluate(program, *inputs)]
    for got, bits in zip(tw.compile(program)(*inputs), want, strict=True):
        assert torch.equal(got.nan_to_num().view(torch.uint8), bits)


def assert_subnormals_are_kept():
    assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) != 0


def script(folder, line):
    (file := folder / "wrapper").write_text(f"#!/bin/sh\nexec {line}\n")
    file.chmod(0o755)
    return str(file)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "flags",
    [
        "-Ofast -ffast-math -ffp-contract=fast",
        "-ffinite-math-only -freciprocal-math -fno-signed-zeros -fsingle-precision-constant",
        "-mfpmath=387 -std=c89 -funsigned-char -fpack-struct -Xlinker -O1",
    ],
)
@pytest.mark.sampled(3)
def test_flags_in_the_environment_change_no_result(compiler, flags, monkeypatch):
    require(compiler)
    monkeypatch.setenv("CC", f"{compiler} {flags}")
    monkeypatch.setenv("CFLAGS", flags)
    assert_exact_arithmetic()
    assert_subnormals_are_kept()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_flags_that_a_script_puts_first_are_undone(compiler, tmp_path, monkeypatch):
    require(compiler)
    monkeypatch.setenv("CC", script(tmp_path, f'{compiler} -Ofast -ffast-math "$@"'))
    assert_exact_arithmetic()
    assert_subnormals_are_kept()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only", "-fno-signed-zeros"])
@pytest.mark.sampled(2)
def test_a_script_that_has_the_last_word_is_refused(compiler, flag, tmp_path, monkeypatch):
    require(compiler)
    monkeypatch.setenv("CC", script(tmp_path, f'{compiler} "$@" {flag}'))
    with pytest.raises(tw.TriweldError, match="inexact arithmetic"):
        assert_exact_arithmetic()


def test_loading_a_library_does_not_make_the_thread_flush_subnormals():
    require("gcc")
    Toolchain((shutil.which("gcc"),), "").library("int nothing;", ["-ffast-math"])
    assert_subnormals_are_kept()


def test_every_kind_of_kernel_is_right_with_neon(tmp_path, monkeypatch):
    require(emulated_arm.COMPILER, emulated_arm.EMULATOR)
    arm = emulated_arm.Arm(tmp_path)
    monkeypatch.setattr("triweld.compiler.engines.interpreted", arm.load)
    for function in PROGRAMS:
        check(function, engine="interpreter", target="cpu", gpu_tiles=True)
    assert arm.launches >= len(PROGRAMS)


def sanitized(*arguments):
    require("gcc")
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    others = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True).strip()
    # The sanitizer aborts if it has to free a thread's signal stack that another library has set.
    options = "detect_leaks=0:use_sigaltstack=0"
    settings = {"CC": "gcc -fsanitize=address -O1", "ASAN_OPTIONS": options}
    environment = os.environ | settings | {"LD_PRELOAD": f"{library} {others}"}
    root = Path(__file__).parents[3]
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)


def test_no_kernel_strays_under_address_sanitizer():
    done = sanitized("-m", "tests.runtime.cpu.programs")
    assert f"{len(PROGRAMS)} programs agree" in done.stdout, done.stderr


def test_address_sanitizer_would_notice_one_element_too_many():
    done = sanitized(
        "-c",
        "import torch, triweld as tw\n"
        "b, x = tw.NetBuilder(), torch.ones(37)\n"
        "run = tw.compile(b.build(b.create_input('float32', (37,)) + 1))\n"
        "x.untyped_storage().resize_(36 * 4)\n"
        "run(x)",
    )
    assert "heap-buffer-overflow" in done.stderr


@pytest.mark.parametrize(("real", "chip"), [("f32", "haswell"), ("i8", "cascadelake")])
def test_gcc_keeps_a_gemm_s_sums_in_registers(real, chip):
    require("gcc", "x86_64-linux-gnu-gcc")
    command = ["gcc", *FLAGS, f"-march={chip}", "-I", INCLUDE, "-S", "-o", "-", "-xc", "-"]
    code = subprocess.check_output(command, input=GEMM_LIBRARIES[real][0], text=True)
    blocks = re.findall(r"^block_6_\w+:(.*?)\.cfi_endproc", code, re.M | re.S)
    spills = [x for x in "".join(blocks).splitlines() if re.search(r"\(%r[sb]p", x) and "mm" in x]
    assert blocks and not [x for x in spills if re.search("[yz]mm", x)]
