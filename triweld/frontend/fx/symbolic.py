"""torch's symbolic integers as Triweld's sizes, and back. sympy ends here."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from triweld.fusion.targets.time_model import UNKNOWN_SIZE
from triweld.graph.symbolic import expressions
from triweld.graph.symbolic.expressions import Atom, Size
from triweld.graph.symbolic.indexing import Shape
from triweld.support.compat.of_torch import (
    example_value,
    expression_of,
    is_plain_integer,
    never_negative,
    range_of,
)

Getter = Callable[[Any], int]

_OPERATIONS: dict[str, Callable[[Any, Any], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Min": expressions.smaller,
    "Max": expressions.larger,
}
_TORCH_OPERATIONS = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


class Symbols:
    """The symbols of one graph. What the size algebra cannot express becomes a symbol itself."""

    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self.ranges: dict[str, range] = {}
        self._sizes: set[Any] = set()  # what has been a size is not negative, whatever its parts
        self.formulas: dict[str, Formula] = {}  # for the symbols that are computed

    def define(self, example: Any) -> dict[str, Getter]:
        """The symbols first seen in a traced value, and how to read each from the real one."""
        found: list[tuple[Any, Any]] = [(example, int)]
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            found = [(example.storage_offset(), operator.methodcaller("storage_offset"))]
            for method, axis in itertools.product(("size", "stride"), range(example.ndim)):
                read = operator.methodcaller(method, axis)
                found.append((read(example), read))
        getters = {}
        for number, read in found:
            is_symbol = is_plain_integer(number) and expression_of(number).is_Symbol
            if is_symbol and (name := expression_of(number).name) not in self.hints:
                self.hints[name], getters[name] = example_value(number, UNKNOWN_SIZE), read
                self.ranges[name] = range_of(number)
        return getters

    def knows(self, number: Any) -> bool:
        """Whether every symbol in an integer has been defined."""
        is_symbolic = isinstance(number, torch.SymInt)
        return not is_symbolic or all(
            s.name in self.hints for s in expression_of(number).free_symbols
        )

    def integer(self, number: int | torch.SymInt) -> Size | None:
        """The number as a size, if it is a polynomial in sizes or known not to be negative."""
        return number if isinstance(number, int) else self._convert(expression_of(number), number)

    def size(self, number: int | torch.SymInt) -> Size:
        converted = self.integer(number)
        return self._opaque(expression_of(number)) if converted is None else converted

    def shape(self, numbers: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.size, numbers))

    def values(self, names: Iterable[str], known: Mapping[str, int]) -> dict[str, int]:
        return {
            name: self.formulas[name].value(known) if name in self.formulas else known[name]
            for name in names
        }

    def bind(self, name: str, expression: Any) -> None:
        """Let a name that is not yet known stand for an expression of the known symbols."""
        if name not in self.hints:
            self.formulas[name] = Formula(expression)
            self.hints[name] = self.formulas[name].value(self.hints)

    def _convert(self, expression: Any, number: torch.SymInt) -> Size | None:
        if expression.is_Integer:
            return int(expression)
        parts = [self._convert(part, number) for part in expression.args if part.is_integer]
        if parts and None not in parts and len(parts) == len(expression.args):
            if operation := _OPERATIONS.get(type(expression).__name__):
                return functools.reduce(operation, parts)
            if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
                return expressions.product([parts[0]] * parts[1])  # type: ignore[list-item]
        is_size = expression in self._sizes or never_negative(expression, number)
        return self._opaque(expression) if is_size else None

    def _opaque(self, expression: Any) -> Size:
        self._sizes.add(expression)
        if not expression.is_Symbol:
            self.bind(str(expression), expression)
        return expressions.symbol(str(expression))


class Formula:
    """A sympy expression of the symbols with these `names`."""

    def __init__(self, expression: Any) -> None:
        free = sorted(expression.free_symbols, key=str)

        @functools.lru_cache(maxsize=1024)
        def formula(*values: int) -> int:
            return int(expression.subs(dict(zip(free, values))))

        self.expression, self.names, self._function = expression, [x.name for x in free], formula

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.expression,)

    def at(self, *values: int) -> int:
        return self._function(*values)

    def value(self, known: Mapping[str, int]) -> int:
        return self._function(*(known[x] for x in self.names))


def traced_size(size: Size, sizes: Mapping[str, Any]) -> Any:
    """The value of a size, where the named `sizes` may be torch's symbolic integers."""

    def factor(atom: Atom) -> Any:
        if atom.kind == "symbol":
            return sizes[atom.name]
        return _TORCH_OPERATIONS[atom.kind](*(traced_size(x, sizes) for x in atom.args))

    if isinstance(size, int):
        return size
    return sum(math.prod(map(factor, atoms), start=count) for atoms, count in size.terms.items())
