"""Lowerings of the factorisations and solvers of small matrices, written out entry by entry.

They become pointwise ops over the batch, where LAPACK would be called for each matrix. Pivots and
`info` count from 1, as in LAPACK. Larger matrices are left to torch, and so is raising an error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from triweld.frontend.aten.creation import filled
from triweld.frontend.aten.table import Decline, Types, aten, broadcastable, lowers
from triweld.graph.nodes import Value, as_value
from triweld.graph.ops.arithmetic import sign
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.lookup import take
from triweld.graph.ops.memory import alias, materialize
from triweld.graph.ops.pointwise import converted, equal, log, select, sqrt, subtract
from triweld.graph.ops.views import concat, expanded, narrow, reshaped, transpose
from triweld.graph.symbolic.expressions import product
from triweld.graph.symbolic.indexing import dense_strides
from triweld.graph.types import TensorType

Vector = list[Value]  # each element has the shape of the batch
Matrix = list[Vector]  # by columns
_TOO_MANY_ENTRIES = 36  # from 6 by 6 on, the ops overflow several kernels, and LAPACK is as quick
_LONGEST_SIDE = 8  # bounds the permutation of a tall matrix


def _split(x: Value, length: int) -> Vector:
    """The slices along the first axis."""
    return [reshaped(narrow(x, axis=0, start=k, length=1), x.shape[1:]) for k in range(length)]


def _sides(a: Value) -> tuple[int, int]:
    """The numbers of rows and columns, if they are fixed and small."""
    m, n = a.shape[-2:]
    if not (isinstance(m, int) and isinstance(n, int)):
        raise Decline
    if max(m, n) > _LONGEST_SIDE or m * n >= _TOO_MANY_ENTRIES:
        raise Decline
    return m, n


def _entries(a: Value, out: TensorType | None = None) -> Matrix:
    """The entries of `a`, ready to broadcast to the batch of the result `out`."""
    (m, n), out = _sides(a), out or a.type
    if a.dtype != out.dtype or a.dtype not in (torch.float32, torch.float64):
        raise Decline
    a = broadcastable(a, (*out.shape[:-2], m, n))
    a = transpose(a, order=(a.rank - 1, a.rank - 2, *range(a.rank - 2)))
    return [_split(column, m) for column in _split(a, n)]


def _transposed(a: Matrix, wanted: bool = True) -> Matrix:
    return [list(row) for row in zip(*a)] if wanted else a


def _joined(out: TensorType, entries: Sequence[Any], rank: int) -> Value:
    """A result, from the entries of its last `rank` axes in row-major order."""
    if out.numel == 0:
        return filled(out, 0)
    batch = out.shape[: len(out.shape) - rank]
    parts = [expanded(converted(broadcastable(x, batch), out.dtype), batch) for x in entries]
    if len(parts) > 1 and product(batch) != 1:
        # One kernel stores the entries, since a concat would compute what they share once for each.
        # They stay apart in memory, so that all vectors run along the batch.
        whole = materialize(concat(*(reshaped(materialize(x), (1, *batch)) for x in parts), axis=0))
        steps = dense_strides((*out.shape[len(batch) :], *batch))
        strides, given = steps[rank:] + steps[:rank], dense_strides(whole.shape)
        return alias(whole, shape=out.shape, strides=strides, offset=0, of=given)
    y, places = parts[0], iota(size=len(parts))
    for place, x in enumerate(parts[1:], 1):
        y = select(equal(places, place), x, y)
    return reshaped(y, out.shape)


def _matrix(out: TensorType, a: Sequence[Sequence[Any]]) -> Value:
    return _joined(out, [x for row in zip(*a) for x in row], 2)


def _info(out: TensorType, failures: Vector) -> Value:
    """The number of the first step that failed, or 0."""
    steps = reversed(list(enumerate(failures, 1)))
    return _joined(out, [reduce(lambda info, x: select(x[1], x[0], info), steps, as_value(0))], 0)


def _number(n: int) -> Value:
    return fill_constant(shape=(), value=n, dtype=torch.int32)


def _swapped(x: Vector, k: int, pivot: Value, start: int = 0) -> Vector:
    """`x` with element `k` exchanged for the pivot's, which is not before `start`."""
    y = list(x)
    for i in sorted({*range(start, len(x))} - {k}):
        is_pivot = equal(pivot, i + 1)
        y[k], y[i] = select(is_pivot, x[i], y[k]), select(is_pivot, x[k], x[i])
    return y


