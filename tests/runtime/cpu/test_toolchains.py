"""The same kernels from both compilers, for each width of vector, and under AddressSanitizer."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.runtime.cpu import emulated_arm
from tests.runtime.cpu.programs import PROGRAMS, check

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


def test_every_kind_of_kernel_is_right_with_neon(tmp_path, monkeypatch):
    require(emulated_arm.COMPILER, emulated_arm.EMULATOR)
    arm = emulated_arm.Arm(tmp_path)
    monkeypatch.setattr("triweld.runtime.variants.interpreted", arm.load)
    for function in PROGRAMS:
        check(function, engine="interpreter", target="cpu", gpu_tiles=True)
    assert arm.launches >= len(PROGRAMS)


def sanitized(*arguments):
    require("gcc")
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    others = subprocess.check_output(["gcc", "-print-file-name=libstdc++.so.6"], text=True).strip()
    settings = {"CC": "gcc -fsanitize=address -O1", "ASAN_OPTIONS": "detect_leaks=0"}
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
