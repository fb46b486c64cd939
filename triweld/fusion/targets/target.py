"""What the planner knows about a GPU or a CPU. Every hardware number is in this package.

The rates are round figures. They rank alternatives, and are not measurements.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """A *program* is one instance of a kernel's grid, as in Triton."""

    multiprocessors: int  # how many programs run at once: a GPU's SMs, or a CPU's threads
    cache_bytes: int  # of L2, over the whole chip
    bandwidth: float  # of memory, in bytes a second
    matrix_rate: float  # flops a second: a GPU's in 16 bits, a CPU's in fp32
    scalar_rate: float  # instructions a second, over all lanes
    fp64_share: float  # of the fp32 rate

    launch_seconds: ClassVar[float]
    program_start_seconds: ClassVar[float]
    saturating_programs: ClassVar[int]  # for each multiprocessor, to use all of the bandwidth
    balancing_programs: ClassVar[int] = 4  # for each one, so that an uneven end costs little
    cache_speedup: ClassVar[float] = 3.2  # of loads that hit L2, over those from memory
    tma_speedup: ClassVar[float] = 1.13  # of a GEMM's main loop, if it loads by TMA

    # Instructions for one element.
    hidden_instructions: ClassVar[int] = 8  # that a kernel issues while it waits for memory
    special_function_instructions: ClassVar[int] = 10  # division, exp and roots
    library_function_instructions: ClassVar[int] = 20  # other functions of floats
    random_instructions: ClassVar[int] = 100  # Philox

    # What one program can hold.
    longest_resident_row: ClassVar[int] = 8192  # elements, if it is loaded only once
    transpose_tile: ClassVar[int] = 64  # a square is contiguous whichever way a tensor lies
    shortest_tiled_axis: ClassVar[int] = 16
    widest_head: ClassVar[int] = 256  # the head dimension of attention
    attention_accumulator_columns: ClassVar[int] = 256
    row_statistic_columns: ClassVar[int] = 128  # of a GEMM tile that also reduces its rows
    most_tensors_in_a_launch: ClassVar[int] = 384  # CUDA's 4 kB of parameters hold 512 pointers

    # When splitting and horizontal fusion are worth estimating.
    coalesced_columns: ClassVar[int]  # the fewest that one program of a column reduction takes
    longest_unsplit_reduction: ClassVar[int] = 1 << 17  # elements for one program
    shortest_reduction_part: ClassVar[int] = 1 << 12
    fewest_rows_in_a_part: ClassVar[int] = 8  # of a column sum inside a row reduction
    shallowest_gemm_part: ClassVar[int] = 256
    full_gemm_tile: ClassVar[int] = 64 * 128  # one of these for each multiprocessor fills the chip
    small_kernel_launches: ClassVar[int]  # a kernel is small if it takes as long as so many

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def programs_to_fill(self) -> int:
        return self.saturating_programs * self.multiprocessors

    @abstractmethod
    def flop_rate(self, dtype: torch.dtype, tf32: bool) -> float:
        """For a GEMM with operands of `dtype`."""

    @abstractmethod
    def makespan(self, seconds: float, programs: int, largest_share: float) -> float:
        """The time of a grid whose work would take `seconds` if it were spread perfectly.

        `largest_share` is the part of that work that the largest program does.
        """
