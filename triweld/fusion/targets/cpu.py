"""This machine's CPU. A thread runs one program at a time, so tiles are sized for its caches."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from triweld.fusion.targets.calibration import calibrated
from triweld.fusion.targets.target import Scalings, Target

_L1_SIZE, _L2_SIZE = 188, 191  # glibc's numbers for them in sysconf


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    vector_bytes: int
    l1_bytes: int  # of one core
    has_bf16_dot: bool = False  # an instruction for pairs of bf16, at twice the rate of fp32
    has_int8_dot: bool = False  # VNNI, for four int8, at four times that rate
    has_amx: bool = False  # tile registers for both
    page_rate: float = 40e9  # bytes a second, at which the system hands out fresh pages
    launch_seconds: float = 4e-6
    # Of the library's GEMM over Triweld's: in 16 bits, and in fp32 or fp64.
    library_speedups: tuple[float, float] = (1.0, 1.0)

    units, blas = "threads", "BLAS"
    sums_variances_in_fp64 = pools_buffers = True
    most_direct_terms = 64  # the sum is written out
    longest_unrolled_reduction = 9
    unrolls_shared_operands = False
    longest_window_run = 256
    longest_unsplit_reduction = 1 << 15
    smallest_donated_bytes = 256 << 10  # asking who holds a tensor takes a while
    fewest_tiled_rows = 16
    shuffled_periods = (2, 3, 4)
    pointwise_block = 1 << 14
    config_spread = 0.1
    ranking_instructions = 3
    library_sort_instructions, library_sort_launches = (60, 140), (5, 5)
    program_start_seconds = 3e-7
    saturating_programs = 1
    coalesced_columns = 4096  # the prefetcher works best on long runs of a row
    longest_scanned_mask = 1 << 18
    typical_gemm_tile = 256
    computed_operand_penalty = 1.1
    small_kernel_seconds = 4e-4  # all threads wait for each launch
    largest_early_bytes = 256 << 10  # more would leave the cache meanwhile
    memory_exposure = 0.6  # a thread seldom computes while it waits

    # In elements.
    smallest_block: ClassVar[int] = 4096  # fewer are done before another thread has woken
    pointwise_programs: ClassVar[int] = 32  # for each thread, as all wait for a kernel's last
    pixel_tile: ClassVar[tuple[int, int]] = (1024, 128)  # by channels, of a direct convolution
    longest_cached_row: ClassVar[int] = 1 << 16
    block_scalings: ClassVar[Scalings] = ((4,), (1 / 4,))
    tile_scalings: ClassVar[Scalings] = ((1 / 2, 1 / 2), (4, 1), (1 / 4, 1), (1, 4), (2, 2))
    row_scalings: ClassVar[Scalings] = ((4, 1), (1 / 4, 1), (1, 1 / 4), (1, 4), (16, 1))

    gemm_tile_rows: ClassVar[tuple[int, ...]] = (32, 64, 128, 256, 512)
    gemm_tile_columns: ClassVar[tuple[int, ...]] = (64, 128, 256, 512, 1024, 2048)
    converted_depth: ClassVar[int] = 256  # of operand tiles that are computed or widened first
    amx_speedup: ClassVar[int] = 4  # over those instructions; an estimate, at half of its peak
    products_in_flight: ClassVar[int] = 8  # two start in each cycle, and take four
    narrowest_group: ClassVar[int] = 32  # in channels, of a convolution that is worth a GEMM
    shortest_strip: ClassVar[int] = 4  # in pixels, that beats that GEMM
    pixels_to_lay_out: ClassVar[int] = 768  # that repay a copy of the weights for such strips
    most_depthwise_taps: ClassVar[int] = 25  # that are written out, where strips will not do
    few_gemm_rows: ClassVar[int] = 128  # with no more, such a tile is narrow and deep instead
    converted_elements: ClassVar[int] = 1 << 18  # and has so many
    # The vector instructions that it takes to load and pack one element of each operand.
    packing_instructions: ClassVar[tuple[float, float]] = (0.3, 0.5)
    reading_instructions: ClassVar[tuple[float, float]] = (0.05, 0.15)  # where nothing is packed
    unpacked_rows: ClassVar[int] = 16  # a GEMM of no more reads its operands where they lie
    # Rows and keys, with the default first. Small blocks let a causal mask skip more.
    attention_tiles: ClassVar[tuple[tuple[int, int], ...]] = (
        (128, 128),
        (64, 128),
        (64, 64),
        (256, 128),
        (128, 256),
        (256, 256),
        (32, 128),
    )

    @property
    def name(self) -> str:
        return "cpu"

    @property
    def lanes(self) -> int:
        """How many fp32 a vector holds."""
        return self.vector_bytes // 4

    @property
    def panel_bytes(self) -> int:
        """The width of the GEMM's block of registers."""
        return 256 if self.vector_bytes == 64 else 64

    @property
    def registers(self) -> int:
        """How many vectors a core holds."""
        return 32 if self.vector_bytes == 64 or platform.machine() == "aarch64" else 16

    def multiplies_in_words(self, dtype: torch.dtype) -> bool:
        return {torch.bfloat16: self.has_bf16_dot, torch.int8: self.has_int8_dot}.get(dtype, False)

    def flop_rate(self, dtype: torch.dtype, tf32: bool) -> float:
        if self.multiplies_in_words(dtype):
            speedup = self.amx_speedup if self.has_amx else 1
            return 4 // dtype.itemsize * speedup * self.matrix_rate
        return self.matrix_rate * (self.fp64_share if dtype == torch.float64 else 1)

    def library_speedup(self, dtype: torch.dtype, tf32: bool) -> float:
        return self.library_speedups[not self.uses_tensor_cores(dtype, tf32)]

    def memory_seconds(self, moved: float, fresh: float) -> float:
        return moved / self.bandwidth + fresh / self.page_rate

    def makespan(self, seconds: float, programs: int, largest_share: float) -> float:
        """Threads steal work, so all end together, except for the wait for the last program."""
        threads = self.multiprocessors
        longest = seconds * threads * largest_share
        is_even = programs % threads == 0 and largest_share * programs < 1.01
        wait = 0 if threads == 1 else longest * (0.1 if is_even else 0.5)
        return max(seconds + wait, longest)


def this_cpu() -> CpuTarget:
    """This machine as a target, with as many threads as torch now uses."""
    threads, features = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    vector_bytes = {"AVX512": 64, "AVX2": 32}.get(features, 16)
    flags = set(_described_as("flags").split())
    lane_rate = threads * vector_bytes / 4 * 2.5e9
    target = CpuTarget(
        multiprocessors=threads,
        cache_bytes=threads * max(os.sysconf(_L2_SIZE), 512 << 10),
        bandwidth=10e9 * min(threads, 8),
        matrix_rate=4 * lane_rate,
        scalar_rate=lane_rate,
        fp64_share=0.5,
        vector_bytes=vector_bytes,
        l1_bytes=max(os.sysconf(_L1_SIZE), 32 << 10),
        chip=_described_as("model name", "CPU part"),  # an ARM chip has only a part number
        has_bf16_dot=vector_bytes == 64 and bool({"avx512_bf16", "amx_bf16"} & flags),
        has_amx=vector_bytes == 64 and {"amx_bf16", "amx_int8"} <= flags,
        has_int8_dot={64: "avx512_vnni", 32: "avx_vnni"}.get(vector_bytes) in flags,
    )
    return calibrated(target)


@functools.cache
def _described_as(*keys: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (x.partition(":")[2] for x in lines if x.startswith(keys))
    return next(names, "").strip()
