"""Kernels built for AArch64 and run under QEMU, one process for each launch."""

import ctypes
import struct
import subprocess

import torch

from triweld.runtime.cpu.launching import GEMM_LIBRARIES
from triweld.runtime.cpu.lowering import INCLUDE, lowered
from triweld.runtime.cpu.toolchain import FLAGS
from triweld.runtime.host import TritonHost
from triweld.runtime.loader import host_function

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# Its input is a count of programs, then each argument: a size, and so many bytes or else a number.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
Multiply multiply_f32, multiply_f64, multiply_i8;
i64 word(void) { i64 x; return fread(&x, 8, 1, stdin) ? x : -2; }
int main(void) {
    Call *call = calloc(1, 8192);
    i64 sizes[512], count = 0;
    *call = (Call){.multiply_f32 = multiply_f32, .multiply_f64 = multiply_f64, .programs = word()};
    call->multiply_i8 = multiply_i8;
    for (; (sizes[count] = word()) != -2; count++) {
        call->arguments[count] = sizes[count] < 0 ? word() : (i64)malloc(sizes[count]);
        if (sizes[count] > 0) fread((void *)call->arguments[count], sizes[count], 1, stdin);
    }
    char *scratch = (char *)aligned_alloc(64, PACKING_BYTES + SCRATCH_BYTES) + PACKING_BYTES;
    for (i32 program = 0; program < call->programs; program++)
        if (kernel(call, program, scratch)) return 1;
    for (i32 k = 0; k < count; k++)
        if (sizes[k] > 0) fwrite((void *)call->arguments[k], sizes[k], 1, stdout);
}
"""


def _build(source, file, *flags):
    options = [flag for flag in FLAGS if flag != "-shared"]
    command = [COMPILER, *options, "-I", INCLUDE, "-o", file, *flags, "-xc", "-", "-lm"]
    subprocess.run(command, input=source, text=True, check=True)
    return file


class Arm:
    def __init__(self, folder):
        self.folder, self.launches = folder, 0
        self.gemms = [
            _build(
                f"#define multiply multiply_{real}\n{GEMM_LIBRARIES[real][0]}",
                folder / f"gemm_{real}.o",
                "-c",
                "-ffp-contract=fast",
            )
            for real in ("f32", "f64", "i8")
        ]

    def load(self, plan):
        """In place of the interpreter."""
        kernels = {kernel.name: _Kernel(self, kernel) for kernel in plan.kernels}
        return host_function(plan, TritonHost(plan).source, torch.device("cpu"), **kernels)


class _Kernel:
    def __init__(self, arm, source):
        kernel, self.arm = lowered(source), arm
        flags = "-static", f"-DSCRATCH_BYTES={kernel.scratch_bytes}", *arm.gemms
        self.file = _build(kernel.source + DRIVER, arm.folder / source.name, *flags)

    def __getitem__(self, grid):
        return lambda *arguments, **blocks: self._run(*grid, arguments)

    def _run(self, programs, arguments):
        given, spans = [struct.pack("q", programs)], []
        for x in arguments:
            if isinstance(x, torch.Tensor):
                size = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
                given += [struct.pack("q", size), ctypes.string_at(x.data_ptr(), size)]
                spans.append((x.data_ptr(), given[-1]))
            else:
                given.append(struct.pack("2q", -1, x))
        memory = subprocess.check_output([EMULATOR, self.file], input=b"".join(given))
        for address, before in spans:
            after, memory = memory[: len(before)], memory[len(before) :]
            if after != before:
                ctypes.memmove(address, after, len(after))
        self.arm.launches += 1