def _permutation(pivots: Vector, size: int) -> Matrix:
    """The bools of the matrix that takes a column through all the exchanges."""
    order = list(map(_number, range(size)))
    for k, pivot in enumerate(pivots):
        order = _swapped(order, k, pivot)
    return [[equal(source, j) for source in order] for j in range(size)]


def _given_permutation(lu: Value, pivots: Value, out: TensorType) -> Matrix:
    """`_permutation` of a user's pivots. One outside the matrix is an index out of range."""
    m, n = _sides(lu)
    if pivots.shape != (*lu.shape[:-2], min(m, n)):
        raise Decline
    pivots = broadcastable(pivots, (*out.shape[:-2], min(m, n)))
    steps = _split(transpose(pivots, order=(-1, *range(pivots.rank - 1))), min(m, n))
    return _permutation([converted(take(iota(size=m), x - 1), x.dtype) + 1 for x in steps], m)


def _factor(a: Matrix) -> tuple[Matrix, Vector]:
    """LU with partial pivoting: both factors in one matrix, and the pivots."""
    pivots = []
    for k in range(min(len(a), len(_transposed(a)))):
        pivot, largest = _number(k + 1), abs(a[k][k])
        for number, size in enumerate(map(abs, a[k][k + 1 :]), k + 2):
            is_larger = size > largest
            pivot, largest = select(is_larger, number, pivot), select(is_larger, size, largest)
        pivots.append(pivot)
        a = [_swapped(column, k, pivot, k) for column in a]
        divisor = select(equal(largest, 0), 1, a[k][k])
        a[k][k + 1 :] = below = [x / divisor for x in a[k][k + 1 :]]
        for column in a[k + 1 :]:
            column[k + 1 :] = [x - y * column[k] for x, y in zip(column[k + 1 :], below)]
    return a, pivots


def _zeros(lu: Matrix, pivots: Vector) -> Vector:
    return [equal(lu[k][k], 0) for k in range(len(pivots))]


def _factors(outs: Types, lu: Matrix, pivots: Vector) -> Vector:
    """The factors, the pivots and, if there is a third result, `info`."""
    zeros = _zeros(lu, pivots)
    return [_matrix(outs[0], lu), _joined(outs[1], pivots, 1), *(_info(x, zeros) for x in outs[2:])]


def _substitute(a: Matrix, b: Matrix, upper: bool, unit: bool = False) -> Matrix:
    """Solve a triangular system."""

    def solved(column: Vector) -> Vector:
        x: dict[int, Value] = {}
        for i in sorted(range(len(column)), reverse=upper):
            rest = reduce(subtract, (a[j][i] * x[j] for j in x), column[i])
            x[i] = rest if unit else rest / a[i][i]
        return [x[i] for i in sorted(x)]

    return list(map(solved, b))


def _permuted(p: Matrix, b: Matrix) -> Matrix:
    def picked(hits: Vector, column: Vector) -> Value:
        return reduce(lambda y, x: select(*x, y), zip(hits[1:], column[1:]), column[0])

    return [[picked(row, column) for row in _transposed(p)] for column in b]


def _solve(lu: Matrix, p: Matrix, b: Matrix, left: bool, adjoint: bool = False) -> Matrix:
    """Solve `A X = B`, or else `X A = B`, given the factors of `A` or of its `adjoint`."""
    b = _transposed(b, not left)
    if left != adjoint:
        x = _substitute(lu, _substitute(lu, _permuted(p, b), False, unit=True), True)
    else:
        lu, p = _transposed(lu), _transposed(p)
        x = _permuted(p, _substitute(lu, _substitute(lu, b, False), True, unit=True))
    return _transposed(x, not left)


def _decline_options(pivot: bool = True, check_errors: bool = False) -> None:
    if check_errors or not pivot:
        raise Decline


@lowers(aten.linalg_lu_factor_ex.default)
def lu_factor(outs: Types, a: Value, **options: bool) -> Vector:
    _decline_options(**options)
    return _factors(outs, *_factor(_entries(a)))


def _unpacked(outs: Types, lu: Matrix, p: Matrix) -> Vector:
    rank = min(len(lu), len(p))
    lower = [[0] * k + [1, *lu[k][k + 1 :]] for k in range(rank)]
    upper = [[*column[: k + 1], *[0] * rank][:rank] for k, column in enumerate(lu)]
    return [_matrix(outs[0], _transposed(p)), _matrix(outs[1], lower), _matrix(outs[2], upper)]


@lowers(aten.linalg_lu.default)
def lu_apart(outs: Types, a: Value, **options: bool) -> Vector:
    _decline_options(**options)
    lu, pivots = _factor(_entries(a))
    return _unpacked(outs, lu, _permutation(pivots, _sides(a)[0]))


