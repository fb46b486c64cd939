"""The loop nest of a kernel over the tiles of a matrix: matmuls, and reads across a transpose.

Factors and epilogues alike come from the emitter.
"""

from __future__ import annotations

import torch

from triweld.codegen_triton.emit.dots import dot, factor_tile
from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.reducer import Folds
from triweld.codegen_triton.emit.terms import Term, bare, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import Writer, indented
from triweld.codegen_triton.kernels.reduction import store_all
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.matmul import contracted_size, matmul, matmul_reads
from triweld.graph.ops.parts import Partial
from triweld.graph.symbolic.expressions import variable
from triweld.graph.types import widened

GROUP_ROWS = 8  # tiles that run together share rows and columns, which then stay in L2
ONES_WIDTH = 16  # the narrowest tile that a tensor core takes
TILE = frozenset("mn")
_FACTOR_LOOPS = (("m", "k_left"), ("n", "k_right"))
_IN_LOOP = frozenset(["k_left"])


def emit_tiled(emitter: Emitter) -> None:
    writer = emitter.writer
    _count_tiles(writer)
    first = len(writer.lines)
    if not writer.schedule.tiles.persistent:
        _emit_tile(emitter, writer.program_id)
        return
    index_type = triton_type(writer.index_dtype)
    _emit_tile(emitter, f"tl.cast(visit, {index_type})")
    count = f"tl.cast(tiles_m, {index_type}) * tiles_n * ({writer.index(writer.extents['b']).code})"
    # Flattened with the loop over k, so that the next tile's loads overlap this one's epilogue.
    visits = f"tl.range({writer.program_id}, {count}, tl.num_programs(0), flatten=True)"
    writer.lines[first:] = [f"for visit in {visits}:", *indented(writer.lines[first:])]


def _emit_tile(emitter: Emitter, number: str) -> None:
    writer, body = emitter.writer, emitter.writer.schedule.body
    nest, folds = writer.schedule.analysis.nest, Folds(emitter, "m", "n")
    _pick_tile(writer, number)
    for node in body:
        if node.op is matmul and node not in nest.partners.values():
            _multiply(emitter, [node, *filter(None, [nest.partners.get(node)])])
    for node in body:
        if isinstance(node.op, Partial):
            folds.finish(node, folds.operand(node))
    if writer.schedule.tiles.halves:
        _store_in_halves(emitter)
    else:
        store_all(emitter, body.outputs, lambda value: _first_tile_only(writer, value))


def _store_in_halves(emitter: Emitter) -> None:
    """The epilogue then needs half the registers, and its stores half the shared memory."""
    writer, halves = emitter.writer, {}
    for value, whole in emitter.settled.items():
        halves[value] = [whole._replace(code=writer.namer.numbered("half")) for _ in range(2)]
        paired = f"tl.permute(tl.reshape({whole.code}, [M_BLOCK, 2, N_BLOCK // 2]), [0, 2, 1])"
        writer.write(f"{', '.join(half.code for half in halves[value])} = tl.split({paired})")
    writer.halved = frozenset("n")
    for side, skipped in enumerate(("", " + N_BLOCK // 2")):
        writer.start_variable("n", f"tile_n * N_BLOCK{skipped}")
        emitter.settled = {value: pair[side] for value, pair in halves.items()}
        store_all(emitter, writer.schedule.body.outputs)


