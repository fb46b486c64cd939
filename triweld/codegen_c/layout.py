"""The axis along which each nest is vectorised, and how each stored tile lies in scratch memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from triweld.codegen_c.ir import WRITES, Axes, Node, is_one_vector, walk
from triweld.codegen_c.prefetch import plan_prefetches
from triweld.codegen_c.routines import Routines
from triweld.codegen_c.steps import Step, destination, reads_of
from triweld.codegen_c.storage import Storage

LINE = 64  # bytes
# Rough cycles, to compare axes: for a vector, for reducing its lanes, and for one scattered lane.
VECTOR_COST, REDUCTION_COST, LANE_COST = 6, 10, 1.5
TYPICAL_LANES = 8


@dataclass(frozen=True)
class Tile:
    name: str
    start: int  # bytes into the scratch memory
    strides: tuple[int, ...]


class Layout:
    def __init__(self, steps: list[Step], storage: Storage) -> None:
        self.storage, self.routines = storage, Routines()
        self.vector_axis: dict[Step, int] = {}
        self.tiles: dict[Node, Tile] = {}  # those that are read from memory at all
        self.size = 0  # bytes
        self.prefetches = plan_prefetches(steps, storage)
        by_rows = *storage.indirect, *storage.panels  # such a GEMM cannot be mirrored
        self._inner_axis = dict.fromkeys(map(storage.owner, by_rows), 1)
        everything = list(walk(steps))
        nests = [step for step in everything if step.roots]
        # Variables of one vector are locals of the C function, so that they stay in registers.
        variables = (x for x in storage.stored if x.kind in ("carried", "copy") and x.type == "f32")
        has_dot = any(step.node.kind == "dot" for step in everything)
        self.registers = {x for x in variables if is_one_vector(x.shape) and not has_dot}
        # Nests that touch the tensors choose first, and the tiles follow them.
        for nest in sorted(nests, key=lambda nest: not any(self._scattered(nest))):
            self._choose_axis(nest)
        touched: set[Node | int] = set()
        for step in everything:
            if step.node.kind in ("for", "if", "else"):
                touched |= {storage.owner(x) for x, _ in storage.reads_to_compute(step.node)}
            else:
                touched |= {access.memory for access in step.accesses} - step.filled
        for node in storage.facts:  # in the kernel's order, so that its text is always the same
            if node in touched and node in storage.stored:
                self._place(node)

    def is_in_registers(self, nest: Step) -> bool:
        """Whether a nest is one vector, with a variable among its tiles."""
        tiles = (tile for tile, _ in self._tiles_of(nest))
        return is_one_vector(nest.shape) and not self.registers.isdisjoint(tiles)

    def _choose_axis(self, nest: Step) -> None:
        scattered = self._scattered(nest)
        reduced = [root.attribute.axis for root in nest.roots if root.kind == "reduce"]
        scanned = [root.attribute.axis for root in nest.roots if root.kind == "scan"]

        def cost(axis: int) -> float:
            length = nest.shape[axis]
            loop = VECTOR_COST / min(length, TYPICAL_LANES)
            return (
                loop + REDUCTION_COST * reduced.count(axis) / length + LANE_COST * scattered[axis]
            )

        choices = scanned or range(len(nest.shape))[::-1]
        if self.is_in_registers(nest):
            choices = choices[:1]
        chosen = self.vector_axis[nest] = min(choices, key=cost, default=0)
        for tile, axes in self._tiles_of(nest):
            if chosen in axes:
                self._inner_axis.setdefault(tile, axes.index(chosen))

    def _scattered(self, nest: Step) -> list[int]:
        """For each axis, how many accesses would not be to neighbouring elements."""
        walked = nest.strided * 2  # a tile is nearer than a tensor
        for tile, axes in self._tiles_of(nest):
            inner = self._inner_axis.get(tile)
            if inner is not None and tile.shape[inner] > 1:
                walked += [x for k, x in enumerate(axes) if k != inner and x is not None]
        return [walked.count(axis) * (size > 1) for axis, size in enumerate(nest.shape)]

    def _tiles_of(self, nest: Step) -> Iterator[tuple[Node, Axes]]:
        for root in nest.roots:
            for leaf, axes in reads_of(root, self.storage):
                if leaf in self.storage.stored:
                    yield self.storage.owner(leaf), axes
            if root.kind not in (*WRITES, "assert", "reduce"):
                yield destination(root, self.storage), root.axes

    def _place(self, node: Node) -> None:
        itemsize = 8 if node.type.endswith("64") else 4
        inner = self._inner_axis.get(node, len(node.shape) - 1)
        strides, span = [0] * len(node.shape), 1
        for axis in sorted(range(len(node.shape)), key=lambda axis: (axis != inner, -axis)):
            strides[axis] = span
            span *= node.shape[axis]
            # Rows a large power of two apart would all compete for the same sets of the cache.
            span += LINE // itemsize * (span * itemsize % 1024 == 0)
        self.tiles[node] = Tile(f"tile{len(self.tiles)}", self.size, tuple(strides))
        self.size += math.ceil(span * itemsize / LINE) * LINE
