"""Python's operators, shared by IR values and by the builder's variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

from triweld.support.errors import TriweldError

T = TypeVar("T", bound="Operators")


def _binary(name: str, reflected: bool = False) -> Callable[[T, Any], T]:
    def method(self: T, other: Any) -> T:
        return self._operate(name, *((other, self) if reflected else (self, other)))

    return method


class Operators:
    """A mixin that maps operators to ops by name. `==` stays identity, so values can be keys."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves `numpy_scalar * value` to us

    def _operate(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", True)
    __lt__, __le__ = _binary("less_than"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater_than"), _binary("greater_equal")

    def __neg__(self) -> Self:
        return self._operate("negative", self)

    def __abs__(self) -> Self:
        return self._operate("abs", self)

    def __invert__(self) -> Self:
        return self._operate("bitwise_not", self)

    def __bool__(self) -> bool:
        raise TriweldError(
            f"{self!r} has no truth value until the program runs",
            hint="choose between values with select(condition, x, y)",
        )
