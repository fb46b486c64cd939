"""Interval arithmetic over a block of scores, for the values that a mask is made from.

The bounds are themselves IR values, in the variables `m_first`, `m_last`, `j_first` and `j_last`
that delimit the block. So a kernel can compute them. None means that no bound is known.
The bounds of a loaded value, such as a cache's position, are inputs that the kernel has to fill in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triweld.graph.nodes import Input, Literal, Node, Read, Value, as_value
from triweld.graph.ops import pointwise as p
from triweld.graph.ops.creation import fill_constant, iota, number_in
from triweld.graph.ops.parts import zero_extend
from triweld.graph.ops.views import look_through_views
from triweld.graph.program import collect, producers
from triweld.graph.symbolic.expressions import (
    Atom,
    Expr,
    Size,
    atoms_of,
    by_variable,
    variable,
    variables_of,
)
from triweld.graph.symbolic.indexing import Index
from triweld.graph.types import QUARTER_FLOATS, TensorType

Bounds = tuple[Value, Value]  # for a bool: whether it surely holds, and whether it may
MOST_DEPTH = 48
NARROWEST_CELL = 16  # of a block table; a narrower one would take too many loads for a block
_MONOTONE = (p.add, p.maximum, p.minimum, p.bitwise_and, p.bitwise_or, p.floor, p.ceil, p.trunc)
# Each comparison as "less than": the order of its operands for that, the op, and its negation.
_ORDERS = {
    p.less_than: (1, p.less_than, p.greater_equal),
    p.less_equal: (1, p.less_equal, p.greater_than),
    p.greater_than: (-1, p.less_than, p.greater_equal),
    p.greater_equal: (-1, p.less_equal, p.greater_than),
}


class LoadedBound(Input):
    """The least or the most that a tensor holds over a block."""

    __slots__ = ("read",)

    def __init__(self, end: str, read: Read) -> None:
        super().__init__(end, TensorType(read.value.dtype, ()))
        self.read = read


def cell_width(at: Index, loop: str) -> int:
    """How many steps of `loop` read one element, if the index has it only in a quotient. Else 1."""
    atoms = {atom for i in at for atom in atoms_of(i) if loop in atom.variables}
    if len(atoms) != 1 or (atom := atoms.pop()).kind != "//" or not isinstance(atom.args[1], int):
        return 1
    moving = {
        x: by for x, by in by_variable(atom.args[0]).items() if loop in variables_of([Expr({x: 1})])
    }
    is_plain = [(len(x), x[0].kind, by) for x, by in moving.items()] == [(1, "variable", 1)]
    return atom.args[1] if is_plain else 1


def is_a_block_table(value: Value, at: Index) -> bool:
    """Whether it has one integer for each block of scores, as a FlexAttention `BlockMask` has."""
    loops = variables_of(at) - {"b"}
    is_coarse = all(cell_width(at, loop) >= NARROWEST_CELL for loop in loops)
    return {"j"} <= loops <= {"m", "j"} and is_coarse and not value.dtype.is_floating_point


def loaded_bounds(tests: Sequence[Value]) -> list[LoadedBound]:
    operands = (x for node in collect(producers(tests), {}) for x in node.operands)
    return [x for x in dict.fromkeys([*tests, *operands]) if isinstance(x, LoadedBound)]


def _number(number: Any, dtype: torch.dtype) -> Value:
    return fill_constant(shape=(), value=number, dtype=dtype)


def _hull(*ends: Value) -> Bounds:
    return functools.reduce(p.minimum, ends), functools.reduce(p.maximum, ends)


def memoised(method: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a method by element, past views. It gives None at a depth that no real mask has."""

    def visit(self: Intervals, value: Value, at: Index, *rest: Any) -> Any:
        key = (method, *look_through_views(value, at), *rest)
        if key not in self.memo and self.depth < MOST_DEPTH:
            self.depth += 1
            self.memo[key] = method(self, *key[1:])
            self.depth -= 1
        return self.memo.get(key)

    return visit


