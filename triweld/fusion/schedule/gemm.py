"""The forms that a matmul kernel can take, ranked by estimated time. Nothing is timed here."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from triweld.fusion.schedule.config import Tiles, power_of_two_above
from triweld.fusion.targets.target import Target

# (rows, columns, depth, warps, stages), with the depth for 16-bit elements.
_TENSOR_CORE_TILES = (
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 128, 64, 8, 5),
    (128, 64, 64, 4, 4),
    (128, 64, 64, 8, 4),
    (64, 128, 64, 4, 4),
    (64, 64, 64, 4, 5),
    (64, 32, 128, 4, 5),
    (32, 64, 64, 4, 5),
)
_SCALAR_CORE_TILES = (
    (128, 64, 32, 8, 3),
    (64, 64, 32, 4, 3),
    (32, 64, 64, 4, 3),
    (32, 32, 64, 4, 3),
    (16, 32, 64, 4, 3),
)
# A skinny product only streams its other factor. Narrow tiles spread that over the chip, and deep
# ones keep enough of it in flight.
_SKINNY_TILES = (
    (16, 128, 128, 4, 4),
    (16, 64, 128, 4, 5),
    (16, 32, 256, 2, 4),
    (16, 16, 256, 2, 4),
)
SKINNY_ROWS = 16
MOST_PROGRAMS = 2**31 - 1  # in a grid

CACHE_SPEEDUP = 3.2  # of a multiprocessor's loads, over its share of the memory's bandwidth
TMA_SPEEDUP = 1.13
FILL_SECONDS = 1e-6  # until a program's first loads arrive, or a descriptor is fetched
BARRIER_BYTES = 1024


class Product(NamedTuple):
    """What a matmul kernel's tiles depend on. `extents["k"]` is the total over all its loops."""

    extents: Mapping[str, int]
    itemsize: int
    uses_tensor_cores: bool
    accumulators: int = 1
    room: int = 128  # the registers of a thread that its epilogue leaves for the accumulators
    is_aligned: bool = True  # otherwise loads go one by one, which takes a pointer for each
    columns: int | None = None  # of a tile, if the program depends on that
    epilogue_bytes: int = 4  # loaded and stored, for each element of the product
    staged_bytes: int = 4  # how many of those are in shared memory at once
    epilogue_work: int = 0  # instructions for each element of the product
    has_windows: bool = False  # for all that its loops load
    is_plain: bool = False  # one loop, and an epilogue that treats each element alone
    operand_sums: int = 0
    stages: bool = False  # on a CPU, whether a factor has to be computed into memory first


