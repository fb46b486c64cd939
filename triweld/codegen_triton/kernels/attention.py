"""Attention kernels, as in FlashAttention. The ops on the scores come from the emitter."""

from __future__ import annotations

import math

import torch

from triweld.codegen_triton.emit.dots import dot, operand_tile
from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.reducer import Reducer
from triweld.codegen_triton.emit.stores import store_all
from triweld.codegen_triton.emit.terms import Term, bare, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import indented, loops_of
from triweld.codegen_triton.kernels.key_loop import loops_over_keys
from triweld.fusion.attention.legality import AttentionNest, Softmax
from triweld.fusion.attention.rules import before_widening, unrounded_among
from triweld.fusion.targets.gpu import GpuTarget
from triweld.graph.nodes import Node, Op, Read
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.symbolic.expressions import substitute, variable
from triweld.graph.symbolic.indexing import Index
from triweld.graph.types import widened

ROW, TILE = frozenset("m"), frozenset("mj")
_LOG2_E = math.log2(math.e)
_FAST: dict[Op, str] = {p.exp: f"tl.exp2({{0}} * {_LOG2_E})", p.divide: "{0} * (1 / {1})"}
_TANH = {torch.float16: "quick_tanh({0})", torch.bfloat16: "tanh_for_bf16({0})"}


def emit_attention(emitter: Emitter, nest: AttentionNest) -> None:
    _Attention(emitter, nest).emit()


