"""Tile sizes, warps and pipeline depth, chosen from shapes and the target. Nothing is timed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from triweld.fusion.target import Target

LONGEST_ROW_IN_REGISTERS = 8192
FEWEST_ADJACENT_ROWS = 8  # in a column reduction; fewer would waste most of each memory access

# (rows, columns, depth, warps, stages), with the depth for 16-bit elements.
_TENSOR_CORE_TILES = (
    (128, 256, 64, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 64, 64, 4, 4),
    (128, 64, 64, 8, 4),
    (64, 128, 64, 4, 4),
    (64, 64, 64, 4, 5),
    (64, 32, 128, 4, 5),
    (32, 64, 64, 4, 5),
    (16, 64, 128, 4, 5),
    (16, 32, 128, 2, 5),
)
_SCALAR_CORE_TILES = (
    (128, 64, 32, 8, 3),
    (64, 64, 32, 4, 3),
    (32, 64, 64, 4, 3),
    (32, 32, 64, 4, 3),
    (16, 32, 64, 4, 3),
)


@dataclass(frozen=True)
class Tiles:
    blocks: Mapping[str, int]
    warps: int
    stages: int = 1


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


class Product(NamedTuple):
    """What a matmul kernel's tiles depend on. `extents["k"]` is the total over all its loops."""

    extents: Mapping[str, int]
    itemsize: int
    uses_tensor_cores: bool
    accumulators: int
    room: int  # the registers of a thread that its epilogue leaves for the accumulators
    is_aligned: bool  # otherwise loads go element by element, which takes a pointer for each
    columns: int | None  # of a tile, if the program depends on that


def matmul_tiles(product: Product, target: Target) -> Tiles:
    """The candidate with the least estimated time that fits the registers and shared memory."""
    extents, itemsize = product.extents, product.itemsize
    room = product.room if product.is_aligned and product.uses_tensor_cores else 32
    table = _TENSOR_CORE_TILES if product.uses_tensor_cores else _SCALAR_CORE_TILES
    candidates = []
    for rows, columns, depth, warps, stages in table:
        columns = product.columns or columns
        registers = rows * columns * product.accumulators * max(itemsize // 4, 1) // (32 * warps)
        depth = depth * 2 // itemsize if product.is_aligned else min(depth * 2 // itemsize, 32)
        depth = max(
            min(depth, power_of_two_above(extents["k"]) // 2), 16
        )  # one step cannot overlap
        loaded = rows + columns + max(rows, columns) * (product.accumulators - 1)
        stages = min(stages, target.shared_bytes // (loaded * depth * itemsize))
        tiles = Tiles({"m": rows, "n": columns, "k": depth}, warps, max(stages, 1))
        # Below 64 rows, Hopper falls back from `wgmma` to the older, slower instruction.
        is_needlessly_short = product.uses_tensor_cores and rows < 64 <= extents["m"]
        misfit = max(registers - room, 0), stages < 3, is_needlessly_short
        is_starved = _programs(tiles, extents) < target.multiprocessors * 3 / 4
        candidates.append((misfit, is_starved, _matmul_seconds(tiles, product, target), tiles))
    return min(candidates, key=lambda candidate: candidate[:3])[3]


def _programs(tiles: Tiles, extents: Mapping[str, int]) -> int:
    return extents["b"] * math.prod(-(-extents[name] // tiles.blocks[name]) for name in "mn")


def _matmul_seconds(tiles: Tiles, product: Product, target: Target) -> float:
    extents, itemsize = product.extents, product.itemsize
    rows, columns = tiles.blocks["m"], tiles.blocks["n"]
    rate = (
        target.matrix_rate * 2 / itemsize if product.uses_tensor_cores else target.scalar_rate * 2
    )
    waves = -(-_programs(tiles, extents) // target.multiprocessors)
    arithmetic = 2 * rows * columns * extents["k"] / rate
    # Tiles of the factors mostly come from L2, and their loads overlap the arithmetic in part.
    loads = (rows + columns) * extents["k"] * itemsize / (8 * target.bandwidth)
    stores = rows * columns * itemsize / target.bandwidth
    return waves * (arithmetic + loads + stores) * target.multiprocessors


def _shrunk_to_fill(block: int, extent: int, least: int, target: Target) -> int:
    while block > least and extent < 2 * target.multiprocessors * block:
        block //= 2
    return block


def _warps(elements: int, per_thread: int, most: int) -> int:
    return max(1, min(most, elements // (32 * per_thread)))
