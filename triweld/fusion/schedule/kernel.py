"""A group's schedule: its tiles, and whatever else codegen needs in order only to print."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from triweld.fusion.loops.nest import Nest
from triweld.fusion.loops.spec import Analysis
from triweld.fusion.memory.layout import strides_of
from triweld.fusion.schedule import cpu_tiles
from triweld.fusion.schedule.attention import attention_tiles
from triweld.fusion.schedule.coalescing import Accesses, best_accesses
from triweld.fusion.schedule.config import (
    Tiles,
    matrix_tiles,
    pointwise_tiles,
    reduction_tiles,
    row_and_column_tiles,
)
from triweld.fusion.schedule.gemm import Product, ranked_tiles
from triweld.fusion.schedule.specialisation import Setting
from triweld.fusion.schedule.tma import window_of
from triweld.fusion.targets.target import Cpu, Target
from triweld.fusion.targets.time_model import work
from triweld.graph.nodes import Value
from triweld.graph.ops.matmul import contracted_size
from triweld.graph.ops.views import view_base
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Expr, Size, atoms_of
from triweld.graph.symbolic.indexing import Shape, offset_of

# The interpreter's time goes by programs far more than by elements.
INTERPRETER_BLOCKS = {"x": 1 << 16, "r": 1 << 14, "m": 128, "n": 1024, "k": 256, "j": 256}
# Where epilogues begin to spill on sm_90, found by compiling them.
LIGHT_WORK, MODERATE_WORK, HEAVY_WORK = 12, 33, 70
LARGEST_NARROW_INDEX = 2**31 - 1 - 2 * max(INTERPRETER_BLOCKS.values())


@dataclass(frozen=True)
class Schedule:
    body: Program
    analysis: Analysis
    strides: Mapping[Value, Shape]  # of the inputs and outputs
    setting: Setting
    tiles: Tiles
    candidates: Sequence[Tiles]  # best first, by estimate
    masked: frozenset[str]  # loops whose last tile may be ragged
    is_looped: bool  # a row takes several tiles
    is_wide: bool  # offsets need 64 bits


def schedule(
    body: Program,
    input_strides: Mapping[Value, Shape],
    setting: Setting,
    is_aligned: bool = True,
    tiles: Tiles | None = None,
) -> Schedule:
    """`is_aligned` says that every tensor starts on 16 bytes. `tiles` is one of the candidates."""
    strides = {value: strides_of(value, input_strides) for value in (*body.inputs, *body.outputs)}
    accesses = best_accesses(body, strides, setting.costs)
    found, nest = accesses.found, accesses.nest
    extents = {name: setting.largest(extent) for name, extent in nest.extents.items()}
    is_wide = _is_wide(body, accesses, strides, setting)
    target = setting.target
    if found.form is not None and isinstance(target, Cpu):
        candidates = cpu_tiles.attention_tiles(extents, target)
    elif found.form is not None:
        is_aligned = is_aligned and _have_windows(accesses.factor_offsets("j", "de"), setting)
        candidates = attention_tiles(body, found.form, extents, setting, is_aligned, is_wide)
    elif nest.products:
        product = _product(body, accesses, extents, setting, is_aligned, is_wide)
        if isinstance(target, Cpu):
            candidates = cpu_tiles.product_tiles(product, target)
        else:
            candidates = ranked_tiles(product, target)
    elif isinstance(target, Cpu):
        candidates = [_cpu_tiles(accesses, extents, target)]
    else:
        candidates = [_tiles(accesses, extents, target)]
    tiles = tiles or candidates[0]
    if setting.plain_accesses:
        tiles = dataclasses.replace(tiles, tma=False, halves=False)
    masked = frozenset(name for name in tiles.blocks if _is_ragged(nest, name, tiles))
    is_looped = extents.get("r", 0) > tiles.blocks.get("r", 0)
    if setting.large_tiles:
        tiles = _enlarged(tiles, nest, masked, setting)
    return Schedule(body, found, strides, setting, tiles, candidates, masked, is_looped, is_wide)


def _is_wide(
    body: Program, accesses: Accesses, strides: Mapping[Value, Shape], setting: Setting
) -> bool:
    spans = [offset_of(tuple(n - 1 for n in value.shape), strides[value]) for value in strides]
    if (form := accesses.found.form) is None:
        counts = [value.type.numel for node in body for value in (*node.operands, *node.results)]
    else:  # it has many scores, but seldom counts them
        counts = [part for index in form.indices for part in _with_its_parts(index)]
    # A slice of at most one element may have any step, which is still a number in the source.
    steps = [node.attrs.get("step", 0) for node in body]
    steps += [
        abs(n) for _, at in accesses.offsets if isinstance(at, Expr) for n in at.terms.values()
    ]
    return max(map(setting.largest, {*spans, *counts, *steps})) > LARGEST_NARROW_INDEX


def _with_its_parts(index: Size) -> list[Size]:
    return [
        index,
        *(x for atom in atoms_of(index) for arg in atom.args for x in _with_its_parts(arg)),
    ]


def _lengths(nest: Nest, loop: str) -> list[Size]:
    """Each product has a `k` loop of its own."""
    return list(map(contracted_size, nest.products)) if loop == "k" else [nest.extents[loop]]


def _is_ragged(nest: Nest, loop: str, tiles: Tiles) -> bool:
    step = nest.part_size if nest.part_size and loop == "x" else tiles.blocks[loop]
    return any(not isinstance(n, int) or n == 0 or n % step for n in _lengths(nest, loop))


def _product(
    body: Program,
    accesses: Accesses,
    extents: Mapping[str, int],
    setting: Setting,
    is_aligned: bool,
    is_wide: bool,
) -> Product:
    nest, dtype = accesses.nest, accesses.nest.products[0].operands[0].dtype
    depth = sum(setting.largest(contracted_size(node)) for node in nest.products)
    may_use_tma = setting.target.has_tma and dtype.itemsize == 2 and is_aligned and not is_wide
    loops = len(nest.products) - len(nest.partners)
    stored = [x.dtype for x in accesses.full_size_tensors() if x in accesses.found.stores]
    loaded = [x.dtype for x in accesses.full_size_tensors() if x not in accesses.found.stores]
    factors = [x for node in nest.products for x in node.operands[:2]]
    return Product(
        extents={**extents, "k": depth // (1 + len(nest.partners))},
        itemsize=dtype.itemsize,
        uses_tensor_cores=dtype.itemsize == 2 or (dtype == torch.float32 and setting.tf32),
        accumulators=1 + len(nest.partners),
        room=_room_for_accumulators(body, accesses),
        is_aligned=is_aligned and accesses.is_aligned(in_loop=True),
        columns=nest.part_size,
        epilogue_bytes=sum(each.itemsize for each in stored + loaded),
        staged_bytes=sum(each.itemsize for each in (*set(stored), *set(loaded))),
        epilogue_work=sum(map(work, body)),
        has_windows=may_use_tma and _have_windows(accesses.factor_offsets("k", "mn"), setting),
        is_plain=loops == 1 and not (nest.operand_sums or nest.part_size or is_wide),
        operand_sums=len(set(nest.operand_sums.values())),
        stages=dtype.itemsize < 4 or any(view_base(x).node is not None for x in factors),
    )


def _have_windows(offsets: Sequence[tuple[Value, Size]], setting: Setting) -> bool:
    return all(window_of(offset, value.dtype.itemsize, setting) for value, offset in offsets)


def _tiles(accesses: Accesses, extents: Mapping[str, int], target: Target) -> Tiles:
    nest = accesses.nest
    if "m" in extents:
        return matrix_tiles(nest.part_size)
    if nest.part_size:
        return row_and_column_tiles(extents["r"], nest.part_size)
    if nest.kind == "reduction":
        along_rows = _is_along_rows(accesses)
        return reduction_tiles(extents["x"], extents["r"], along_rows, len(nest.fold_reads), target)
    return pointwise_tiles(extents["x"], len(accesses.full_size_tensors()), target)


def _cpu_tiles(accesses: Accesses, extents: Mapping[str, int], cpu: Cpu) -> Tiles:
    nest = accesses.nest
    if "m" in extents:
        return cpu_tiles.matrix_tiles(nest.part_size)
    if nest.part_size:
        return cpu_tiles.row_and_column_tiles(extents["r"], nest.part_size, cpu)
    if nest.kind == "reduction":
        return cpu_tiles.reduction_tiles(extents["x"], extents["r"], _is_along_rows(accesses), cpu)
    return cpu_tiles.pointwise_tiles(extents["x"], cpu)


def _is_along_rows(accesses: Accesses) -> bool:
    return accesses.bytes_adjacent_along("r") >= accesses.bytes_adjacent_along("x")


def _room_for_accumulators(body: Program, accesses: Accesses) -> int:
    """An epilogue's loads, stores and temporaries each take as many registers as a product."""
    nest, total_work = accesses.nest, sum(map(work, body))
    is_lean = (
        len(accesses.full_size_tensors()) == 1 and not nest.operand_sums and not nest.part_size
    )
    is_light = total_work <= (MODERATE_WORK if nest.partners else LIGHT_WORK)
    if is_light and (is_lean or nest.partners) and accesses.is_aligned(in_loop=False):
        return 128
    return 64 if total_work <= HEAVY_WORK else 32


def _enlarged(tiles: Tiles, nest: Nest, masked: frozenset[str], setting: Setting) -> Tiles:
    """Larger blocks under which the same source is still right."""
    blocks = dict(tiles.blocks)
    for name in reversed(blocks):
        lengths = list(map(setting.largest, _lengths(nest, name)))
        limit = INTERPRETER_BLOCKS.get(name, 1) // (blocks.get("r", 1) if name == "x" else 1)
        limit = nest.part_size if nest.part_size and name in "xn" else limit
        while blocks[name] < min(limit, max(lengths)):
            if name not in masked and any(length % (2 * blocks[name]) for length in lengths):
                break
            blocks[name] *= 2
    return dataclasses.replace(tiles, blocks=blocks)
