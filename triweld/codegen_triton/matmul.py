"""The loop nest of a matmul kernel. Its factors and its epilogue both come from the emitter."""

from __future__ import annotations

import torch

from triweld.codegen_triton.body import Emitter
from triweld.codegen_triton.loops import program_id, store_all
from triweld.codegen_triton.terms import Term, bare, constant, convert, triton_type
from triweld.codegen_triton.writer import Writer, loops_of
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import matmul_reads
from triweld.graph.ops.views import view_base
from triweld.graph.sizes import variable
from triweld.graph.types import widened

GROUP_ROWS = 8  # tiles that run together share rows and columns, which then stay in L2
ONES_WIDTH = 16  # the narrowest tile that a tensor core takes
_FACTOR_LOOPS = (("m", "k_left"), ("n", "k_right"))
_IN_LOOP = frozenset(["k_left"])


def emit_matmul(emitter: Emitter) -> None:
    writer, schedule = emitter.writer, emitter.writer.schedule
    nest = schedule.analysis.nest
    node = nest.product
    assert node is not None
    dtype = node.operands[0].dtype
    wide = widened(dtype)
    precision = "tf32" if schedule.tf32 else "ieee"
    _pick_tile(writer)
    writer.write(f"product = tl.zeros([M_BLOCK, N_BLOCK], {triton_type(wide)})")
    sides = sorted(set(nest.operand_sums.values()))
    if sides:
        writer.write(f"ones = tl.broadcast_to({constant(1, dtype).code}, [K_BLOCK, {ONES_WIDTH}])")
    for side in sides:
        writer.write(
            f"sums{side} = tl.zeros([{'MN'[side]}_BLOCK, {ONES_WIDTH}], {triton_type(wide)})"
        )
    with writer.loop("k"):
        left, right = (_factor(emitter, node, side) for side in (0, 1))
        writer.write(_dot("product", left.code, right.code, dtype, precision), _IN_LOOP)
        for side in sides:
            # A product with ones sums on the tensor cores, where `tl.sum` would stall the loop.
            tile = (left.code, f"tl.trans({right.code})")[side]
            exact = "tf32x3" if schedule.tf32 else "ieee"
            writer.write(_dot(f"sums{side}", tile, "ones", dtype, exact), _IN_LOOP)
    product = Term("product", wide, frozenset("mn"))
    if node.attrs["alpha"] != 1:
        scale = bare(constant(node.attrs["alpha"], wide))
        product = writer.assign(f"product * {scale}", wide, product.loops)
    emitter.settled[node.result] = convert(product, node.result.dtype)
    for summed, side in nest.operand_sums.items():
        code = f"tl.sum(sums{side} * {1 / ONES_WIDTH}, 1){('[:, None]', '[None, :]')[side]}"
        total = writer.assign(code, wide, frozenset("mn"[side]))
        emitter.settled[summed.result] = convert(total, summed.result.dtype)
    store_all(emitter, schedule.body.outputs, lambda value: _first_tile_only(writer, value))


def _pick_tile(writer: Writer) -> None:
    extents = writer.extents
    writer.write(f"tile = {program_id(writer)}")
    for name in "mn":
        block = f"{name.upper()}_BLOCK"
        count = f"({writer.index(extents[name]).code} + {block} - 1) // {block}"
        may_be_empty = writer.schedule.analysis.nest.operand_sums and not isinstance(
            extents[name], int
        )
        writer.write(f"tiles_{name} = {f'tl.maximum({count}, 1)' if may_be_empty else count}")
    if extents["b"] != 1:
        writer.write("b = tile // (tiles_m * tiles_n)")
        writer.write("tile = tile % (tiles_m * tiles_n)")
    writer.write(f"first_m = tile // ({GROUP_ROWS} * tiles_n) * {GROUP_ROWS}")
    writer.write(f"height = tl.minimum(tiles_m - first_m, {GROUP_ROWS})")
    writer.write("in_group = tile - first_m * tiles_n")
    writer.write("tile_m = first_m + in_group % height")
    writer.write("tile_n = in_group // height")
    writer.start_variable("m", "tile_m * M_BLOCK")
    writer.start_variable("n", "tile_n * N_BLOCK")


def _factor(emitter: Emitter, node: Node, side: int) -> Term:
    """A full tile of one factor, zero beyond the end of the contracted axis."""
    writer, (_, k) = emitter.writer, _FACTOR_LOOPS[side]
    at = writer.schedule.analysis.nest.places[node.result].at
    read = matmul_reads(node, at, variable(k, writer.extents["k"]))[side]
    term = emitter.value(read.value, read.at)
    is_zeroed_by_load = view_base(read.value).node is None and k in term.loops
    for mask in [] if is_zeroed_by_load else writer.loop_masks([k]):
        code = f"tl.where({mask.code}, {term.code}, {constant(0, term.dtype).code})"
        term = writer.assign(code, term.dtype, loops_of([mask, term]))
    return writer.spread(term, frozenset(_FACTOR_LOOPS[side]))


def _dot(total: str, left: str, right: str, dtype: torch.dtype, precision: str) -> str:
    options = {
        torch.float32: f', input_precision="{precision}"',
        torch.float64: ", out_dtype=tl.float64",
    }
    return f"{total} = tl.dot({left}, {right}, {total}{options.get(dtype, '')})"


def _first_tile_only(writer: Writer, value: Value) -> list[Term]:
    """Every tile of a row or column has the same operand sums; the first stores them."""
    loops = writer.schedule.analysis.stores[value].loops or ()
    return [Term(f"(tile_{name} == 0)", torch.bool) for name in "mn" if name not in loops]