def ranked_tiles(product: Product, target: Target) -> list[Tiles]:
    """Every form that fits shared memory. Those that may spill or starve the chip come last."""
    room = product.room if product.is_aligned and product.uses_tensor_cores else 32

    def rank(tiles: Tiles) -> tuple[int, bool, bool, bool, float]:
        rows, columns = tiles.blocks["m"], tiles.blocks["n"]
        words = rows * columns * product.accumulators * max(product.itemsize // 4, 1)
        spare = min(room * (1 + tiles.halves), 128) - words // (32 * tiles.warps)
        # Below 64 rows, Hopper falls back from `wgmma` to the older, slower instruction.
        is_needlessly_short = product.uses_tensor_cores and rows < 64 <= product.extents["m"]
        is_starved = tile_count(tiles, product) < target.multiprocessors * 3 / 4
        seconds = estimated_seconds(tiles, product, target)
        return max(-spare, 0), tiles.stages < 3, is_needlessly_short, is_starved, seconds

    return sorted({str(tiles): tiles for tiles in _forms(product, target)}.values(), key=rank)


def _forms(product: Product, target: Target) -> Iterator[Tiles]:
    extents, itemsize = product.extents, product.itemsize
    table = _TENSOR_CORE_TILES if product.uses_tensor_cores else _SCALAR_CORE_TILES
    is_skinny = product.uses_tensor_cores and extents["m"] <= SKINNY_ROWS
    for rows, columns, depth, warps, stages in _SKINNY_TILES if is_skinny else table:
        depth = depth * 2 // itemsize if product.is_aligned else min(depth * 2 // itemsize, 32)
        depth = max(min(depth, power_of_two_above(extents["k"]) // 2), 16)  # two steps overlap
        plain = Tiles({"m": rows, "n": product.columns or columns, "k": depth}, warps, stages)
        if _tensor_memory_columns(plain, product) > target.tensor_memory_columns:
            continue
        allowed = (
            product.has_windows and rows >= 64,
            # With two accumulators in a flattened loop, ptxas makes each `wgmma` wait for the last.
            product.is_plain
            and product.accumulators == 1
            and tile_count(plain, product) > target.multiprocessors,
            product.is_plain and plain.blocks["n"] >= 128 and rows >= 128,
        )
        for tma, persistent, halves in itertools.product(*({False, may} for may in allowed)):
            persistent |= tile_count(plain, product) > MOST_PROGRAMS
            tiles = Tiles(plain.blocks, warps, stages, tma, persistent, halves)
            while tiles.stages > 1 and _shared_bytes(tiles, product, target) > target.shared_bytes:
                tiles = dataclasses.replace(tiles, stages=tiles.stages - 1)
            if _shared_bytes(tiles, product, target) <= target.shared_bytes:
                yield tiles


def _tensor_memory_columns(tiles: Tiles, product: Product) -> int:
    """An operand's sums are one more accumulator, at most 32 columns wide."""
    rows, columns = tiles.blocks["m"], tiles.blocks["n"]
    sums = 32 * -(-max(rows, columns) // 128) * product.operand_sums
    return (
        product.accumulators * columns * -(-rows // 128) + sums if product.uses_tensor_cores else 0
    )


def tile_count(tiles: Tiles, product: Product) -> int:
    extents = product.extents
    return extents["b"] * math.prod(-(-extents[name] // tiles.blocks[name]) for name in "mn")


def _loaded(tiles: Tiles, product: Product) -> int:
    """The bytes that a tile reads for each step along the contracted axis."""
    rows, columns = tiles.blocks["m"], tiles.blocks["n"]
    return (rows + columns + max(rows, columns) * (product.accumulators - 1)) * product.itemsize


def _shared_bytes(tiles: Tiles, product: Product, target: Target) -> int:
    """A persistent program stores one tile while it loads for the next, so it needs both."""
    loads = _loaded(tiles, product) * tiles.blocks["k"] * tiles.stages
    is_halved = tiles.halves and target.capability < 100  # Blackwell stages both halves at once
    stores = tiles.blocks["m"] * tiles.blocks["n"] * product.staged_bytes // (1 + is_halved)
    if not (tiles.persistent or tiles.tma):
        return loads
    return BARRIER_BYTES + (loads + stores if tiles.persistent else max(loads, stores))


def estimated_seconds(tiles: Tiles, product: Product, target: Target) -> float:
    extents, chip = product.extents, target.multiprocessors
    rows, columns, depth = tiles.blocks["m"], tiles.blocks["n"], extents["k"]
    rate = (
        target.matrix_rate / product.itemsize if product.uses_tensor_cores else target.scalar_rate
    )
    arithmetic = rows * columns * depth * product.accumulators / rate * chip
    loads = _loaded(tiles, product) * depth / (CACHE_SPEEDUP * target.bandwidth) * chip
    loop = max(arithmetic, loads) + min(arithmetic, loads) / (2 * tiles.stages)
    loop /= TMA_SPEEDUP if tiles.tma else 1
    stores = rows * columns * product.epilogue_bytes / target.bandwidth * chip
    work = rows * columns * product.epilogue_work / target.scalar_rate * chip
    # A persistent program loads for its next tile as it stores. Two programs on a multiprocessor
    # hide each other's arithmetic too.
    if tiles.persistent:
        ends = 0.6 * stores + work
    elif 2 * _shared_bytes(tiles, product, target) <= target.shared_bytes:
        ends = (stores + work) / 2
    else:
        ends = stores + work + FILL_SECONDS
    ends *= 1.05 if tiles.halves else 1
    waves = -(-tile_count(tiles, product) // chip)
    factors = extents["b"] * (extents["m"] + extents["n"]) * depth * product.itemsize
    busy = waves * (loop + ends)
    # The factors come from memory once, however well the chip is filled.
    floor = factors / target.bandwidth
    return FILL_SECONDS * (1 + tiles.tma) + max(busy, floor) + min(busy, floor) / 10
