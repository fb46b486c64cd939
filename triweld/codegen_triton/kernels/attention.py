"""The loop nest of an attention kernel. Whatever happens to the scores comes from the emitter."""

from __future__ import annotations

import functools
import math

import torch

from triweld.codegen_triton.emit.dots import dot, factor_tile
from triweld.codegen_triton.emit.emitter import Emitter
from triweld.codegen_triton.emit.reducer import Folds
from triweld.codegen_triton.emit.terms import Term, bare, constant, convert, triton_type
from triweld.codegen_triton.emit.writer import indented, loops_of
from triweld.codegen_triton.kernels.key_loop import walk_keys
from triweld.codegen_triton.kernels.reduction import store_all
from triweld.fusion.attention.legality import Form, Softmax
from triweld.graph.nodes import Node, Op, Read
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.matmul import contracted_size, matmul
from triweld.graph.program import collect
from triweld.graph.symbolic.expressions import substitute, variable
from triweld.graph.symbolic.indexing import Index
from triweld.graph.types import widened

ROW, TILE = frozenset("m"), frozenset("mj")
_UNROUNDED = (matmul, p.multiply, p.divide, p.negative, p.tanh, p.exp, p.select)
_LOG2_E = math.log2(math.e)
_QUICK: dict[Op, str] = {p.exp: f"tl.exp2({{0}} * {_LOG2_E})", p.divide: "{0} * (1 / {1})"}
_QUICK_FOR_16_BITS = _QUICK | {p.tanh: f"1 - 2 / (tl.exp2({{0}} * {2 * _LOG2_E}) + 1)"}


def emit_attention(emitter: Emitter) -> None:
    form = emitter.writer.schedule.analysis.form
    assert form is not None
    _Attention(emitter, form).emit()


def _unrounded(form: Form) -> set[Node]:
    """Before the softmax, sums and casts still round: a mask has to swallow a score as in eager."""
    scores = set(collect([node for node in form.of_scores if node.op is p.exp], {}))
    floats = (node for node in form.of_scores if node.result.dtype.is_floating_point)
    return {x for x in floats if x.op in _UNROUNDED or (x.op is p.cast and x not in scores)}


