"""GEMM kernels: the main loop over `k`. Operands and epilogues alike come from the body emitter."""

from __future__ import annotations

from triweld.codegen_triton.emit.dots import dot, operand_tile
from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import Term, bare, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import indented
from triweld.codegen_triton.kernels.tiled import TILE, emit_epilogue, locate_tile
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.graph.nodes import Node
from triweld.graph.ops.matmul import contracted_size, matmul_reads
from triweld.graph.symbolic.expressions import variable
from triweld.graph.types import widened

_OPERAND_VARIABLES = (("m", "k_left"), ("n", "k_right"))
_IN_THE_LOOP = frozenset(["k_left"])


def emit_gemm(emitter: Emitter, nest: GemmNest) -> None:
    writer = emitter.writer
    for loop in "mn":
        count = writer.count_blocks(loop)
        if nest.operand_sums and not isinstance(nest.extents[loop], int):
            count = f"tl.maximum({count}, 1)"  # the sums are wanted even if the result is empty
        writer.write(f"tiles_{loop} = {count}")
    if not writer.schedule.config.persistent:
        _emit_tile(emitter, nest, writer.program_id)
        return
    first, index_type = len(writer.lines), triton_type(writer.index_dtype)
    _emit_tile(emitter, nest, f"tl.cast(visit, {index_type})")
    count = f"tl.cast(tiles_m, {index_type}) * tiles_n * ({writer.index(nest.extents['b']).code})"
    # Flattened with the loop over k, so that the next tile's loads overlap this one's epilogue.
    visits = f"tl.range({writer.program_id}, {count}, tl.num_programs(0), flatten=True)"
    writer.lines[first:] = [f"for visit in {visits}:", *indented(writer.lines[first:])]


def _emit_tile(emitter: Emitter, nest: GemmNest, number: str) -> None:
    locate_tile(emitter.writer, number)
    for node in nest.gemms:
        if node not in nest.partners.values():
            _emit_main_loop(emitter, nest, [node, *filter(None, [nest.partners.get(node)])])
    if emitter.writer.schedule.config.subtiled:
        _emit_subtiled_epilogue(emitter)
    else:
        emit_epilogue(emitter)


def _emit_main_loop(emitter: Emitter, nest: GemmNest, gemms: list[Node]) -> None:
    """For one GEMM, or for two that share an operand."""
    writer, dtype = emitter.writer, gemms[0].operands[0].dtype
    sums = nest.operand_sums if gemms[0] is nest.gemms[0] else {}
    accumulators = [_start_accumulator(emitter, nest, node) for node in gemms]
    # An operand is summed by a GEMM with ones, since `tl.sum` would stall the pipeline.
    sides, width, wide = sorted(set(sums.values())), SMALLEST_DOT_AXIS, widened(dtype)
    if sides:
        writer.write(f"ones = tl.broadcast_to({constant(1, dtype).code}, [K_BLOCK, {width}])")
    for side in sides:
        writer.write(f"sums{side} = tl.zeros([{'MN'[side]}_BLOCK, {width}], {triton_type(wide)})")
    writer.extents["k"] = contracted_size(gemms[0])
    with writer.loop("k"):
        operands = [[_operand(emitter, nest, node, side) for side in (0, 1)] for node in gemms]
        for (name, *_), (left, right) in zip(accumulators, operands):
            writer.write(f"{name} = {dot(writer, left, right, name, dtype)}", _IN_THE_LOOP)
        for side in sides:
            tile = f"tl.trans({operands[0][1]})" if side else operands[0][0]
            code = dot(writer, tile, "ones", f"sums{side}", dtype, "tf32x3")
            writer.write(f"sums{side} = {code}", _IN_THE_LOOP)
    for node, result in zip(gemms, accumulators):
        if node.attrs["alpha"] != 1:
            scale = bare(constant(node.attrs["alpha"], wide))
            result = writer.assign(f"{result.code} * {scale}", wide, TILE)
        emitter.computed[node.result] = convert(result, node.result.dtype)
    for node, side in sums.items():
        code = f"tl.sum(sums{side} * {1 / width}, 1){'[None, :]' if side else '[:, None]'}"
        result = writer.assign(code, wide, frozenset("mn"[side]))
        emitter.computed[node.result] = convert(result, node.result.dtype)


def _start_accumulator(emitter: Emitter, nest: GemmNest, node: Node) -> Term:
    writer, dtype = emitter.writer, widened(node.operands[0].dtype)
    start = f"tl.zeros([M_BLOCK, N_BLOCK], {triton_type(dtype)})"
    for initial in node.operands[2:]:
        start = writer.broadcast(emitter.value(initial, nest.index_map_of(node).at), TILE).code
    accumulator = Term(writer.namer.numbered("acc"), dtype, TILE)
    writer.write(f"{accumulator.code} = {start}")
    return accumulator


def _operand(emitter: Emitter, nest: GemmNest, node: Node, side: int) -> str:
    kept, k = _OPERAND_VARIABLES[side]
    reads = matmul_reads(node, nest.index_map_of(node).at, variable(k, contracted_size(node)))
    return operand_tile(emitter, reads[side], kept, k).code


def _emit_subtiled_epilogue(emitter: Emitter) -> None:
    """One half of the columns at a time, which takes half the registers and shared memory."""
    writer, subtiles = emitter.writer, {}
    for value, whole in emitter.computed.items():
        subtiles[value] = [whole._replace(code=writer.namer.numbered("subtile")) for _ in range(2)]
        paired = f"tl.permute(tl.reshape({whole.code}, [M_BLOCK, 2, N_BLOCK // 2]), [0, 2, 1])"
        writer.write(f"{', '.join(each.code for each in subtiles[value])} = tl.split({paired})")
    writer.subtiled = frozenset("n")
    for side, offset in enumerate(("", " + N_BLOCK // 2")):
        writer.start_variable("n", f"tile_n * N_BLOCK{offset}")
        emitter.computed = {value: pair[side] for value, pair in subtiles.items()}
        store_all(emitter, writer.schedule.body.outputs)
