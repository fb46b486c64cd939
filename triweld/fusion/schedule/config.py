"""Tile sizes, warps and pipeline depth, chosen from shapes and the target. Nothing is timed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from triweld.fusion.targets.target import Target

LONGEST_ROW_IN_REGISTERS = 8192
FEWEST_ADJACENT_ROWS = 8  # in a column reduction; fewer would waste most of each memory access


@dataclass(frozen=True)
class Tiles:
    """The last three are for kernels with products, and change their source."""

    blocks: Mapping[str, int]
    warps: int  # none on a CPU
    stages: int = 1
    tma: bool = False  # whatever has a window goes through it
    persistent: bool = False  # one program for each multiprocessor walks over the tiles
    halves: bool = False  # the epilogue takes half of the columns at a time

    @property
    def elements_per_thread(self) -> float:
        """Of a tile over the first two loops, as far as an epilogue holds it at once."""
        rows, columns, *_ = self.blocks.values()
        return rows * columns / (32 * self.warps * (1 + self.halves))

    def __str__(self) -> str:
        forms = {"TMA": self.tma, "persistent": self.persistent, "split stores": self.halves}
        sizes = "x".join(map(str, self.blocks.values()))
        chosen = [name for name, is_on in forms.items() if is_on]
        on_a_gpu = [f"{self.warps} warps", f"{self.stages} stages"] if self.warps else []
        return ", ".join([sizes, *on_a_gpu, *chosen])


def power_of_two_above(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def pointwise_tiles(numel: int, tensors: int, target: Target) -> Tiles:
    """Eight elements a thread fill a 16-byte access; fewer if the chip or the registers ask."""
    block = _shrunk_to_fill(1024 if tensors <= 8 else 512, numel, 128, target)
    return Tiles({"x": min(block, max(power_of_two_above(numel), 32))}, _warps(block, 4, most=4))


def matrix_tiles(columns: int | None) -> Tiles:
    """For a kernel with no product. A square is contiguous whichever way a tensor lies."""
    columns = columns or 64
    return Tiles({"m": max(4096 // columns, 1), "n": columns}, warps=8)


def reduction_tiles(rows: int, length: int, along_rows: bool, folds: int, target: Target) -> Tiles:
    """`along_rows` says that a row's elements are adjacent in memory, rather than the rows."""
    columns = power_of_two_above(length)
    if along_rows:
        columns = columns if columns <= LONGEST_ROW_IN_REGISTERS else 4096
        block = _shrunk_to_fill(max(2048 // columns, 1), rows, 1, target)
    else:
        block = _shrunk_to_fill(max(2048 // columns, 64), rows, FEWEST_ADJACENT_ROWS, target)
    block = min(block, power_of_two_above(rows))
    columns = columns if along_rows else min(columns, 4096 // block)
    warps = _warps(block * columns, 16, most=16)
    if columns < length:  # each fold then keeps a tile of running totals
        columns = max(columns // power_of_two_above(-(-folds // 3)), 1)
    return Tiles({"x": block, "r": columns}, warps)


def row_and_column_tiles(length: int, part_size: int) -> Tiles:
    """A program walks its part's rows, and holds a running sum for each column."""
    columns = power_of_two_above(length)
    block = min(max(1024 // columns, 1), part_size)
    return Tiles({"x": block, "r": columns}, _warps(block * columns, 8, most=16))


def _shrunk_to_fill(block: int, extent: int, least: int, target: Target) -> int:
    while block > least and extent < 2 * target.multiprocessors * block:
        block //= 2
    return block


def _warps(elements: int, per_thread: int, most: int) -> int:
    return max(1, min(most, elements // (32 * per_thread)))
