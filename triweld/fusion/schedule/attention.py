"""The tiles of an attention kernel: the largest that its registers and shared memory can hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from triweld.fusion.attention.legality import Form
from triweld.fusion.schedule.config import Tiles, power_of_two_above
from triweld.fusion.schedule.specialisation import Setting
from triweld.fusion.targets.target import Cpu
from triweld.fusion.targets.time_model import work
from triweld.graph.ops.matmul import contracted_size
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import variables_of

# (rows, keys, warps). Each warp takes 16 whole rows, so that a softmax stays inside it.
_TENSOR_CORE_TILES = (
    (128, 128, 8),
    (128, 64, 8),
    (64, 64, 4),
    (128, 32, 8),
    (64, 32, 4),
    (128, 16, 8),
    (64, 16, 4),
)
_SCALAR_CORE_TILES = ((32, 32, 8), (32, 16, 8), (16, 16, 8))
FREE_REGISTERS = 173  # of a thread's 255. This and the weights below were found by compiling.
LONG_OP = 20  # instructions
SCRATCH_BYTES = 4096


class _Demand(NamedTuple):
    """What a kernel holds, in columns for each row or key unless it says otherwise."""

    totals: int
    resident: int  # the heads of the program's own rows
    streamed: int  # bytes for each key
    beside: int  # bytes loaded for each score
    tiles: float  # of scores, alive at once
    overhead: float  # registers


def attention_tiles(
    body: Program,
    form: Form,
    extents: Mapping[str, int],
    setting: Setting,
    is_aligned: bool,
    is_wide: bool,
) -> list[Tiles]:
    """`is_aligned` says that the heads that `j` walks can be loaded 16 bytes at a time."""
    nest, target = form.nest, setting.target
    itemsize, heads = _itemsize(form), _head_blocks(extents)
    demand = _demand(body, form, heads)
    pointers = 2 * demand.streamed / (16 if is_aligned else itemsize)  # words for each key
    may_use_tma = target.has_tma and is_aligned and not is_wide

    def rank(tiles: Tiles) -> tuple[float, bool, bool, bool]:
        rows, keys, threads = tiles.blocks["m"], tiles.blocks["j"], 32 * tiles.warps
        registers = rows * (demand.totals + keys * demand.tiles) * max(itemsize // 4, 1) / threads
        registers += demand.overhead + (not tiles.tma) * keys * pointers / threads
        is_starved = rows > 64 and extents["b"] * -(-extents["m"] // rows) < target.multiprocessors
        is_too_large = rows >= 2 * max(extents["m"], 64) or keys >= 2 * max(extents["j"], 32)
        return max(registers - FREE_REGISTERS, 0), tiles.stages < 2, is_too_large, is_starved

    found = []
    for plain in _that_fit(form, demand, heads, setting):
        has_boxes = may_use_tma and itemsize == 2 and not nest.has_one_tile
        found += [dataclasses.replace(plain, tma=True)] * has_boxes + [plain]
    return sorted(found, key=rank)


def has_tiles(body: Program, form: Form, setting: Setting) -> bool:
    """Whether any tiles fit the target. A CPU's all do."""
    heads = _head_blocks({name: setting.largest(n) for name, n in form.nest.extents.items()})
    is_cpu = isinstance(setting.target, Cpu)
    return is_cpu or any(_that_fit(form, _demand(body, form, heads), heads, setting))


def _that_fit(
    form: Form, demand: _Demand, heads: Mapping[str, int], setting: Setting
) -> list[Tiles]:
    """Each shape of tile that fits, with as many stages as shared memory has room for."""
    itemsize, has_one_tile, target = _itemsize(form), form.nest.has_one_tile, setting.target
    is_fast = itemsize == 2 or (itemsize == 4 and setting.tf32)
    found = []
    for rows, keys, warps in _TENSOR_CORE_TILES if is_fast else _SCALAR_CORE_TILES:
        own = rows * demand.resident * itemsize
        held = SCRATCH_BYTES + rows * keys * itemsize * (itemsize > 2) + own * (not has_one_tile)
        step = keys * (demand.streamed + rows * demand.beside) + own * has_one_tile
        stages = min((target.shared_bytes - held) // max(step, 1), 3)
        columns = demand.totals + keys * (len(form.inner) + 1) if is_fast else 0
        if stages > 0 and columns <= target.tensor_memory_columns:
            found.append(Tiles({"m": rows, "j": keys, **heads}, warps, stages))
    return found


def _itemsize(form: Form) -> int:
    return max(node.operands[0].dtype.itemsize for node in form.nest.products)


def _head_blocks(extents: Mapping[str, int]) -> dict[str, int]:
    return {name: max(power_of_two_above(extents[name]), 16) for name in "de" if name in extents}


def _demand(body: Program, form: Form, heads: Mapping[str, int]) -> _Demand:
    nest = form.nest
    loads = {(x, variables_of(place.at)) for x, places in form.loads.items() for place in places}
    resident = sum(heads[nest.head(contracted_size(node))] for node in form.inner)
    beside = sum(x.dtype.itemsize for x, loops in loads if loops >= {"m", "j"})
    long_ops = sum(work(node) // LONG_OP for node in body)
    return _Demand(
        totals=sum(heads.get(x, 0) for n in nest.totals for x in nest.places[n.result].loops or ()),
        resident=resident,
        streamed=sum(
            heads.get(name, 0) * x.dtype.itemsize
            for x, used in loads
            if "j" in used
            for name in used
        ),
        beside=beside,
        tiles=len(form.inner) + (1 if form.softmax else 0.5) + beside / 4 + long_ops / 2,
        overhead=resident / 64 + 4 * bool(body.symbols),
    )
