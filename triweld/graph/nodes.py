"""Values, nodes and ops. A node is checked when it is made and never changes afterwards.

Calling an op needs no builder or context, so composites, gradients and rewrites are plain
functions of values. A `Program` collects the nodes that they made.
"""

from __future__ import annotations

import importlib
import inspect
import numbers
import reprlib
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from triweld.graph.operators import Operators
from triweld.graph.symbolic.expressions import Expr, Size
from triweld.graph.symbolic.indexing import Index, Shape
from triweld.graph.types import QUARTER_FLOATS, TensorType, as_axes, as_axis, as_dtype, as_shape
from triweld.support.errors import AS_PAIRS, DTypeError, SourceLine, TriweldError, unknown
from triweld.support.tensors import bytes_of

Number = bool | int | float | Expr
OPS: dict[str, Op] = {}


class Value(Operators):
    """A tensor in a program. A weak value promotes as a Python number does in torch."""

    __slots__ = ("node", "type", "weak")

    def __init__(self, type: TensorType, node: Node | None = None, weak: bool = False) -> None:
        self.type, self.node, self.weak = type, node, weak

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def made_by(self, *ops: Op) -> Node | None:
        """The node that made this value, if its op is one of `ops`."""
        return self.node if self.node is not None and self.node.op in ops else None

    def _operate(self, name: str, *operands: Any) -> Any:
        return OPS[name](*operands)

    def __repr__(self) -> str:
        return f"<{self.node.op.name if self.node else 'value'}: {self.type}>"


class Input(Value):
    """A value given at run time. A weak one is a number; a constant one rarely changes."""

    __slots__ = ("const", "name")

    def __init__(
        self, name: str, type: TensorType, const: bool = False, weak: bool = False
    ) -> None:
        super().__init__(type, weak=weak)
        self.name, self.const = name, const

    def __repr__(self) -> str:
        return f"<input {self.name!r}: {self.type}>"


class Literal(Value):
    """A number or a size written as an operand. It is not an op."""

    __slots__ = ("number",)

    def __init__(self, number: Number) -> None:
        kinds: dict[type, torch.dtype] = {bool: torch.bool, float: torch.float64}
        super().__init__(TensorType(kinds.get(type(number), torch.int64), ()), weak=True)
        self.number = number

    def __repr__(self) -> str:
        return repr(self.number)


def as_number(number: Any) -> Number:
    if isinstance(number, Expr):
        return number
    if isinstance(number, bool | np.bool_):
        return bool(number)
    if isinstance(number, numbers.Integral):
        if not -(2**63) <= int(number) < 2**63:
            raise DTypeError(f"{number} does not fit in 64 bits")
        return int(number)
    if isinstance(number, numbers.Real):
        return float(number)
    message = f"expected a real number, not {type(number).__name__} {reprlib.repr(number)}"
    raise DTypeError(message, hint=AS_PAIRS if isinstance(number, numbers.Complex) else None)


def as_value(operand: Any) -> Value:
    return operand if isinstance(operand, Value) else Literal(as_number(operand))


@dataclass(frozen=True, eq=False)
class Origin:
    """The op in the user's program that a node came from."""

    op: str
    line: SourceLine | None = None


class Node:
    """One application of an op. `origin` is filled in by the first program that takes it."""

    __slots__ = ("attrs", "op", "operands", "origin", "results")

    def __init__(
        self, op: Op, operands: Sequence[Value], attrs: dict[str, Any], types: Iterable[TensorType]
    ) -> None:
        self.op, self.operands, self.attrs = op, tuple(operands), attrs
        self.results = tuple(Value(type, self) for type in types)
        self.origin: Origin | None = None

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def line(self) -> SourceLine | None:
        """The user's line that it comes from, if that is known."""
        return self.origin.line if self.origin else None

    def with_operands(self, operands: Sequence[Value]) -> Node:
        """The same op on other values of the same types."""
        if all(new is old for new, old in zip(operands, self.operands, strict=True)):
            return self
        node = Node(self.op, operands, self.attrs, (result.type for result in self.results))
        node.origin = self.origin
        return node

    def __repr__(self) -> str:
        return f"<{self.op.name} node: {', '.join(str(value.type) for value in self.results)}>"


class Read(NamedTuple):
    """An element of an operand that an op reads, wherever no size in `conditions` is negative."""

    value: Value
    at: Index
    conditions: tuple[Size, ...] = ()


