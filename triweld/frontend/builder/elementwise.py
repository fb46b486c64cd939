"""Builder methods that work element by element, with torch's broadcasting and promotion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from triweld.frontend.builder.core import BuilderCore, DTypeLike, Operand
from triweld.frontend.builder.variable import Variable
from triweld.graph.nodes import Op, Value
from triweld.graph.ops import activations as act
from triweld.graph.ops import arithmetic as a
from triweld.graph.ops import pointwise as p
from triweld.graph.ops import statistics
from triweld.graph.ops.views import reshaped
from triweld.graph.types import is_integer
from triweld.support.errors import ShapeError, TriweldError

Bound = TypeVar("Bound", covariant=True)


class _UnaryCall(Protocol):
    def __call__(self, x: Variable) -> Variable: ...


class _BinaryCall(Protocol):
    def __call__(self, x: Operand, y: Operand, axis: int = -1) -> Variable: ...


class _Method(Protocol[Bound]):
    """A method's type with the names of its parameters, which `Callable` cannot give."""

    def __get__(self, builder: Any, owner: Any = None) -> Bound: ...


def _unary(op: Op) -> _Method[_UnaryCall]:
    def method(self: BuilderCore, x: Variable) -> Variable:
        return self._op(op, x)

    method.__name__, method.__doc__ = op.name, f"`{op.name}` of each element."
    return method


def _binary(op: Op) -> _Method[_BinaryCall]:
    def method(self: BuilderCore, x: Operand, y: Operand, axis: int = -1) -> Variable:
        return self._elementwise(op, *_lined_up(self._operand(x), self._operand(y), axis))

    method.__name__ = op.name
    method.__doc__ = f"""`{op.name}` of each pair of elements.

    The operand with fewer axes lines up with the other's from `axis` on, or by default at the end.
    """
    return method


def _lined_up(x: Value, y: Value, axis: int) -> list[Value]:
    spare = abs(x.rank - y.rank)
    if not is_integer(axis) or not -1 <= axis <= spare:
        raise ShapeError(f"{x.type} and {y.type} cannot line up at axis {axis!r}")
    ones = (1,) * (0 if axis == -1 else spare - axis)
    return [
        reshaped(value, value.shape + ones) if 0 < value.rank < other.rank else value
        for value, other in ((x, y), (y, x))
    ]


class ElementwiseOps(BuilderCore):
    identity, stop_gradient = _unary(a.identity), _unary(statistics.stop_gradient)
    negative, abs, sign = _unary(p.negative), _unary(p.absolute), _unary(a.sign)
    floor, ceil = _unary(p.floor), _unary(p.ceil)
    round, trunc = _unary(p.nearest), _unary(p.trunc)
    reciprocal, square = _unary(a.reciprocal), _unary(a.square)
    sqrt, rsqrt = _unary(p.sqrt), _unary(p.rsqrt)
    exp, exp2, expm1 = _unary(p.exp), _unary(p.exp2), _unary(p.expm1)
    log, log2, log10, log1p = _unary(p.log), _unary(p.log2), _unary(p.log10), _unary(p.log1p)
    sin, cos, tan = _unary(p.sin), _unary(p.cos), _unary(p.tan)
    asin, acos, atan = _unary(p.asin), _unary(p.acos), _unary(p.atan)
    sinh, cosh, tanh = _unary(p.sinh), _unary(p.cosh), _unary(p.tanh)
    asinh, acosh, atanh = _unary(p.asinh), _unary(p.acosh), _unary(p.atanh)
    erf, erfc, erfinv = _unary(p.erf), _unary(p.erfc), _unary(p.erfinv)
    relu, sigmoid, silu = _unary(act.relu), _unary(p.sigmoid), _unary(act.silu)
    relu6 = _unary(act.relu6)
    is_nan, is_inf, is_finite = _unary(a.is_nan), _unary(a.is_inf), _unary(a.is_finite)
    logical_not, bitwise_not = _unary(a.logical_not), _unary(p.bitwise_not)

    add, subtract = _binary(p.add), _binary(p.subtract)
    multiply, divide = _binary(p.multiply), _binary(p.divide)
    floor_divide, fmod = _binary(a.floor_divide), _binary(p.fmod)
    remainder = mod = _binary(a.remainder)
    maximum = max = _binary(p.maximum)
    minimum = min = _binary(p.minimum)
    pow, atan2 = _binary(a.raised), _binary(p.atan2)
    hypot, copysign = _binary(p.hypot), _binary(p.copysign)
    equal, not_equal = _binary(p.equal), _binary(p.not_equal)
    less_than, less_equal = _binary(p.less_than), _binary(p.less_equal)
    greater_than, greater_equal = _binary(p.greater_than), _binary(p.greater_equal)
    logical_and, logical_or = _binary(a.logical_and), _binary(a.logical_or)
    logical_xor, bitwise_xor = _binary(a.logical_xor), _binary(p.bitwise_xor)
    bitwise_and, bitwise_or = _binary(p.bitwise_and), _binary(p.bitwise_or)
    left_shift, right_shift = _binary(a.left_shift), _binary(a.right_shift)

    def cast(self, x: Variable, dtype: DTypeLike) -> Variable:
        return self._op(p.cast, x, dtype=dtype)

    def select(self, condition: Variable, true_value: Operand, false_value: Operand) -> Variable:
        choices = map(self._operand, (true_value, false_value))
        return self._elementwise(p.select, self._tensor(condition), *choices)

    def isclose(
        self,
        x: Operand,
        y: Operand,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> Variable:
        """Whether `|x - y| <= atol + rtol * |y|`, as in torch."""
        operands = map(self._operand, (x, y))
        return self._elementwise(
            a.isclose, *operands, rtol=rtol, atol=atol, equal_nan=bool(equal_nan)
        )

    def scale(
        self, x: Variable, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
    ) -> Variable:
        """`x * scale + bias`, or `(x + bias) * scale`."""
        return self._op(a.scale, x, scale=scale, bias=bias, bias_after_scale=bias_after_scale)

    def clip(self, x: Variable, min: Operand | None = None, max: Operand | None = None) -> Variable:
        if min is None and max is None:
            raise TriweldError("clip needs a min, a max or both")
        bounds = [x if min is None else min, *[max] * (max is not None)]
        return self._elementwise(a.clip, self._tensor(x), *map(self._operand, bounds))

    def sum(self, xs: Sequence[Variable]) -> Variable:
        """The elementwise sum of several variables; `reduce_sum` sums within one."""
        if not isinstance(xs, Sequence) or not xs:
            raise TriweldError("sum adds a list of variables", hint="reduce_sum sums along axes")
        first, *others = self._tensors(xs)
        return self._record(sum(others, first))

    def gelu(self, x: Variable, approximate: str = "none") -> Variable:
        """The erf form, or with `approximate="tanh"` the tanh form."""
        return self._op(act.gelu, x, approximate=approximate)

    def leaky_relu(self, x: Variable, negative_slope: float = 0.01) -> Variable:
        return self._op(act.leaky_relu, x, negative_slope=negative_slope)

    def softplus(self, x: Variable, beta: float = 1.0, threshold: float = 20.0) -> Variable:
        return self._op(act.softplus, x, beta=beta, threshold=threshold)