class Intervals:
    """Bounds over a block. With `loaded_keys`, also of tensors with an element for each key."""

    def __init__(self, loaded_keys: bool = False) -> None:
        self.loaded_keys = loaded_keys
        self.memo: dict[Any, Any] = {}
        self.depth = 0
        self.depends_on_keys = False  # whether any bound so far has `j` in it

    @memoised
    def bounds(self, value: Value, at: Index) -> Bounds | None:
        node = value.node
        if isinstance(value, Literal):
            return value, value
        if node is not None and node.op is fill_constant:
            return (only := _number(node.attrs["value"], value.dtype)), only
        if node is not None and node.op is iota:
            return self._of_index(at[0])
        if node is None:
            return self._of_a_tensor(value, at)
        if node.op is zero_extend:
            return self._of_padding(node, at)
        is_integer = not value.dtype.is_floating_point and value.dtype != torch.bool
        wraps_easily = is_integer and value.dtype.itemsize < 4
        if not isinstance(node.op, p.Pointwise) or wraps_easily:
            return None
        found = [self.bounds(*read) for read in operand_reads(node, at)]
        if node.op in (p.bitwise_and, p.bitwise_or) and value.dtype == torch.bool and any(found):
            either = _number(False, torch.bool), _number(True, torch.bool)
            found = [ends or either for ends in found]
        if not all(found):
            return None
        operands = [
            (p.converted(ends[0], dtype), p.converted(ends[1], dtype))
            for ends, dtype in zip(found, node.op.input_dtypes(node))
        ]
        ends = _of_op(node, operands, found[0])
        ends = ends and (p.converted(ends[0], value.dtype), p.converted(ends[1], value.dtype))
        return _unless_wrapped(node, found, ends) if ends and is_integer else ends

    def _of_a_tensor(self, value: Value, at: Index) -> Bounds | None:
        loops, dtype = variables_of(at), value.dtype
        is_a_position = dtype in (torch.int32, torch.int64) and loops <= {"b", "m"}
        is_a_mask = self.loaded_keys and "j" in loops and loops <= {"b", "j"}
        is_a_mask |= is_a_block_table(value, at)
        if value.weak or dtype in QUARTER_FLOATS or not (is_a_position or is_a_mask):
            return None
        self.depends_on_keys |= is_a_mask
        return LoadedBound("least", Read(value, at)), LoadedBound("most", Read(value, at))

    def _of_padding(self, node: Node, at: Index) -> Bounds | None:
        zero = _number(0, node.result.dtype)
        if not (reads := zero_extend.reads(node, at)):
            return zero, zero
        ((value, index, conditions),) = reads
        ends, margins = self.bounds(value, index), list(map(self._of_index, conditions))
        if ends is None or None in margins:
            return None
        for margin, _ in filter(None, margins):
            least, most = _hull(*ends, zero)
            ends = p.select(margin >= 0, ends[0], least), p.select(margin >= 0, ends[1], most)
        return ends

    def _of_index(self, index: Size) -> Bounds | None:
        parts: list[Bounds] = []
        for atoms, weight in by_variable(index).items():
            if not any(atom.variables & {"m", "j"} for atom in atoms):
                fixed = _number(Expr({atoms: 1}) * weight if atoms else weight, torch.int64)
                parts.append((fixed, fixed))
            elif atoms[1:] or (ends := self._of_atom(atoms[0])) is None:
                return None
            else:
                by = _number(weight, torch.int64)
                parts.append(ends if weight == 1 else _hull(by * ends[0], by * ends[1]))
        lows, highs = zip(*parts or [(_number(0, torch.int64),) * 2])
        return functools.reduce(p.add, lows), functools.reduce(p.add, highs)

    def _of_atom(self, atom: Atom) -> Bounds | None:
        if atom.kind == "variable":
            self.depends_on_keys |= atom.name == "j"
            first, last = (
                variable(f"{atom.name}_{end}", atom.args[0]) for end in ("first", "last")
            )
            return _number(first, torch.int64), _number(last, torch.int64)
        inner = self._of_index(atom.args[0]) if atom.kind in ("//", "%") else None
        if inner is None:
            return None
        by = _number(atom.args[1], torch.int64)
        return _quotients(inner, by) if atom.kind == "//" else _remainders(inner, by)


