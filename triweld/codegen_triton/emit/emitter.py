"""The body emitter: Triton source for any value at any index. Every kind of kernel is built on it.

Each `_emit` method is a generator. It yields a request for each operand, and is sent that operand's
term, so a deep graph needs no Python stack. *Guards* are the masks under which a value is wanted,
such as the bounds of one part of a concat. They end up on the loads.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any, Self

import torch

from triweld.codegen_triton.emit.bit_fields import as_half_float, bit_field
from triweld.codegen_triton.emit.terms import Term, arithmetic_dtype, constant, convert, filled
from triweld.codegen_triton.emit.tma import load_tile
from triweld.codegen_triton.emit.writer import STREAMED, Writer, loops_of
from triweld.graph.nodes import Input, Literal, Node, Value
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.generator import random
from triweld.graph.ops.lookup import take, walked_position
from triweld.graph.ops.parts import Padded, loaded_base
from triweld.graph.ops.pointwise import Pointwise, add, cast, fmod, multiply, quotient, subtract
from triweld.graph.ops.views import View, look_through_views
from triweld.graph.ranges import largest_element, position_in
from triweld.graph.symbolic.expressions import Expr, Size, at_most, variables_of
from triweld.graph.symbolic.indexing import Index, broadcast_index, flatten
from triweld.graph.types import DTYPE_NAMES, HALF_FLOATS, QUARTER_FLOATS, widened
from triweld.runtime.plan import LARGEST_INT32_INDEX

Guards = tuple[Term, ...]
Request = tuple[Value, Index, Guards]
Emission = Generator[Request, Term, Term]
# Terms that stand for values. With an index, one stands for that element only.
Tiles = Mapping[Any, Term]

_OF_OPERANDS = frozenset(STREAMED) - {"j"}  # that one runs along the scores
DIVISION_BY_ZERO = "integer division by zero"


class Emitter:
    """A kernel's elementwise ops, as a function of the `tiles` that its loops have computed."""

    unrounded: Collection[Node] = ()  # the nodes that stay in fp32, and may be approximated

    def __init__(self, writer: Writer, tiles: Tiles | None = None) -> None:
        self.writer, self._tiles = writer, dict(tiles or {})
        self._known = writer.schedule.specialisation

    def given(self, tiles: Tiles) -> Self:
        """Another emitter, for which these terms stand for those values too."""
        other = copy.copy(self)
        other._tiles = {**self._tiles, **tiles}
        return other

    def define(self, node: Node, term: Term) -> None:
        """Take `term`, once it is rounded, as the result of an anchor."""
        self._tiles[node.result] = convert(term, node.result.dtype)

    def value(self, value: Value, at: Index, guards: Guards = ()) -> Term:
        return self.run(self._wanted((value, at, guards)))

    def run(self, emission: Generator[Request, Term, Any]) -> Any:
        """Drive an emission to its end, emitting each request that is not in the memo."""
        memo, tiles = self.writer.memo, self._tiles
        stack: list[tuple[Request | None, Any]] = [(None, emission)]
        answer: Any = None
        while stack:
            request, current = stack[-1]
            try:
                wanted = current.send(answer)
            except StopIteration as finished:
                answer = finished.value
                stack.pop()
                if request is not None:
                    memo[self, request] = answer
                continue
            answer = tiles.get(wanted[0]) or tiles.get(wanted[:2]) or memo.get((self, wanted))
            if answer is None:
                stack.append((wanted, self._emit(*wanted)))
        return answer

    def indices(
        self, node: Node, indices: Sequence[Value], at: Index, guards: Guards
    ) -> Generator[Request, Term, tuple[Index, Guards]]:
        """The index that a gather reads or a scatter writes, and guards that keep it in range."""
        position: list[Size] = []
        checks: list[Term] = []
        for axis, (index, size) in enumerate(zip(indices, node.operands[0].shape, strict=True)):
            base, place = look_through_views(index, broadcast_index(at, index.shape))
            if (walked := walked_position(base, place, size)) is not None:
                position.append(walked)
                continue
            loaded = yield base, place, guards
            if (largest := largest_element(base)) is None or not at_most(largest + 1, size):
                loaded, is_valid = self._checked(node, axis, loaded, guards)
                checks.append(is_valid)
            position.append(self.writer.as_index(convert(loaded, self.writer.index_dtype), size))
        return tuple(position), (*guards, *checks)

    def spelling(self, op: Pointwise, dtype: torch.dtype, is_unrounded: bool) -> str:
        """The Triton template of an op."""
        return op.spelling(dtype)

    def _emit_anchor(self, node: Node, at: Index) -> Emission:
        """Emit an anchor where it is first read, as some kinds of kernel do for scans or GEMMs."""
        raise AssertionError(f"no loop has computed {node}")

    def _wanted(self, request: Request) -> Emission:
        return (yield request)

    def _emit(self, value: Value, at: Index, guards: Guards) -> Emission:
        node = value.node
        if isinstance(value, Literal):
            return self._number(value.number, value.dtype)
        if 0 in value.shape:
            return constant(0, value.dtype)  # every lane is masked
        if node is None:
            assert isinstance(value, Input)
            return self._number_input(value) if value.weak else self._load(value, at, guards)
        if isinstance(node.op, Pointwise):
            return (yield from self._emit_pointwise(node.op, node, at, guards))
        if isinstance(node.op, View):
            return (yield from self._emit_view(node.op, node, at, guards))
        if node.op is take:
            position, guards = yield from self.indices(node, node.operands[1:], at, guards)
            return (yield node.operands[0], position, guards)
        if node.op is fill_constant:
            return self._number(node.attrs["value"], value.dtype)
        if node.op is iota:
            return self._number(at[0], torch.int64)
        if node.op is random:
            seed = yield node.operands[0], (), ()
            element = self._number(flatten(at, value.shape), torch.int64)
            streams = self.writer.streams
            stream = streams.setdefault(int(node.attrs["stream"]), f"stream{len(streams)}")
            helper = "random_bits" if node.attrs["bits"] else "uniform"
            code = filled(f"{helper}({{0}}, {{1}}, {stream})", [seed, element])
            return self.writer.assign(code, value.dtype, element.loops)
        return (yield from self._emit_anchor(node, at))

    def _emit_pointwise(self, op: Pointwise, node: Node, at: Index, guards: Guards) -> Emission:
        operands, is_unrounded = [], node in self.unrounded
        if op.predicate and (positions := self._positions(op, node, at)):
            code = filled(op.spelling(torch.int64), positions)
            return self.writer.assign(code, torch.bool, loops_of(positions))
        if self._stays_in_16_bits(node, at):
            for read in op.reads(node, at):
                operands.append((yield read.value, read.at, guards)._replace(unrounded=None))
            infix = op.spelling(node.result.dtype).format(*(x.code for x in operands))
            return self.writer.assign(infix, node.result.dtype, loops_of(operands))
        for read, dtype in zip(op.reads(node, at), op.input_dtypes(node), strict=True):
            term = yield read.value, read.at, guards
            is_wide = term.dtype != read.value.dtype or (node.op is cast and term.number is None)
            if not (is_unrounded and is_wide and term.dtype == widened(dtype)):
                term = self._converted(term, dtype)
            wide = widened(dtype) if op.exact else arithmetic_dtype(dtype)
            operands.append(term if op.exact and not is_unrounded else self._converted(term, wide))
        dtype = operands[-1].dtype
        if op in (quotient, fmod) and not dtype.is_floating_point:
            self._check_divisor(node, operands[1], guards)
        template = self.spelling(op, dtype, is_unrounded)
        result, code = operands[0], ""
        if template != "{0}":
            code = filled(template, operands)
            result = Term(f"({code})", torch.bool if op.predicate else dtype, loops_of(operands))
        rounded = result if is_unrounded else convert(result, node.result.dtype)
        if code and rounded is result:
            named = self.writer.assign(code, result.dtype, result.loops)
            return named._replace(bits=bit_field(op, operands))
        return self._named(rounded)

    def _positions(self, op: Pointwise, node: Node, at: Index) -> list[Term] | None:
        """A comparison's operands as indices, if all are positions that 32 bits can hold.

        In 64 bits, Triton 3.9 holds a sliding window's edge for each score, and spills.
        """
        known, found = self._known, []
        for read in op.reads(node, at):
            position = position_in(read.value, read.at)
            if position is None or not variables_of([position]):
                return None
            if max(-known.smallest(position), known.largest(position)) > LARGEST_INT32_INDEX:
                return None
            found.append(position)
        return [self.writer.named(self.writer.index(position)) for position in found]

    def _stays_in_16_bits(self, node: Node, at: Index) -> bool:
        """Whether an op on an operand of tensor cores can take two elements in each instruction.

        One sum or product of 16-bit floats has the same bits as if it went by way of fp32.
        """
        dtypes = {x.dtype for x in (node.result, *node.operands)}
        is_plain = node.op in (add, subtract, multiply) and node not in self.unrounded
        is_streamed = not variables_of(at).isdisjoint(_OF_OPERANDS)
        is_half = len(dtypes) == 1 and node.result.dtype in HALF_FLOATS
        return is_plain and is_streamed and is_half and self._known.may_use_ptx

    def _emit_view(self, op: View, node: Node, at: Index, guards: Guards) -> Emission:
        result: Term | None = None
        for value, index, conditions in reversed(op.reads(node, at)):
            holds = tuple(map(self.writer.condition, conditions))
            term = yield value, index, tuple(dict.fromkeys((*guards, *holds)))
            if isinstance(op, Padded) and holds and loaded_base(value).node is not None:
                result = constant(0, term.dtype)  # a masked load would have given that by itself
            result = term if result is None else self.writer.where(holds, term, result)
        return result or constant(0, node.result.dtype)

    def _converted(self, term: Term, dtype: torch.dtype) -> Term:
        """`convert`, in the form that is quickest beside tensor cores.

        A plain round trip to bf16 is slow there, and one to fp16 makes ptxas wait for each `wgmma`.
        """
        if term.unrounded and dtype == torch.float32 and self.writer.schedule.nest.gemms:
            helper = f"rounded_to_{DTYPE_NAMES[term.dtype]}({{0}})"
            return Term(filled(helper, [term.unrounded]), dtype, term.loops)
        is_streamed = self._known.may_use_ptx and not term.loops.isdisjoint(_OF_OPERANDS)
        if is_streamed and (half := as_half_float(self.writer, term, dtype)):
            return half
        if is_streamed and term.dtype == torch.uint8 and dtype.is_floating_point:
            term = Term(f"byte_as_float({term.code})", torch.float32, term.loops)
        return convert(term, dtype)

    def _named(self, term: Term) -> Term:
        if term.number is not None or term.code.isidentifier():
            return term
        if term.unrounded and self.writer.schedule.nest.gemms:  # its readers may want either
            return convert(self._named(term.unrounded), term.dtype)
        return self.writer.assign(term.code, term.dtype, term.loops)

    def _number(self, number: float | Expr, dtype: torch.dtype) -> Term:
        if not isinstance(number, Expr):
            return constant(number, dtype)
        # Arithmetic on sizes alone may pass 32 bits where no index does, so the host does it.
        writer = self.writer
        x = writer.index(number) if number.variables else Term(writer.size_parameter(number), dtype)
        return convert(writer.assign(f"tl.cast({x.code}, tl.int64)", torch.int64, x.loops), dtype)

    def _number_input(self, value: Input) -> Term:
        """A scalar argument. Triton would narrow a float to fp32, so the host passes its bits."""
        code = f"tl.cast({self.writer.pointers[value]}, tl.int64)"
        if value.dtype.is_floating_point:
            code += ".to(tl.float64, bitcast=True)"
        dtype = torch.float64 if value.dtype.is_floating_point else torch.int64
        return convert(self.writer.assign(code, dtype, frozenset()), value.dtype)

    def _load(self, value: Value, at: Index, guards: Guards) -> Term:
        writer = self.writer
        offset = writer.schedule.scheduler.offset_to_load(value, at)
        if not guards and (tile := load_tile(writer, value, offset)):
            return tile
        mask = writer.mask_for(writer.index(offset).loops, guards)
        address = writer.address(value, offset, mask.loops if mask else frozenset())
        zero = 0.0 if value.dtype in QUARTER_FLOATS else 0
        parts, is_turned = [address, *([mask] if mask else [])], writer.hides_a_run(offset)
        arguments = writer.arguments(parts, transposed=is_turned)
        code = f"tl.load({arguments}, other={zero})" if mask else f"tl.load({arguments})"
        code = f"tl.trans({code})" if is_turned else code
        return writer.assign(code, value.dtype, loops_of(parts))

    def _checked(self, node: Node, axis: int, index: Term, guards: Guards) -> tuple[Term, Term]:
        """A gather's or a scatter's index, and where it is in range."""
        writer, extent = self.writer, node.operands[0].shape[axis]
        size = writer.index(extent).code
        index = writer.assign(f"tl.cast({index.code}, tl.int64)", torch.int64, index.loops)
        if node.attrs["wrap"]:
            code = f"tl.where({index.code} < 0, {index.code} + ({size}), {index.code})"
            index = writer.assign(code, index.dtype, index.loops)
        code = f"({index.code} >= 0) & ({index.code} < {size})"
        is_valid = writer.assign(code, torch.bool, index.loops, "valid")
        message = f"an index is out of range for axis {axis}, of size {extent}"
        self.require(node, is_valid, guards, message)
        return index, is_valid

    def _check_divisor(self, node: Node, divisor: Term, guards: Guards) -> None:
        writer = self.writer
        if self._known.runs_on_a_cpu and not divisor.number:
            is_valid = writer.assign(f"{divisor.code} != 0", torch.bool, divisor.loops, "valid")
            self.require(node, is_valid, guards, DIVISION_BY_ZERO)

    def require(self, node: Node, is_valid: Term, guards: Guards, message: str) -> None:
        """Assert that `is_valid` holds in each lane that is in use."""
        active = self.writer.mask_for(is_valid.loops, guards)
        code = f"{is_valid.code} | ~{active.code}" if active else is_valid.code
        if (key := f"{message}: {code}") not in self.writer.memo:
            loops = loops_of([is_valid, active or is_valid])
            test = self.writer.memo[key] = Term(code, torch.bool, loops)
            self.writer.require(test, f"{message} ({node.line})" if node.line else message)
