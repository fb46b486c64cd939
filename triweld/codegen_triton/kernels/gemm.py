"""GEMM kernels: the main loop over `k`. Operands and epilogues alike come from the body emitter."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from triweld.codegen_triton.emit.dots import dot, operand_tile
from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import Term, bare, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import Writer, indented, loops_of
from triweld.codegen_triton.kernels.padding import sum_again_without_padding
from triweld.codegen_triton.kernels.tiled import TILE, emit_epilogue, locate_tile
from triweld.fusion.loops.gemm import GemmNest
from triweld.fusion.schedule.config import SMALLEST_DOT_AXIS
from triweld.fusion.schedule.gemm import GemmScheduler
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.nodes import Node
from triweld.graph.ops.matmul import initial_accumulator, matmul_steps, step_count, sums_by_blocks
from triweld.graph.types import accumulated, widened

_OPERAND_VARIABLES = (("m", "k_left"), ("n", "k_right"))
_IN_THE_LOOP = frozenset(["k_left"])
# Opens each loop over `k` in turn, and the caller writes its body.
Loops = Callable[[Writer], Iterator[None]]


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
    emit_products(emitter, nest, _loops_over_k)


def emit_products(emitter: Emitter, nest: GemmNest, loops: Loops) -> None:
    """The main loops and the epilogue, for a tile whose variables are defined."""
    for node in nest.gemms:
        if node not in nest.partners.values():
            _emit_main_loop(emitter, nest, [node, *filter(None, [nest.partners.get(node)])], loops)
    if emitter.writer.schedule.config.subtiled:
        _emit_subtiled_epilogue(emitter)
    else:
        emit_epilogue(emitter)


def _emit_main_loop(emitter: Emitter, nest: GemmNest, gemms: list[Node], loops: Loops) -> None:
    """For one GEMM, or for two that share an operand."""
    writer, dtype = emitter.writer, gemms[0].operands[0].dtype
    sums = nest.operand_sums if gemms[0] is nest.gemms[0] else {}
    starts = [_start(emitter, nest, node) for node in gemms]
    accumulators = [Term(writer.namer.numbered("acc"), accumulated(dtype), TILE) for _ in gemms]
    for accumulator, start in zip(accumulators, starts):
        writer.write(f"{accumulator.code} = {start}")
    totals = {side: _OperandSum(writer, side, dtype) for side in sorted(set(sums.values()))}
    writer.extents["k"], wide = step_count(gemms[0]), accumulated(dtype)
    for _ in loops(writer):
        if 1 in writer.schedule.config.blocks.values():
            for node, accumulator in zip(gemms, accumulators):
                _multiply_by_a_vector(emitter, nest, node, accumulator)
            continue
        for field in range(gemms[0].attrs["packing"][0]):
            operands = [[_operand(emitter, nest, x, side, field) for side in (0, 1)] for x in gemms]
            for node, (name, *_), (left, right) in zip(gemms, accumulators, operands):
                code = dot(writer, left, right, name, dtype)
                if sums_by_blocks(node):  # Triton would fold a plain addition into the product
                    code = f"tl.fma({dot(writer, left, right, 'None', dtype)}, 1.0, {name})"
                writer.write(f"{name} = {code}", _IN_THE_LOOP)
            for side, total in totals.items():
                total.add(operands[0][side])
    for node, result, start in zip(gemms, accumulators, starts):
        sum_again_without_padding(emitter, nest, node, result, start)
        if node.attrs["alpha"] != 1:
            scale = bare(constant(node.attrs["alpha"], wide))
            result = writer.assign(f"{result.code} * {scale}", wide, TILE)
        emitter.computed[node.result] = convert(result, node.result.dtype)
    for node, side in sums.items():
        emitter.computed[node.result] = convert(totals[side].result(), node.result.dtype)


def _multiply_by_a_vector(emitter: Emitter, nest: GemmNest, node: Node, accumulator: Term) -> None:
    """With one row or column, a CPU uses each element as it is computed, and stores no tile."""
    writer, dtype = emitter.writer, accumulator.dtype
    k, axis, kept = ("k_right", 0, "n") if writer.extents["m"] == 1 else ("k_left", 1, "m")
    terms = constant(0, dtype)
    for reads in matmul_steps(node, nest.index_map_of(node).at, k):
        operands = [*(convert(emitter.value(*read[:2]), dtype) for read in reads), terms]
        form = "tl.fma({}, {}, {})" if dtype == torch.float32 else "{} * {} + {}"
        terms = writer.assign(form.format(*(x.code for x in operands)), dtype, loops_of(operands))
    tile = writer.broadcast(terms, frozenset([k, kept])).code
    for mask in writer.loop_masks([k]):
        tile = f"tl.where({mask.code}, {tile}, {constant(0, dtype).code})"
    writer.write(f"{accumulator.code} += tl.sum({tile}, {axis}, keep_dims=True)", _IN_THE_LOOP)


def _loops_over_k(writer: Writer) -> Iterator[None]:
    scheduler = writer.schedule.scheduler
    if writer.schedule.config.peeled and isinstance(scheduler, GemmScheduler):
        yield from writer.peeled_loop("k", "".join(sorted(scheduler.ragged_runs & TILE)))
    else:
        with writer.loop("k"):
            yield


class _OperandSum:
    """It is a GEMM with ones, since `tl.sum` in the loop would stall the pipeline.

    But a GPU adds wide floats lane by lane: their GEMM is either slow or inexact there.
    """

    def __init__(self, writer: Writer, side: int, dtype: torch.dtype) -> None:
        self.writer, self.side, self.dtype, self.name = writer, side, dtype, f"sums{side}"
        is_a_gpu = isinstance(writer.schedule.specialisation.target, GpuTarget)
        self.is_by_lanes = is_a_gpu and dtype.itemsize > 2
        width = "K_BLOCK" if self.is_by_lanes else SMALLEST_DOT_AXIS
        if not self.is_by_lanes:
            writer.write(f"ones = tl.broadcast_to({constant(1, dtype).code}, [K_BLOCK, {width}])")
        shape = f"[{'MN'[side]}_BLOCK, {width}]"
        writer.write(f"{self.name} = tl.zeros({shape}, {triton_type(widened(dtype))})")

    def add(self, operand: str) -> None:
        tile = f"tl.trans({operand})" if self.side else operand
        product = dot(self.writer, tile, "ones", self.name, self.dtype)
        code = f"{self.name} + {tile}" if self.is_by_lanes else product
        self.writer.write(f"{self.name} = {code}", _IN_THE_LOOP)

    def result(self) -> Term:
        columns = self.name if self.is_by_lanes else f"{self.name} * {1 / SMALLEST_DOT_AXIS}"
        code = f"tl.sum({columns}, 1){'[None, :]' if self.side else '[:, None]'}"
        return self.writer.assign(code, widened(self.dtype), frozenset("mn"[self.side]))


def _start(emitter: Emitter, nest: GemmNest, node: Node) -> str:
    """The tile that an accumulator begins with."""
    writer, dtype = emitter.writer, accumulated(node.operands[0].dtype)
    start = f"tl.zeros([M_BLOCK, N_BLOCK], {triton_type(dtype)})"
    for initial in initial_accumulator(node):
        start = writer.broadcast(emitter.value(initial, nest.index_map_of(node).at), TILE).code
    return start


def _operand(emitter: Emitter, nest: GemmNest, node: Node, side: int, field: int) -> str:
    kept, k = _OPERAND_VARIABLES[side]
    reads = matmul_steps(node, nest.index_map_of(node).at, k)[field]
    return operand_tile(emitter, reads[side], kept, k).code


def _emit_subtiled_epilogue(emitter: Emitter) -> None:
    """One half of the columns at a time, which takes half the registers and shared memory."""
    writer, subtiles = emitter.writer, {}
    for value, result in emitter.computed.items():
        whole = result.unrounded or result
        subtiles[value] = [whole._replace(code=writer.namer.numbered("subtile")) for _ in range(2)]
        paired = f"tl.permute(tl.reshape({whole.code}, [M_BLOCK, 2, N_BLOCK // 2]), [0, 2, 1])"
        writer.write(f"{', '.join(each.code for each in subtiles[value])} = tl.split({paired})")
    writer.subtiled = frozenset("n")
    for side, offset in enumerate(("", " + N_BLOCK // 2")):
        writer.start_variable("n", f"tile_n * N_BLOCK{offset}")
        emitter.computed = {x: convert(pair[side], x.dtype) for x, pair in subtiles.items()}
        store_all(emitter, writer.schedule.body.outputs)