@lowers(aten.lu_unpack.default)
def lu_unpack(outs: Types, lu: Value, pivots: Value, data: bool, permutation: bool) -> Vector:
    p = _given_permutation(lu, pivots, lu.type) if permutation else _permutation([], _sides(lu)[0])
    return _unpacked(outs, _entries(lu), p)


def _signed_diagonal(lu: Matrix, pivots: Vector) -> Vector:
    return [select(equal(x, k + 1), lu[k][k], -lu[k][k]) for k, x in enumerate(pivots)]


@lowers(aten._linalg_det.default)
def det(outs: Types, a: Value) -> Vector:
    factors = _factor(_entries(a))
    y = math.prod(_signed_diagonal(*factors))
    return [_joined(outs[0], [y], 0), *_factors(outs[1:], *factors)]


@lowers(aten._linalg_slogdet.default)
def slogdet(outs: Types, a: Value) -> Vector:
    terms = _signed_diagonal(*(factors := _factor(_entries(a))))
    results = math.prod(map(sign, terms)), sum(log(abs(x)) for x in terms)
    return [*(_joined(out, [y], 0) for out, y in zip(outs, results)), *_factors(outs[2:], *factors)]


@lowers(aten.linalg_inv_ex.default)
def inverse(outs: Types, a: Value, **options: bool) -> Vector:
    _decline_options(**options)
    lu, pivots = _factor(_entries(a))
    b = [[converted(x, a.dtype) for x in column] for column in _permutation(pivots, len(lu))]
    x = _substitute(lu, _substitute(lu, b, False, unit=True), True)
    return [_matrix(outs[0], x), _info(outs[1], _zeros(lu, pivots))]


@lowers(aten._linalg_solve_ex.default)
def solve(outs: Types, a: Value, b: Value, left: bool = True, **options: bool) -> Vector:
    _decline_options(**options)
    out = outs[0]
    if len(out.shape) < a.rank:  # `b` holds vectors
        out, b = TensorType(out.dtype, (*out.shape, 1)), reshaped(b, (*b.shape, 1))
    lu, pivots = _factor(_entries(a, out))
    x = _solve(lu, _permutation(pivots, len(lu)), _entries(b, out), left)
    return [reshaped(_matrix(out, x), outs[0].shape), *_factors(outs[1:], lu, pivots)]


@lowers(aten.linalg_lu_solve.default)
def lu_solve(
    out: TensorType, a: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False
) -> Value:
    lu, p = _entries(a, out), _given_permutation(a, pivots, out)
    return _matrix(out, _solve(lu, p, _entries(b, out), left, adjoint))


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    out: TensorType, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    triangle, columns = (_transposed(_entries(x, out), not left) for x in (a, b))
    x = _substitute(triangle, columns, upper == left, unitriangular)
    return _matrix(out, _transposed(x, not left))


@lowers(aten.triangular_solve.default)
def triangular_solve(outs: Types, b: Value, a: Value, upper: bool, *flags: bool) -> Vector:
    is_transposed, unit = flags
    triangle = _transposed(_entries(a, outs[0]), is_transposed)
    x = _substitute(triangle, _entries(b, outs[0]), upper != is_transposed, unit)
    return [_matrix(outs[0], x), expanded(broadcastable(a, outs[1].shape), outs[1].shape)]


@lowers(aten.linalg_cholesky_ex.default)
def cholesky(outs: Types, a: Value, upper: bool = False, **options: bool) -> Vector:
    """As in LAPACK, what follows a failure stays as it was given."""
    _decline_options(**options)
    lower: Matrix = []
    failures, is_sound = [], as_value(True)
    for k, given in enumerate(_transposed(_entries(a), upper)):
        peak, *rest = (
            reduce(subtract, (column[i] * column[k] for column in lower), given[i])
            for i in range(k, len(given))
        )
        diagonal = select(is_sound, select(peak > 0, sqrt(peak), peak), given[k])
        failures.append(~(is_sound := is_sound & (peak > 0)))
        below = (select(is_sound, x / diagonal, y) for x, y in zip(rest, given[k + 1 :]))
        lower.append([*[as_value(0)] * k, diagonal, *below])
    return [_matrix(outs[0], _transposed(lower, upper)), _info(outs[1], failures)]


@lowers(aten.cholesky_solve.default)
def cholesky_solve(out: TensorType, b: Value, factor: Value, upper: bool) -> Value:
    lower = _transposed(_entries(factor, out), upper)
    halfway = _substitute(lower, _entries(b, out), False)
    return _matrix(out, _substitute(_transposed(lower), halfway, True))
