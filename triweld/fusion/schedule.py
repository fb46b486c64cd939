"""A group's schedule: its tiles, and whatever else codegen needs in order only to print."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from triweld.fusion.analysis import Analysis, analyse
from triweld.fusion.cost import CostModel, work
from triweld.fusion.layout import strides_of
from triweld.fusion.target import Target
from triweld.fusion.tiles import Tiles, matmul_tiles, pointwise_tiles, reduction_tiles
from triweld.graph.indexing import Shape, offset_of
from triweld.graph.nodes import Value
from triweld.graph.program import Program
from triweld.graph.sizes import Size, interval, substitute, variables_of

# The interpreter's time goes by programs far more than by elements.
INTERPRETER_BLOCKS = {"x": 1 << 16, "r": 1 << 14, "m": 128, "n": 1024, "k": 256}
MOST_WORK_BESIDE_THE_LARGEST_TILE = 12
LARGEST_NARROW_INDEX = 2**31 - 1 - 2 * max(INTERPRETER_BLOCKS.values())


@dataclass(frozen=True)
class Setting:
    """What one variant of a program's kernels may assume. Each symbol lies in its range.

    The upper end of a range is a multiple of 16 only if the symbol is.
    """

    target: Target
    ranges: Mapping[str, tuple[int, int]]
    tf32: bool = False
    large_tiles: bool = False

    def largest(self, size: Size) -> int:
        return interval(size, self.ranges)[1]

    @property
    def costs(self) -> CostModel:
        hints = {name: high for name, (_, high) in self.ranges.items()}
        return CostModel(self.target, hints)


@dataclass(frozen=True)
class Schedule:
    body: Program
    analysis: Analysis
    strides: Mapping[Value, Shape]  # of the inputs and outputs
    tiles: Tiles
    masked: frozenset[str]  # loops whose last tile may be ragged
    is_looped: bool  # a row takes several tiles
    is_wide: bool  # offsets need 64 bits
    tf32: bool


def schedule(body: Program, input_strides: Mapping[Value, Shape], setting: Setting) -> Schedule:
    strides = {value: strides_of(value, input_strides) for value in (*body.inputs, *body.outputs)}
    costs = setting.costs
    found = analyse(body, lambda value: costs.memory_order(strides[value]))
    nest = found.nest
    extents = {name: setting.largest(extent) for name, extent in nest.extents.items()}
    steps = _Steps(found, strides, costs)
    if nest.product is not None:
        dtype = nest.product.operands[0].dtype
        is_light = steps.full_size_tensors() == 1 and not nest.operand_sums
        is_light &= sum(map(work, body)) <= MOST_WORK_BESIDE_THE_LARGEST_TILE
        uses_tensor_cores = dtype.itemsize == 2 or (dtype == torch.float32 and setting.tf32)
        tiles = matmul_tiles(
            extents, dtype.itemsize, uses_tensor_cores, is_light, steps.is_aligned(), setting.target
        )
    elif nest.kind == "reduction":
        along_rows = steps.bytes_adjacent_along("r") >= steps.bytes_adjacent_along("x")
        tiles = reduction_tiles(extents["x"], extents["r"], along_rows, setting.target)
    else:
        tiles = pointwise_tiles(extents["x"], steps.full_size_tensors(), setting.target)
    masked = frozenset(
        name
        for name, block in tiles.blocks.items()
        if not isinstance(extent := nest.extents[name], int) or extent % block or not extent
    )
    is_looped = extents.get("r", 0) > tiles.blocks.get("r", 0)
    if setting.large_tiles:
        tiles = _enlarged(tiles, extents, masked)
    spans = [offset_of(tuple(n - 1 for n in value.shape), strides[value]) for value in strides]
    counts = [value.type.numel for node in body for value in (*node.operands, *node.results)]
    is_wide = max(map(setting.largest, {*spans, *counts})) > LARGEST_NARROW_INDEX
    return Schedule(body, found, strides, tiles, masked, is_looped, is_wide, setting.tf32)


def _enlarged(tiles: Tiles, extents: Mapping[str, int], masked: frozenset[str]) -> Tiles:
    """Larger blocks under which the same source is still right."""
    blocks = dict(tiles.blocks)
    for name in reversed(blocks):
        limit = INTERPRETER_BLOCKS[name] // (blocks.get("r", 1) if name == "x" else 1)
        while blocks[name] < min(limit, extents[name]):
            if name not in masked and extents[name] % (2 * blocks[name]):
                break
            blocks[name] *= 2
    return dataclasses.replace(tiles, blocks=blocks)


class _Steps:
    """How a kernel's loads and stores move through memory as its loops advance."""

    def __init__(self, found: Analysis, strides: Mapping[Value, Shape], costs: CostModel) -> None:
        self.nest, self.costs = found.nest, costs
        loads = [(value, place) for value, places in found.loads.items() for place in places]
        self.offsets = [
            (value, offset_of(place.at, strides[value]))
            for value, place in (*found.stores.items(), *loads)
            if len(place.at) == value.rank and not value.weak
        ]

    def full_size_tensors(self) -> int:
        """Those that take a whole tile of registers; a matmul's factors do not."""
        loops = self.nest.everywhere - {"b"}
        names = [offset.variables for _, offset in self.offsets if not isinstance(offset, int)]
        return sum(loops <= used and "k" not in used for used in names)

    def bytes_adjacent_along(self, loop: str) -> int:
        adjacent = (value for value, offset in self.offsets if self._step(offset, loop) == 1)
        return sum(map(self.costs.bytes, adjacent))

    def is_aligned(self) -> bool:
        """Whether a matmul can move 16 bytes at a time."""
        for value, offset in self.offsets:
            steps = {loop: self._step(offset, loop) for loop in self.nest.extents}
            if sum(step != 0 for step in steps.values()) < 2:
                continue
            runs = [self.nest.extents[loop] for loop, step in steps.items() if step == 1]
            amounts = [*map(self.costs.guess, runs), *(n for n in steps.values() if n != 1)]
            if not runs or any(amount * value.dtype.itemsize % 16 for amount in amounts):
                return False
        return True

    def _step(self, offset: Size, loop: str) -> int:
        """How far the offset moves from the loop's first iteration to its second."""
        start = dict.fromkeys(variables_of([offset]), 0)
        return self.costs.guess(substitute(offset, start | {loop: 1}) - substitute(offset, start))
