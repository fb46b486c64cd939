"""The only ops that speak of storage: buffers, aliases, writes to inputs, and parameters."""

from __future__ import annotations

import torch

from triweld.graph.nodes import Node, Op, Read, Value
from triweld.graph.ops.creation import fill_constant, iota
from triweld.graph.ops.lookup import put_add, take
from triweld.graph.ops.views import View, along
from triweld.graph.symbolic.expressions import Size, larger
from triweld.graph.symbolic.indexing import Index, Shape, dense_strides
from triweld.graph.types import TensorType
from triweld.support import torch_calls
from triweld.support.errors import ShapeError, TriweldError


def _alias_type(x: Value, *, shape: Shape, strides: Shape, offset: Size, of: Shape) -> TensorType:
    if (len(strides), len(of)) != (len(shape), x.rank):
        raise ShapeError(f"an alias of {x.type} as {list(shape)} needs a stride for each axis")
    return TensorType(x.dtype, shape)


def _alias_gradient(
    dy: Value, y: Value, x: Value, *, shape: Shape, strides: Shape, offset: Size, of: Shape
) -> Value:
    """Add each element's gradient at its place in the storage, and read that as `x` does."""
    span = 1 + sum(larger(size - 1, 0) * stride for size, stride in zip(x.shape, of))
    storage = fill_constant(shape=(span,), value=0, dtype=dy.dtype)
    return take(put_add(storage, dy, _places(shape, strides, offset)), _places(x.shape, of, 0))


def _places(shape: Shape, strides: Shape, offset: Size) -> Value:
    places = fill_constant(shape=shape, value=0, dtype=torch.int64) + offset
    for axis, (size, stride) in enumerate(zip(shape, strides)):
        places = places + along(iota(size=size), axis, len(shape)) * stride
    return places


def _materialize_type(x: Value, *, strides: Shape | None = None) -> TensorType:
    if strides is not None and len(strides) != x.rank:
        raise ShapeError(f"{x.type} needs {x.rank} strides, not {list(strides)}")
    return x.type


def _write_type(target: Value, value: Value, *, apart: bool = False) -> TensorType:
    if target.node is not None or target.type != value.type:
        raise TriweldError(f"write needs an input and a value of its type: {target!r}, {value!r}")
    return target.type


def _parameter_type(*, name: str, shape: Shape, dtype: torch.dtype) -> TensorType:
    return TensorType(dtype, shape)


def _handled_by_the_caller(*operands: object, **attrs: object) -> None:
    raise TriweldError("parameters are read and set through `evaluate` and `compile`")


class Copy(View):
    """The identity on its last operand, which also decides where the result is stored."""

    def __init__(self, name: str, **rules: object) -> None:
        super().__init__(name, source=_same_index, destination=_same_index, **rules)

    def reads(self, node: Node, at: Index) -> list[Read]:
        return [Read(node.operands[-1], at)]


def _same_index(at: Index, *operands: Value, **attrs: object) -> Index:
    return at


# A buffer of its own with these strides. CSE never merges two, since either may be written.
materialize = Copy(
    "materialize",
    infer=_materialize_type,
    normalize=lambda x, *, strides: {"strides": tuple(strides or dense_strides(x.shape))},
    reference=torch_calls.strided_copy,
    gradient=lambda dy, y, x, *, strides: dy,
)
# Overwrites an input. Writes come last in a program, so every read sees the old contents.
# With `apart`, other inputs may not overlap this one: some of their reads stand for later ones.
write = Copy("write", infer=_write_type, reference=lambda x, y, *, apart: x.copy_(y), effect=True)
# The storage of `x`, laid out with the strides `of`, under another shape. It costs no launch.
alias = Op(
    "alias",
    infer=_alias_type,
    reference=torch_calls.aliased,
    gradient=_alias_gradient,
    library=True,
)

# A read sees the value from before the run; a set takes effect when the run ends.
get_parameter = Op("get_parameter", infer=_parameter_type, reference=_handled_by_the_caller)
set_parameter = Op(
    "set_parameter", infer=lambda x, *, name: [], reference=_handled_by_the_caller, effect=True
)
