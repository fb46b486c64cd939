"""A group's schedule: its tiles, and whatever else codegen needs in order only to print."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from triweld.fusion.analysis import Analysis, analyse
from triweld.fusion.cost import CostModel, work
from triweld.fusion.layout import strides_of
from triweld.fusion.nest import Nest
from triweld.fusion.target import Target
from triweld.fusion.tiles import (
    Product,
    Tiles,
    matmul_tiles,
    pointwise_tiles,
    reduction_tiles,
    row_and_column_tiles,
    transposing_tiles,
)
from triweld.graph.indexing import Shape, offset_of, picked
from triweld.graph.nodes import Value
from triweld.graph.ops.creation import random
from triweld.graph.ops.matmul import contracted_size
from triweld.graph.program import Program
from triweld.graph.sizes import Size, interval, product, substitute, variables_of

# The interpreter's time goes by programs far more than by elements.
INTERPRETER_BLOCKS = {"x": 1 << 16, "r": 1 << 14, "m": 128, "n": 1024, "k": 256}
MOST_WORK_BESIDE_THE_LARGEST_TILE = 12
SHORTEST_TILED_AXIS = 16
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
    steps = _best_walk(body, strides, setting.costs)
    found, nest = steps.found, steps.nest
    extents = {name: setting.largest(extent) for name, extent in nest.extents.items()}
    tiles = _tiles(body, steps, extents, setting)
    lengths = {name: [extent] for name, extent in nest.extents.items()}
    lengths["k"] = list(map(contracted_size, nest.products))
    steps_of = (
        {**tiles.blocks, "x": nest.part_size} if nest.part_size and "x" in extents else tiles.blocks
    )
    masked = frozenset(
        name
        for name, step in steps_of.items()
        if any(not isinstance(n, int) or n % step or not n for n in lengths[name])
    )
    is_looped = extents.get("r", 0) > tiles.blocks.get("r", 0)
    if setting.large_tiles:
        tiles = _enlarged(
            tiles,
            nest,
            {name: list(map(setting.largest, lengths[name])) for name in lengths},
            masked,
        )
    spans = [offset_of(tuple(n - 1 for n in value.shape), strides[value]) for value in strides]
    counts = [value.type.numel for node in body for value in (*node.operands, *node.results)]
    is_wide = max(map(setting.largest, {*spans, *counts})) > LARGEST_NARROW_INDEX
    return Schedule(body, found, strides, tiles, masked, is_looped, is_wide, setting.tf32)


def _best_walk(body: Program, strides: Mapping[Value, Shape], costs: CostModel) -> _Steps:
    """A pointwise kernel walks in the order of its output, or in tiles if it reads across that."""
    steps = _Steps(analyse(body, lambda value: costs.memory_order(strides[value])), strides, costs)
    last = body.outputs[-1]
    if (
        steps.nest.kind != "pointwise"
        or not steps.bytes_strided()
        or {v.shape for v in body.outputs} != {last.shape}
    ):
        return steps
    *outer, inner = costs.memory_order(strides[last])
    walks = [steps]
    for axis in outer:
        if min(costs.guess(last.shape[k]) for k in (axis, inner)) >= SHORTEST_TILED_AXIS:
            order = (*(k for k in outer if k != axis), axis, inner)
            *batch, rows, columns = picked(last.shape, order)
            nest = Nest("pointwise", b=product(batch), m=rows, n=columns)
            walks.append(_Steps(analyse(body, lambda _, order=order: order, nest), strides, costs))  # type: ignore[misc]
    return min(walks, key=_Steps.bytes_strided)


def _tiles(body: Program, steps: _Steps, extents: Mapping[str, int], setting: Setting) -> Tiles:
    nest, target = steps.nest, setting.target
    if nest.products:
        dtype = nest.products[0].operands[0].dtype
        depth = sum(setting.largest(contracted_size(node)) for node in nest.products)
        described = Product(
            extents={**extents, "k": depth // (1 + len(nest.partners))},
            itemsize=dtype.itemsize,
            uses_tensor_cores=dtype.itemsize == 2 or (dtype == torch.float32 and setting.tf32),
            accumulators=1 + len(nest.partners),
            room=_room_for_accumulators(body, steps),
            is_aligned=steps.is_aligned(in_loop=True),
            columns=nest.part_size,
        )
        return matmul_tiles(described, target)
    if "m" in extents:
        return (
            Tiles({"m": 32, "n": nest.part_size}, warps=8)
            if nest.part_size
            else transposing_tiles()
        )
    if nest.part_size:
        return row_and_column_tiles(extents["r"], nest.part_size)
    if nest.kind == "reduction":
        along_rows = steps.bytes_adjacent_along("r") >= steps.bytes_adjacent_along("x")
        return reduction_tiles(extents["x"], extents["r"], along_rows, len(nest.fold_reads), target)
    return pointwise_tiles(extents["x"], steps.full_size_tensors(), target)


def _room_for_accumulators(body: Program, steps: _Steps) -> int:
    """An epilogue's loads, stores and temporaries each take as many registers as a product."""
    nest, total_work = steps.nest, sum(map(work, body))
    if any(node.op is random for node in body):
        return 32
    is_light = steps.full_size_tensors() == 1 and total_work <= MOST_WORK_BESIDE_THE_LARGEST_TILE
    is_simple = is_light and not nest.operand_sums and not nest.part_size
    return 128 if (is_simple or nest.partners) and steps.is_aligned(in_loop=False) else 64


def _enlarged(
    tiles: Tiles, nest: Nest, lengths: Mapping[str, list[int]], masked: frozenset[str]
) -> Tiles:
    """Larger blocks under which the same source is still right."""
    blocks = dict(tiles.blocks)
    for name in reversed(blocks):
        limit = INTERPRETER_BLOCKS[name] // (blocks.get("r", 1) if name == "x" else 1)
        limit = nest.part_size if nest.part_size and name in "xn" else limit
        while blocks[name] < min(limit, max(lengths[name])):
            if name not in masked and any(length % (2 * blocks[name]) for length in lengths[name]):
                break
            blocks[name] *= 2
    return dataclasses.replace(tiles, blocks=blocks)


class _Steps:
    """How a kernel's loads and stores move through memory as its loops advance."""

    def __init__(self, found: Analysis, strides: Mapping[Value, Shape], costs: CostModel) -> None:
        self.found, self.nest, self.costs = found, found.nest, costs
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

    def bytes_strided(self) -> int:
        """Of the tensors whose elements no inner loop visits side by side."""
        inner = self.nest.everywhere - {"b"}
        steps = (
            (value, {abs(self._step(offset, loop)) for loop in inner})
            for value, offset in self.offsets
        )
        return sum(
            self.costs.bytes(value) for value, found in steps if 1 not in found and found != {0}
        )

    def is_aligned(self, in_loop: bool) -> bool:
        """Whether a matmul can move 16 bytes at a time, in its loop or in its epilogue."""
        for value, offset in self.offsets:
            steps = {loop: self._step(offset, loop) for loop in self.nest.extents}
            if sum(step != 0 for step in steps.values()) < 2 or (steps["k"] != 0) != in_loop:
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
