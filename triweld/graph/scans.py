"""A scan over tuples of tensors, with the user's own combining code.

The *combiner* is a program of scalars: it makes one tuple from an earlier and a later one.
It has to be associative, and needs no identity. The op holds it as text, so it prints, compares and
is saved like any attribute. One op gives one `result` of the tuple, and a kernel shares their work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from triweld.graph.autodiff import gradients
from triweld.graph.eager.evaluate import run_program
from triweld.graph.nodes import Input, Node, Value, as_value
from triweld.graph.ops.composite import decomposed
from triweld.graph.ops.creation import fill_constant, filled_like, number_in
from triweld.graph.ops.pointwise import Pointwise, add, converted, equal, select
from triweld.graph.ops.reductions import Scan, positions
from triweld.graph.ops.views import broadcast_to, expanded, flip, narrow, overlay, reshape
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import larger, smaller
from triweld.graph.text.parser import read_text
from triweld.graph.types import TensorType, widened
from triweld.support.errors import DTypeError, ShapeError, TriweldError

Values = Sequence[Value]
Entry = tuple[int, int]


def combiner_of(node: Node) -> Program:
    return read_text(node.attrs["combine"])


def combiner_text(dtypes: Sequence[torch.dtype], combine: Callable[[Values, Values], Any]) -> str:
    """The text of the combiner that calling `combine` on scalars of these dtypes traces."""
    earlier, later = (
        [Input(f"{side}{k}", TensorType(dtype, ())) for k, dtype in enumerate(dtypes)]
        for side in "ab"
    )
    results = map(converted, map(as_value, combine(earlier, later)), dtypes)
    return on_one_line(dce(decomposed(Program("combine", [*earlier, *later], results))))


def on_one_line(program: Program) -> str:
    header, *statements = map(str.strip, str(program).splitlines())
    return f"{header} {'; '.join(statements)}"


def closed_combiner(program: Program) -> str:
    """The text for a program that takes two tuples, and then tensors that it has captured.

    Those do not vary along the scan, so they ride along as further members of the tuple.
    """
    count = len(program.outputs)

    def combine(earlier: Values, later: Values) -> list[Value]:
        given = map(converted, [*earlier[:count], *later], (x.dtype for x in program.inputs))
        return [*applied(program, list(given)), *later[count:]]

    return combiner_text([widened(x.dtype) for x in program.inputs[count:]], combine)


def restricted(combine: str, results: Iterable[int]) -> tuple[list[int], str]:
    """The members of the tuple that these results depend on, and the combiner of those alone."""
    combiner, members, needed = read_text(combine), list[int](), set(results)
    count = len(combiner.outputs)
    while members != sorted(needed):
        members = sorted(needed)
        part = dce(combiner.replace(outputs=[combiner.outputs[k] for k in members]))
        read = {*part.outputs, *(x for node in part for x in node.operands)}
        needed |= {k % count for k, x in enumerate(part.inputs) if x in read}
    inputs = [x for k, x in enumerate(part.inputs) if k % count in needed]
    program, dtypes = Program("combine", inputs, part.outputs), [x.dtype for x in part.outputs]
    return members, combiner_text(dtypes, lambda a, b: applied(program, [*a, *b]))


def scanned(xs: Values, combine: str, axis: int) -> list[Value]:
    return [associative_scan(*xs, combine=combine, axis=axis, result=k) for k in range(len(xs))]


def applied(program: Program, arguments: Values) -> list[Value]:
    """What a program of elementwise ops gives for arguments of another shape."""
    values: dict[Value, Value] = dict(zip(program.inputs, arguments, strict=True))
    program = dce(decomposed(program))
    for node in program:
        operands = [values.get(x, x) for x in node.operands]
        if isinstance(node.op, Pointwise):  # a scalar ranks lower in type promotion than a tensor
            dtypes = zip(operands, node.op.input_dtypes(node))
            operands = [x if x.weak else converted(x, dtype) for x, dtype in dtypes]
            values[node.result] = node.op(*operands, **node.attrs)
        elif node.op is fill_constant:
            values[node.result] = fill_constant(**node.attrs | {"shape": ()})
        elif node.op is broadcast_to or (node.op is reshape and node.result.type.numel == 1):
            values[node.result] = operands[0]
        else:
            raise TriweldError(f"a scan combines element by element, and not with {node.op.name}")
    return [values[x] for x in program.outputs]


def _infer(*xs: Value, combine: str, axis: int, result: int = 0) -> TensorType:
    if any(x.shape != xs[0].shape or x.weak for x in xs) or result not in range(len(xs)):
        raise ShapeError(f"a scan has no result {result} for {', '.join(str(x.type) for x in xs)}")
    if narrow_floats := [x for x in xs if x.dtype != widened(x.dtype)]:
        raise DTypeError(f"a scan combines in at least fp32, and not {narrow_floats[0].type}")
    combiner, scalars = read_text(combine), [TensorType(x.dtype, ()) for x in xs]
    is_elementwise = all(isinstance(x.op, Pointwise) or x.op is fill_constant for x in combiner)
    types = [x.type for x in (*combiner.inputs, *combiner.outputs) if not x.weak]
    is_typed = types == scalars * 3 and len(combiner.outputs) == len(xs)
    if not (is_elementwise and is_typed) or combiner.symbols:
        listed = ", ".join(map(str, scalars))
        raise TriweldError(f"a combiner has pointwise ops, takes ({listed}) twice, and gives one")
    return xs[result].type


def _reference(*xs: torch.Tensor, combine: str, axis: int, result: int) -> torch.Tensor:
    """The scan by Hillis and Steele's method: each round doubles how far back it reaches."""
    combiner, totals, reach = read_text(combine), [x.movedim(axis, 0) for x in xs], 1
    while reach < len(totals[0]):
        arguments = [*(x[:-reach] for x in totals), *(x[reach:] for x in totals)]
        combined = run_program(combiner, arguments, {}, xs[0].device)
        pairs = zip(totals, combined)
        totals = [torch.cat([x[:reach], new.expand_as(x[reach:])]) for x, new in pairs]
        reach *= 2
    return totals[result].movedim(0, axis).clone(memory_format=torch.contiguous_format)