class Op:
    """An operation, with its rules side by side. One that has only these runs in eager.

    `infer(*operands, **attrs)` checks an application and gives its result type, or a list of them.
    Its keyword-only parameters are the op's attributes. `reference` computes the op on tensors.
    `gradient(dy, y, *operands, **attrs)` gives each operand's gradient, or None for it.
    `normalize(*operands, **attrs)` gives attributes in their canonical form; those named `axis`,
    `axes`, `shape` and `dtype` get that for every op. `requires(*operands,
    **attrs)` lists sizes that must not be negative; symbolic ones are checked at each run.
    """

    def __init__(
        self,
        name: str,
        *,
        infer: Callable[..., Any],
        reference: Callable[..., Any],
        gradient: Callable[..., Any] | None = None,
        normalize: Callable[..., dict[str, Any]] | None = None,
        requires: Callable[..., Sequence[Size]] | None = None,
        commutative: bool = False,
        effect: bool = False,
        library: bool = False,
    ) -> None:
        _check_name(name)
        self.name, self.infer, self.reference, self.gradient = name, infer, reference, gradient
        self.normalize, self.requires, self.commutative = normalize, requires, commutative
        self.effect = effect  # kept though unused, in order, and never merged
        self.library = library  # running in eager is the plan, not a fallback
        self.signature = inspect.signature(infer)
        self.defaults: dict[str, Any] = getattr(inspect.unwrap(infer), "__kwdefaults__", None) or {}
        OPS[name] = self

    def __call__(self, *operands: Any, **attrs: Any) -> Value:
        return self.apply(*operands, **attrs).result

    def apply(self, *operands: Any, **attrs: Any) -> Node:
        values = [as_value(operand) for operand in operands]
        try:
            attrs = self._normalized(values, self.defaults | attrs)
            types = self.infer(*values, **attrs)
        except TypeError:
            self._check_arguments(values, attrs)
            raise
        return Node(self, values, attrs, [types] if isinstance(types, TensorType) else types)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: Any) -> Op:
        """The op itself, since ops are compared by identity."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_op, (self.name,)

    def _normalized(self, operands: list[Value], attrs: dict[str, Any]) -> dict[str, Any]:
        special = self.normalize(*operands, **attrs) if self.normalize else {}
        rank = operands[0].rank if operands else 0
        for name, attr in attrs.items():
            if name in special:
                attrs[name] = special[name]
            elif name == "axis":
                attrs[name] = as_axis(attr, rank)
            elif name == "axes":
                attrs[name] = tuple(sorted(as_axes(attr, rank)))
            elif name == "shape":
                attrs[name] = as_shape(attr)
            elif name == "dtype" and (attr is not None or self.defaults.get(name, ...) is not None):
                attrs[name] = as_dtype(attr)
            elif isinstance(attr, np.ndarray | np.generic | list | range):
                attr = attr.tolist() if isinstance(attr, np.ndarray | np.generic) else attr
                attrs[name] = tuple(attr) if isinstance(attr, list | range) else attr
        return attrs

    def _check_arguments(self, operands: list[Value], attrs: dict[str, Any]) -> None:
        try:
            self.signature.bind(*operands, **attrs)
        except TypeError as error:
            raise TriweldError(f"{self.name}: {error}") from None


def find_op(name: str) -> Op:
    if name not in OPS:
        raise unknown("op", name, OPS)
    return OPS[name]


def _unpickled_op(name: str) -> Op:
    if name not in OPS:  # a new process has not defined every op yet
        importlib.import_module("triweld.api")
    return find_op(name)


def _check_name(name: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise TriweldError(f"an op is named like `my_library.my_op`, not {name!r}")
    # An op in a namespace may be defined again, so that a notebook cell can run twice.
    if name in OPS and "." not in name:
        raise TriweldError(f"there is an op named {name!r} already", hint=f"name it my.{name}")


def promoted_dtype(operands: Iterable[Value]) -> torch.dtype:
    """The common dtype, as in torch: a 0-d tensor or a number counts only if of a higher kind."""
    result: torch.dtype | None = None
    levels: dict[int, torch.dtype] = {}
    for value in operands:
        level = 2 if value.weak else int(value.rank == 0)
        dtype = torch.float32 if value.weak and value.dtype.is_floating_point else value.dtype
        other = levels.get(level, dtype)
        if other != dtype and {other, dtype} & set(QUARTER_FLOATS):
            raise DTypeError(f"{other} and {dtype} have no common dtype", hint="cast the fp8 first")
        levels[level] = dtype if other == dtype else torch.promote_types(other, dtype)
    for _, dtype in sorted(levels.items()):
        if result is None or _kind(dtype) > _kind(result):
            result = dtype
    assert result is not None
    return result


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def exact_key(attr: Any) -> Any:
    """A hashable key for an attribute, by type and bits: 1, 1.0 and True all differ."""
    if isinstance(attr, Literal):
        return exact_key(attr.number)
    if isinstance(attr, float):
        return float, struct.pack("d", attr)
    if isinstance(attr, tuple | list):
        return tuple(map(exact_key, attr))
    if isinstance(attr, dict):
        return tuple((name, exact_key(attr[name])) for name in sorted(attr))
    if isinstance(attr, torch.Tensor):
        return attr.dtype, attr.shape, bytes_of(attr.contiguous()).tobytes()
    return type(attr), attr if isinstance(attr, Hashable) else id(attr)