def _unless_wrapped(node: Node, operands: list[Bounds], ends: Bounds) -> Bounds:
    """An integer's `ends`, or its dtype's if it may have wrapped around, as a hash does."""
    if node.op not in (p.cast, p.add, p.subtract, p.multiply, p.negative, p.absolute):
        return ends
    wide = [(p.converted(a, torch.float64), p.converted(b, torch.float64)) for a, b in operands]
    low, high = _of_op(node, wide, wide[0]) or (_number(math.inf, torch.float64),) * 2
    limits = torch.iinfo(node.result.dtype)
    fits = (low > limits.min / 2) & (high < limits.max / 2)
    return p.select(fits, ends[0], limits.min), p.select(fits, ends[1], limits.max)


def operand_reads(node: Node, at: Index) -> list[tuple[Value, Index]]:
    return [read[:2] for read in p.add.reads(node, at)]


def _quotients(ends: Bounds, by: Value) -> Bounds:
    return p.quotient(ends[0], by), p.quotient(ends[1], by)


def _remainders(ends: Bounds, by: Value) -> Bounds:
    """Bounds of a remainder, which has the dividend's sign and rises until the quotient steps."""
    (low, high), is_one_run = ends, p.equal(*_quotients(ends, by))
    least, most = p.select(low < 0, 1 - by, 0), p.select(high > 0, by - 1, 0)
    first, last = p.fmod(low, by), p.fmod(high, by)
    return p.select(is_one_run, first, least), p.select(is_one_run, last, most)


def _of_op(node: Node, operands: list[Bounds], unconverted: Bounds) -> Bounds | None:
    op: Any = node.op
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    is_bool, by = low.dtype == torch.bool, number_in(node.operands[-1])
    if op is p.cast and is_bool:
        zero = _number(0, unconverted[0].dtype) if not unconverted[0].weak else as_value(0)
        return _unequal(unconverted, (zero, zero))
    if op is p.cast:
        is_exact_enough = (
            low.dtype.is_floating_point or not node.operands[0].dtype.is_floating_point
        )
        return (low, high) if is_exact_enough else None
    if op in _MONOTONE and (is_bool or op.domain is not p.Domain.BITS):
        return op(*(ends[0] for ends in operands)), op(*(ends[1] for ends in operands))
    if op is p.negative or (op is p.bitwise_not and is_bool):
        return op(high), op(low)
    if op is p.subtract:
        return low - other_high, high - other_low
    if op is p.absolute:
        return p.maximum(p.maximum(low, -high), 0), p.maximum(-low, high)
    if op in _ORDERS:
        order, smaller, not_smaller = _ORDERS[op]
        (low, high), (other_low, other_high) = operands[::order]
        return smaller(high, other_low), ~not_smaller(low, other_high)
    if op in (p.not_equal, p.equal) or (op is p.bitwise_xor and is_bool):
        surely, maybe = _unequal(*operands)
        return (~maybe, ~surely) if op is p.equal else (surely, maybe)
    if op is p.select:
        (first_low, first_high), (least, most) = operands[1], _hull(*operands[1], *operands[2])
        return (
            p.select(low, first_low, p.select(high, least, other_low)),
            p.select(low, first_high, p.select(high, most, other_high)),
        )
    fixed = by if by is not None else number_in(node.operands[0])
    if op is p.multiply and (is_bool or (fixed is not None and math.isfinite(fixed))):
        return _hull(low * other_low, high * other_high)
    if by is not None and 0 < by < math.inf and op in (p.divide, p.quotient):
        return op(low, other_low), op(high, other_low)
    if by is not None and by > 0 and op is p.fmod and not low.dtype.is_floating_point:
        return _remainders(operands[0], other_low)
    return None


def _unequal(a: Bounds, b: Bounds) -> Bounds:
    return (a[1] < b[0]) | (a[0] > b[1]), ~(p.equal(a[0], b[1]) & p.equal(a[1], b[0]))