class _Attention:
    def __init__(self, emitter: Emitter, nest: AttentionNest) -> None:
        self.emitter, self.writer, self.nest = emitter, emitter.writer, nest
        self.reducer = Reducer(emitter, "m", "j")
        self.accumulators: dict[Node, Term] = {}
        # For each row, under an accumulator's conditions.
        self.has_a_live_key: dict[Node, Term] = {}

    def emit(self) -> None:
        emitter, nest = self.emitter, self.nest
        emitter.score_gemm, emitter.unrounded = self._score_gemm, unrounded_among(nest.score_ops)
        dtypes = {node.operands[0].dtype for node in nest.gemms}
        tanh = _TANH.get(dtypes.pop()) if len(dtypes) == 1 else None
        emitter.templates = _FAST | ({p.tanh: tanh} if tanh else {})
        # In 16 bits a subnormal weight is lost anyway, and `exp2` is then one instruction.
        self.writer.may_flush_subnormals = nest.is_16_bit
        self._locate_tile()
        if nest.stores_tiles:
            self._sum_over_the_batch()
        else:
            self._sum_over_the_keys()
        store_all(emitter, self.writer.schedule.body.outputs)

    def _locate_tile(self) -> None:
        writer = self.writer
        writer.write(f"b = {writer.program_id}")
        for loop in sorted(self.nest.grid - {"b"}):
            block, count = writer.block(loop), f"({writer.count_blocks(loop)})"
            writer.write(f"b, tile_{loop} = b // {count}, b % {count}")
            for name in ("j", "j_down") if loop == "j" else ("m",):
                writer.start_variable(name, f"tile_{loop} * {block}")
        for loop in self.nest.head_extents:
            writer.start_variable(loop, "")

    def _sum_over_the_batch(self) -> None:
        writer, in_the_loop = self.writer, frozenset("g")
        for node, tile in self.nest.accumulators.items():
            accumulator = self.reducer.declare(constant(0, widened(tile.value.dtype)), TILE)
            with writer.loop_body(in_the_loop) as lines:
                writer.write(f"g = tl.cast(step, {triton_type(writer.index_dtype)})", in_the_loop)
                term = convert(self.emitter.value(tile.value, tile.at), accumulator.dtype)
                writer.write(f"{accumulator.code} += {term.code}", in_the_loop)
            count = writer.index(writer.extents["g"]).code
            writer.lines += [f"for step in range(0, {count}):", *indented(lines)]
            self.emitter.computed[node.result] = convert(accumulator, node.result.dtype)

    def _sum_over_the_keys(self) -> None:
        emitter, softmax, row_factors = self.emitter, self.nest.softmax, self.nest.row_factors
        # Inside the loop, 1 stands in for each factor that is known only after it.
        late = {factor.value for factors in row_factors.values() for factor in factors}
        row_max = None
        if softmax is not None:
            lowest = constant(-math.inf, widened(softmax.scores.value.dtype))
            row_max = self.reducer.declare(lowest, ROW)
        for _ in loops_over_keys(emitter, self.nest, row_max):
            emitter.computed.update((value, constant(1, value.dtype)) for value in late)
            rescale = self._online_softmax_step(softmax, row_max) if softmax and row_max else None
            for node in row_factors:
                self._accumulate(node, rescale)
        emitter.computed = {}
        emitter.forget_values()  # a view of a late factor has been remembered as 1
        emitter.templates = {}
        if softmax and row_max:
            # The program's own shift may be other than the maximum, such as a logsumexp.
            result = softmax.row_max.result
            emitter.computed[result] = convert(row_max, result.dtype)
            rescale = self._exp(row_max, convert(emitter.value(*softmax.shift[:2]), row_max.dtype))
        for node in row_factors:
            self._finish(node, rescale)

    def _online_softmax_step(self, softmax: Softmax, row_max: Term) -> Term:
        """Update the maximum and compute the weights. Gives the factor that rescales the past."""
        reducer, dtype = self.reducer, row_max.dtype
        # A softmax written out in 16 bits has a rounded maximum, which must be one of its scores.
        scores = convert(self.emitter.value(*softmax.scores[:2]), softmax.scores.value.dtype)
        tile = reducer.padded(scores, constant(-math.inf, dtype), 1)
        new_max = reducer.raised(row_max, tile)
        # An infinite maximum would give `inf - inf`.
        finite = f'tl.where(tl.abs({new_max.code}) < float("inf"), {new_max.code}, 0)'
        shift = self.writer.assign(finite, dtype, TILE, "shift")
        self.emitter.computed[softmax.weights] = self._exp(tile, shift)
        rescale = self._exp(row_max, shift)
        reducer.update(row_max, new_max.code)
        return rescale

    def _exp(self, x: Term, shift: Term) -> Term:
        template = _FAST[p.exp] if x.dtype == torch.float32 else p.exp.spelling(x.dtype)
        code = template.format(f"({x.code} - {shift.code})")
        return self.writer.assign(code, x.dtype, loops_of([x, shift]))

    def _accumulate(self, node: Node, rescale: Term | None) -> None:
        emitter, reducer = self.emitter, self.reducer
        tile, index_map = self.nest.accumulators[node], self.nest.index_map_of(node)
        dtype, loops = widened(tile.value.dtype), (index_map.loops or ROW) - {"b"}
        if node not in self.accumulators:
            self.accumulators[node] = reducer.declare(constant(0, dtype), loops)
        accumulator = self.accumulators[node]
        past = accumulator.code + (f" * {convert(rescale, dtype).code}" if rescale else "")
        if node.op is matmul:
            (head,) = loops - ROW
            left = operand_tile(emitter, tile, "m", "j")
            stream, known = self._streamed(node, index_map.at), self.writer.schedule.specialisation
            is_split = node in self.nest.split_gemms and isinstance(known.target, GpuTarget)
            right = operand_tile(
                emitter, before_widening(stream) if is_split else stream, head, "j_down"
            )
            if is_split:
                total = f"{past} + {emitter.apply('dot_in_planes({0}, {1})', [left, right])}"
            else:
                total = dot(self.writer, left.code, right.code, past, left.dtype)
            reducer.update(accumulator, total)
        else:
            term = reducer.padded(emitter.value(*tile[:2]), constant(0, dtype), 1)
            reducer.update(accumulator, f"{past} + {reducer.reduced(p.add, term, 1)}")
        if self.nest.conditions[node]:
            self._track_live_keys(node)

    def _track_live_keys(self, node: Node) -> None:
        """A fully masked row has a NaN softmax, but is zero if `where` replaces all its weights."""
        masks, reducer, none = [], self.reducer, constant(0, torch.int32)
        for role, value, at in self.nest.conditions[node]:
            mask = self.emitter.value(value, at)
            masks.append(mask if role == "if" else mask._replace(code=f"(~{mask.code})"))
        tile = reducer.padded(self.writer.all_of(masks), none, 1)
        seen = self.has_a_live_key[node] = self.has_a_live_key.get(node) or reducer.declare(
            none, ROW
        )
        reducer.update(seen, f"{seen.code} | {reducer.reduced(p.maximum, tile, 1)}")

    def _finish(self, node: Node, rescale: Term | None) -> None:
        writer, (code, dtype, loops, *_) = self.writer, self.accumulators[node]
        scales = [rescale.code] if rescale else []
        if (alpha := node.attrs.get("alpha", 1)) != 1:
            scales.append(bare(constant(alpha, dtype)))
        for role, value, at in self.nest.row_factors[node]:
            factor = convert(self.emitter.value(value, at), dtype).code
            scales.append(factor if role == "times" else f"(1 / {factor})")
        code = f"{code} * ({' * '.join(scales)})" if scales else code
        keys = writer.extents["j"]
        if node in self.has_a_live_key:
            code = f"tl.where({self.has_a_live_key[node].code} != 0, {code}, 0)"
        elif scales and writer.schedule.specialisation.smallest(keys) == 0:
            code = f"tl.where({writer.index(keys).code} > 0, {code}, 0)"
        for initial in node.operands[2:]:
            code += f" + {self.emitter.value(initial, self.nest.index_map_of(node).at).code}"
        result = writer.assign(code, dtype, loops)
        self.emitter.computed[node.result] = convert(result, node.result.dtype)

    def _streamed(self, gemm: Node, at: Index) -> Read:
        """The operand that is loaded for each block of keys, with the keys as a tile's rows."""
        value, index, _ = self.nest.operands(gemm, at)[1]
        as_rows = {"j": variable("j_down", self.nest.extents["j"])}
        return Read(value, tuple(substitute(i, as_rows) for i in index))

    def _score_gemm(self, node: Node, at: Index) -> Term:
        emitter, writer, head = (
            self.emitter,
            self.writer,
            self.nest.head_loop(contracted_size(node)),
        )
        fast, emitter.templates = emitter.templates, {}  # Q and K are the user's own values
        left = operand_tile(emitter, self.nest.operands(node, at)[0], "m", head)
        right = operand_tile(emitter, self._streamed(node, at), "j_down", head)
        emitter.templates = fast
        dtype, loops = widened(left.dtype), TILE | (loops_of([left, right]) & {"g"})
        code = dot(writer, left.code, f"tl.trans({right.code})", "None", left.dtype)
        if (alpha := node.attrs["alpha"]) != 1:
            code += f" * {bare(constant(alpha, dtype))}"
        for initial in (emitter.value(value, at) for value in node.operands[2:]):
            code, loops = f"{code} + {initial.code}", loops | initial.loops
        return writer.assign(code, dtype, loops, "scores")