def scan_gradients(
    dy: Value, y: Value, *xs: Value, combine: str, axis: int, result: int
) -> list[Value | None]:
    """A scan's gradients. The adjoints of `y` obey a linear recurrence, which is scanned back."""
    count, jacobian = len(xs), _Jacobian(read_text(combine))
    ys = scanned(xs, combine, axis)
    ys[result] = y
    ahead = jacobian.at([*ys, *(shifted(x, axis, forward=False) for x in xs)])
    steps = {(given, made): slope for (made, given), slope in ahead.items() if given < count}
    adjoints = _adjoints(dy, result, steps, axis, jacobian.times)
    here = jacobian.at([*(shifted(each, axis, forward=True) for each in ys), *xs])
    found: list[Value | None] = []
    for k in range(count):
        terms = [
            jacobian.times(here[j, count + k], x)
            for j, x in adjoints.items()
            if (j, count + k) in here
        ]
        is_reached = terms or k in adjoints
        first, later = adjoints.get(k, 0.0), _total(terms)
        found.append(select(positions(dy, axis) > 0, later, first) if is_reached else None)
    return found


class _Jacobian:
    """The combiner's derivatives that are not always zero, by its output and then its input."""

    def __init__(self, combiner: Program) -> None:
        floats = {k: x for k, x in enumerate(combiner.inputs) if x.dtype.is_floating_point}
        slopes = {
            (j, k): slope
            for j, made in enumerate(combiner.outputs)
            if j in floats
            for k, slope in zip(floats, gradients([made], list(floats.values()), [None]))
            if number_in(slope) != 0
        }
        self.entries, self.program = list(slopes), Program("f", combiner.inputs, slopes.values())
        self._selects = any(node.op is select for node in decomposed(self.program))

    def times(self, slope: Value, x: Value) -> Value:
        """`slope * x`. If the combiner selects, a zero slope stops even an infinity or a NaN."""
        return select(equal(slope, 0), 0, slope * x) if self._selects else slope * x

    def at(self, arguments: Values) -> dict[Entry, Value]:
        return dict(zip(self.entries, applied(self.program, arguments)))


def _adjoints(
    dy: Value,
    result: int,
    steps: dict[Entry, Value],
    axis: int,
    times: Callable[[Value, Value], Value],
) -> dict[int, Value]:
    """The adjoint of each member of the tuple, by a reversed scan that composes affine maps.

    `steps[i, j]` times adjoint `j` goes into adjoint `i` of the element before. The scan carries
    only the entries that can be other than zero.
    """
    reached = set(steps)
    for _ in range(len(steps).bit_length()):
        reached |= {
            (i, k) for (i, j), (also, k) in itertools.product(reached, reached) if j == also
        }
    rows = sorted({result, *(i for i, j in reached if j == result)})
    entries = sorted((i, j) for i, j in reached if i in rows and j in rows)
    if not entries:
        return {result: dy}
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in steps.values()), dy.dtype)
    keys = [*entries, *((i, -1) for i in rows)]  # the offsets are one more column

    def compose(first: Values, then: Values) -> list[Value]:
        a, b = dict(zip(keys, first)), dict(zip(keys, then))
        paths = (
            [times(b[i, j], a[j, k]) for j in rows if (i, j) in b and (j, k) in a] for i, k in keys
        )
        return [_total(x + [b[key]] * (key[1] < 0)) for key, x in zip(keys, paths)]

    given, zeros = steps | {(result, -1): dy}, filled_like(dy, 0)
    maps = [converted(expanded(given.get(key, zeros), dy.shape), dtype) for key in keys]
    backward = [flip(x, axes=axis) for x in maps]
    totals = scanned(backward, combiner_text([dtype] * len(keys), compose), axis)
    return {i: flip(total, axes=axis) for i, total in zip(rows, totals[len(entries) :])}


def shifted(x: Value, axis: int, forward: bool) -> Value:
    """`x` moved by one element along `axis`. The one at the open end keeps its own value."""
    one, rest = smaller(1, x.shape[axis]), larger(x.shape[axis] - 1, 0)
    moved = narrow(x, axis=axis, start=0 if forward else one, length=rest)
    return overlay(x, moved, axis=axis, start=one if forward else 0)


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(add, list(terms) or [as_value(0.0)])


associative_scan = Scan(
    "associative_scan", None, infer=_infer, reference=_reference, gradient=scan_gradients
)
