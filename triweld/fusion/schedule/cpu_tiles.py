"""Tiles for a CPU. A program is one thread's turn, so a tile is sized for a core's caches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from triweld.fusion.schedule.config import Tiles, power_of_two_above
from triweld.fusion.schedule.gemm import Product
from triweld.fusion.targets.target import Cpu

LARGEST_BLOCK = 1 << 16
LARGEST_TILE = 1 << 20  # elements; Triton takes no more
FEWEST_ELEMENTS = 4096  # in a program; fewer are done before another thread has woken
PROGRAMS_FOR_A_THREAD = 4  # so that one that falls behind can be helped
SMALLEST_FACTOR = 16  # along each axis of a product
STAGED_DEPTH = 256  # of factors that are computed, and so have to wait in the cache
# In the time of one multiply-add of a vector: to fetch and pack an element of each factor.
LEFT_COST, RIGHT_COST = 0.6, 1.0
PROGRAM_SECONDS = 3e-7


def pointwise_tiles(numel: int, cpu: Cpu) -> Tiles:
    return _tiles(
        x=_shared_out(numel, LARGEST_BLOCK // 4, FEWEST_ELEMENTS, cpu, PROGRAMS_FOR_A_THREAD)
    )


def matrix_tiles(columns: int | None) -> Tiles:
    return _tiles(m=64, n=columns or 64)


def reduction_tiles(rows: int, length: int, along_rows: bool, cpu: Cpu) -> Tiles:
    """A tile of whole rows stays in the first cache from one pass over it to the next."""
    columns = power_of_two_above(length)
    if along_rows:
        columns = columns if columns <= LARGEST_BLOCK else FEWEST_ELEMENTS
        return _tiles(x=_rows_in_the_first_cache(rows, columns, cpu), r=columns)
    # The hardware streams long stretches of a row best, so each thread takes one.
    block = _shared_out(
        rows, FEWEST_ELEMENTS, max(FEWEST_ELEMENTS // columns, 4 * cpu.lanes), cpu, 1
    )
    looped = max(FEWEST_ELEMENTS // block, 1)
    return _tiles(x=block, r=columns if block * columns <= LARGEST_TILE else looped)


def row_and_column_tiles(length: int, part_size: int, cpu: Cpu) -> Tiles:
    columns = power_of_two_above(length)
    return _tiles(x=_rows_in_the_first_cache(part_size, 2 * columns, cpu), r=columns)


def product_tiles(product: Product, cpu: Cpu) -> list[Tiles]:
    """Best first, by estimate."""
    rows, columns, depth = (
        max(power_of_two_above(product.extents[name]), SMALLEST_FACTOR) for name in "mnk"
    )
    room = cpu.shared_bytes // max(product.itemsize, 4) // product.accumulators
    heights = {min(rows, 1 << n) for n in range(5, 10)}
    widths = {product.columns or min(columns, 1 << n) for n in range(6, 12)}
    found = [
        _tiles(
            m=m, n=n, k=min(depth, STAGED_DEPTH if product.stages else LARGEST_TILE // max(m, n))
        )
        for m, n in itertools.product(sorted(heights), sorted(widths))
        if min(m, product.extents["m"]) * min(n, product.extents["n"]) <= max(room, 4096)
    ]
    return sorted(found, key=lambda tiles: estimated_seconds(tiles, product, cpu))


def estimated_seconds(tiles: Tiles, product: Product, cpu: Cpu) -> float:
    """All the tiles shared out evenly, and then the wait for the thread that ends last."""
    extents, threads = product.extents, cpu.multiprocessors
    rows, columns = extents["m"], extents["n"]
    down, across = (max(math.ceil(extents[x] / tiles.blocks[x]), 1) for x in "mn")
    packing = LEFT_COST * rows * across + RIGHT_COST * columns * down
    sums = rows * columns + packing * cpu.lanes * (1 + product.stages)
    count = max(extents["b"], 1) * down * across
    total = (
        extents["b"] * extents["k"] * product.accumulators * sums * 2 / cpu.matrix_rate * threads
    )
    largest = math.prod(min(tiles.blocks[x] / max(extents[x], 1), 1) for x in "mn")
    longest = total * largest / max(extents["b"], 1)
    is_even = count % threads == 0 and largest * down * across < 1.01
    wait = 0 if threads == 1 else longest * (0.1 if is_even else 0.5)
    return max((total + count * PROGRAM_SECONDS) / threads + wait, longest)


def attention_tiles(extents: Mapping[str, int], cpu: Cpu) -> list[Tiles]:
    """The first is the default. Small blocks let a causal mask rule out more."""
    sizes = {name: max(power_of_two_above(size), SMALLEST_FACTOR) for name, size in extents.items()}
    heads = {name: sizes[name] for name in "de" if name in sizes}
    shapes = [(128, 128), (64, 128), (64, 64), (256, 128), (128, 256), (256, 256), (32, 128)]
    clipped = dict.fromkeys((min(m, sizes["m"]), min(j, sizes["j"])) for m, j in shapes)
    found = [_tiles(m=m, j=j, **heads) for m, j in clipped]

    def starves(tiles: Tiles) -> bool:
        return extents["b"] * math.ceil(extents["m"] / tiles.blocks["m"]) < cpu.multiprocessors

    return sorted(found, key=starves)


def _rows_in_the_first_cache(rows: int, columns: int, cpu: Cpu) -> int:
    most = max(power_of_two_above(cpu.first_cache_bytes // 16) // columns, 1)
    return min(most, power_of_two_above(rows))


def _shared_out(extent: int, block: int, least: int, cpu: Cpu, each: int) -> int:
    """Halve the block until there are so many programs for each thread."""
    while block > least and extent < each * cpu.multiprocessors * block:
        block //= 2
    return min(block, power_of_two_above(extent))


def _tiles(**blocks: int) -> Tiles:
    return Tiles(blocks, warps=0)