class _Attention:
    def __init__(self, emitter: Emitter, form: Form) -> None:
        self.emitter, self.writer, self.form, self.nest = emitter, emitter.writer, form, form.nest
        self.folds = Folds(emitter, "m", "j")
        self.totals: dict[Node, Term] = {}
        self.passed: dict[Node, Term] = {}  # whether any key has got through a total's selects
        emitter.product = self._inner_product
        emitter.unrounded = _unrounded(form)

    def emit(self) -> None:
        writer, emitter = self.writer, self.emitter
        self._pick_tile()
        emitter.spellings = _QUICK_FOR_16_BITS if self.nest.is_16_bit else _QUICK
        if self.nest.has_one_tile:
            self._sum_over_the_batch()
        else:
            self._sum_over_the_keys()
        store_all(emitter, writer.schedule.body.outputs)

    def _pick_tile(self) -> None:
        writer = self.writer
        writer.write(f"b = {writer.program_id}")
        for name in sorted(self.nest.grid - {"b"}):
            block, count = writer.block(name), f"({writer.count_blocks(name)})"
            writer.write(f"b, tile_{name} = b // {count}, b % {count}")
            for each in ("j", "j_down") if name == "j" else "m":
                writer.start_variable(each, f"tile_{name} * {block}")
        for name in sorted(writer.extents.keys() & {"d", "e"}):
            writer.start_variable(name, "")

    def _sum_over_the_batch(self) -> None:
        writer = self.writer
        for node, tile in self.nest.totals.items():
            total = self.folds.declare(constant(0, widened(tile.value.dtype)), TILE)
            with writer.repeating(["g"]) as lines:
                writer.write(
                    f"g = tl.cast(step, {triton_type(writer.index_dtype)})", frozenset("g")
                )
                term = convert(self.emitter.value(tile.value, tile.at), total.dtype)
                writer.write(f"{total.code} += {term.code}", frozenset("g"))
            count = writer.index(writer.extents["g"]).code
            writer.lines += [f"for step in range(0, {count}):", *indented(lines)]
            self.emitter.settled[node.result] = convert(total, node.result.dtype)

    def _sum_over_the_keys(self) -> None:
        emitter, softmax = self.emitter, self.form.softmax
        late = {factor.value for factors in self.form.late.values() for factor in factors}
        emitter.settled.update((value, constant(1, value.dtype)) for value in late)
        peak = None
        if softmax is not None:
            peak = self.folds.declare(constant(-math.inf, widened(softmax.scores.value.dtype)), ROW)
        with walk_keys(emitter, self.form, peak):
            rescale = self._weigh(softmax, peak) if softmax and peak else None
            for node in self.form.late:
                self._accumulate(node, rescale)
        emitter.settled, emitter.spellings = {}, {}
        if softmax and peak:
            emitter.settled[softmax.peak.result] = convert(peak, softmax.peak.result.dtype)
            shift = convert(emitter.value(*softmax.shift[:2]), peak.dtype)
            rescale = self._exp(peak, shift)
        for node in self.form.late:
            self._finish(node, rescale)

    def _weigh(self, softmax: Softmax, peak: Term) -> Term:
        """Raise the peak, and give what the totals so far have to be multiplied by."""
        folds, assign, dtype = self.folds, self.writer.assign, peak.dtype
        # A softmax written out in 16 bits has a rounded peak, which has to be one of its scores.
        scores = convert(self.emitter.value(*softmax.scores[:2]), softmax.scores.value.dtype)
        tile = folds.padded(scores, constant(-math.inf, dtype), 1)
        highest = Term(folds.reduced(p.maximum, tile, 1), dtype)
        higher = assign(folds.combined(p.maximum, peak, highest), dtype, TILE, "peak")
        shift = folds.shift_below(higher)
        self.emitter.settled[softmax.weights] = self._exp(tile, shift)
        rescale = self._exp(peak, shift)
        folds.update(peak, higher.code)
        return rescale

    def _exp(self, x: Term, shift: Term) -> Term:
        template = _QUICK[p.exp] if x.dtype == torch.float32 else p.exp.spelling(x.dtype)
        code = template.format(f"({x.code} - {shift.code})")
        return self.writer.assign(code, x.dtype, loops_of([x, shift]))

    def _accumulate(self, node: Node, rescale: Term | None) -> None:
        tile, place = self.nest.totals[node], self.nest.places[node.result]
        dtype, loops = widened(tile.value.dtype), (place.loops or ROW) - {"b"}
        total = self.totals[node] = self.folds.declare(constant(0, dtype), loops)
        start = f"{total.code} * {convert(rescale, dtype).code}" if rescale else total.code
        if node.op is matmul:
            (head,) = loops - ROW
            left = factor_tile(self.emitter, tile, "m", "j")
            right = factor_tile(self.emitter, self._walked(node, place.at), head, "j_down")
            self.folds.update(total, dot(self.writer, left.code, right.code, start, left.dtype))
        else:
            term = self.folds.padded(self.emitter.value(*tile[:2]), constant(0, dtype), 1)
            self.folds.update(total, f"{start} + {self.folds.reduced(p.add, term, 1)}")
        if self.form.gates[node]:
            self._note_passes(node)

    def _note_passes(self, node: Node) -> None:
        """A row that its selects shut altogether is zero, even if its softmax is NaN."""
        gates = []
        for kind, value, at in self.form.gates[node]:
            gate = self.emitter.value(value, at)
            gates.append(gate if kind == "if" else gate._replace(code=f"(~{gate.code})"))
        none = constant(0, torch.int32)
        tile = self.folds.padded(self.writer.all_of(gates), none, 1)
        passed = self.passed[node] = self.folds.declare(none, ROW)
        self.folds.update(passed, f"{passed.code} | {self.folds.reduced(p.maximum, tile, 1)}")

    def _finish(self, node: Node, rescale: Term | None) -> None:
        writer, total = self.writer, self.totals[node]
        scales = [rescale.code] if rescale else []
        if (alpha := node.attrs.get("alpha", 1)) != 1:
            scales.append(bare(constant(alpha, total.dtype)))
        for kind, value, at in self.form.late[node]:
            factor = convert(self.emitter.value(value, at), total.dtype).code
            scales.append(factor if kind == "times" else f"(1 / {factor})")
        code = f"{total.code} * ({' * '.join(scales)})" if scales else total.code
        keys = writer.extents["j"]
        if node in self.passed:
            code = f"tl.where({self.passed[node].code} != 0, {code}, 0)"
        elif scales and writer.schedule.setting.smallest(keys) == 0:
            code = f"tl.where({writer.index(keys).code} > 0, {code}, 0)"
        for start in node.operands[2:]:
            code += f" + {self.emitter.value(start, self.nest.places[node.result].at).code}"
        finished = writer.assign(code, total.dtype, total.loops)
        self.emitter.settled[node.result] = convert(finished, node.result.dtype)

    def _walked(self, node: Node, at: Index) -> Read:
        """The factor that `j` walks, with its keys down the rows of a tile."""
        value, index, _ = self.nest.factors(node, at)[1]
        down = {"j": variable("j_down", self.nest.extents["j"])}
        return Read(value, tuple(substitute(i, down) for i in index))

    def _inner_product(self, node: Node, at: Index) -> Term:
        emitter, writer, head = self.emitter, self.writer, self.nest.head(contracted_size(node))
        quick, emitter.spellings = emitter.spellings, {}  # a head is the user's own value
        left = factor_tile(emitter, self.nest.factors(node, at)[0], "m", head)
        right = factor_tile(emitter, self._walked(node, at), "j_down", head)
        emitter.spellings = quick
        dtype, loops = widened(left.dtype), TILE | (loops_of([left, right]) & {"g"})
        code = dot(writer, left.code, f"tl.trans({right.code})", "None", left.dtype)
        if (alpha := node.attrs["alpha"]) != 1:
            code += f" * {bare(constant(alpha, dtype))}"
        for start in map(functools.partial(emitter.value, at=at), node.operands[2:]):
            code, loops = f"{code} + {start.code}", loops | start.loops
        return writer.assign(code, dtype, loops, "scores")