def _multiply(emitter: Emitter, nodes: list[Node]) -> None:
    """One walk over the contracted axis, for products that share a factor."""
    writer, first = emitter.writer, nodes[0]
    nest, dtype = writer.schedule.analysis.nest, first.operands[0].dtype
    sums = nest.operand_sums if first is nest.products[0] else {}
    totals = [_start_product(emitter, node) for node in nodes]
    sides, wide = sorted(set(sums.values())), triton_type(widened(dtype))
    if sides:
        writer.write(f"ones = tl.broadcast_to({constant(1, dtype).code}, [K_BLOCK, {ONES_WIDTH}])")
    for side in sides:
        writer.write(f"sums{side} = tl.zeros([{'MN'[side]}_BLOCK, {ONES_WIDTH}], {wide})")
    writer.extents["k"] = contracted_size(first)
    with writer.loop("k"):
        factors = [[_factor(emitter, node, side).code for side in (0, 1)] for node in nodes]
        for total, (left, right) in zip(totals, factors):
            writer.write(f"{total.code} = {dot(writer, left, right, total.code, dtype)}", _IN_LOOP)
        for side in sides:
            # A product with ones sums on the tensor cores, where `tl.sum` would stall the loop.
            tile = (factors[0][0], f"tl.trans({factors[0][1]})")[side]
            code = dot(writer, tile, "ones", f"sums{side}", dtype, "tf32x3")
            writer.write(f"sums{side} = {code}", _IN_LOOP)
    for node, total in zip(nodes, totals):
        if node.attrs["alpha"] != 1:
            scale = bare(constant(node.attrs["alpha"], total.dtype))
            total = writer.assign(f"{total.code} * {scale}", total.dtype, TILE)
        emitter.settled[node.result] = convert(total, node.result.dtype)
    for summed, side in sums.items():
        code = f"tl.sum(sums{side} * {1 / ONES_WIDTH}, 1){('[:, None]', '[None, :]')[side]}"
        total = writer.assign(code, widened(dtype), frozenset("mn"[side]))
        emitter.settled[summed.result] = convert(total, summed.result.dtype)


def _start_product(emitter: Emitter, node: Node) -> Term:
    writer, dtype = emitter.writer, widened(node.operands[0].dtype)
    start = f"tl.zeros([M_BLOCK, N_BLOCK], {triton_type(dtype)})"
    for total in node.operands[2:]:
        at = writer.schedule.analysis.nest.places[node.result].at
        start = writer.spread(emitter.value(total, at), TILE).code
    product = Term(writer.namer.numbered("product"), dtype, TILE)
    writer.write(f"{product.code} = {start}")
    return product


def _count_tiles(writer: Writer) -> None:
    extents, nest = writer.extents, writer.schedule.analysis.nest
    for name in "mn":
        count = writer.count_blocks(name)
        if nest.operand_sums and not isinstance(extents[name], int):
            count = f"tl.maximum({count}, 1)"  # the sums are wanted even if the product is empty
        writer.write(f"tiles_{name} = {count}")


def _pick_tile(writer: Writer, number: str) -> None:
    writer.write(f"tile = {number}")
    if writer.extents["b"] != 1:
        writer.write("b = tile // (tiles_m * tiles_n)")
        writer.write("tile = tile % (tiles_m * tiles_n)")
    writer.write(f"first_m = tile // ({GROUP_ROWS} * tiles_n) * {GROUP_ROWS}")
    writer.write(f"height = tl.minimum(tiles_m - first_m, {GROUP_ROWS})")
    writer.write("in_group = tile - first_m * tiles_n")
    writer.write("tile_m = first_m + in_group % height")
    writer.write("tile_n = in_group // height")
    if writer.schedule.analysis.nest.part_size:
        writer.write("part = tile_n")
    writer.start_variable("m", "tile_m * M_BLOCK")
    writer.start_variable("n", "tile_n * N_BLOCK")


def _factor(emitter: Emitter, node: Node, side: int) -> Term:
    writer, (outer, k) = emitter.writer, _FACTOR_LOOPS[side]
    at = writer.schedule.analysis.nest.places[node.result].at
    read = matmul_reads(node, at, variable(k, writer.extents["k"]))[side]
    return factor_tile(emitter, read, outer, k)


def _first_tile_only(writer: Writer, value: Value) -> list[Term]:
    """Every tile of a row or column has the same operand sums; the first stores them."""
    loops = writer.schedule.analysis.stores[value].loops or frozenset()
    missing = [] if "part" in loops else sorted(TILE - loops)
    return [Term(f"(tile_{name} == 0)", torch.bool) for name in missing]
