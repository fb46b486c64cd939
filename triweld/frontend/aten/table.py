"""The table of lowerings, and what they share.

A lowering takes the traced type of the result (a list, if there are several) and then the ATen
arguments, with values for tensors and sizes for symbolic integers. The importer rounds what it
gives to the traced dtype, so a lowering may stay in fp32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from triweld.graph.nodes import Value, as_value
from triweld.graph.ops.pointwise import converted
from triweld.graph.ops.views import restate
from triweld.graph.symbolic.expressions import Size, at_most, larger, smaller
from triweld.graph.symbolic.indexing import Axes, Shape
from triweld.graph.types import TensorType, as_axes, widened
from triweld.support.compat.of_torch import OpOverloadPacket

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
Decomposition = Callable[..., Any]
Types = list[TensorType]
aten, prims = torch.ops.aten, torch.ops.prims
LOWERINGS: dict[Any, Callable[..., Any]] = {}


class Decline(Exception):
    """This use of an op has no kernel, so torch is to run it."""


def lowers(*targets: Any) -> Callable[[Lowering], Lowering]:
    """Register a lowering for overloads, whole packets, or the names of ops defined later."""

    def register(lowering: Lowering) -> Lowering:
        for target in targets:
            is_packet = isinstance(target, OpOverloadPacket)
            overloads = (
                [getattr(target, name) for name in target.overloads()] if is_packet else [target]
            )
            LOWERINGS.update(dict.fromkeys(overloads, lowering))
        return lowering

    return register


def find_lowering(target: Any) -> Callable[..., Any]:
    if (lowering := LOWERINGS.get(target) or LOWERINGS.get(str(target))) is None:
        raise Decline
    return lowering


def fitted(x: Value, shape: Shape, keep_ones: bool = False) -> Value:
    """`x` with its sizes written as in `shape`. torch has guarded that they are equal."""
    if keep_ones:
        shape = tuple(1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True))
    if x.shape == shape:
        return x
    is_static = all(isinstance(size, int) for size in (*x.shape, *shape))
    assert not is_static, f"a lowering gave {x.type} where torch traced {list(shape)}"
    return restate(x, shape=shape)


def broadcastable(x: Any, shape: Shape) -> Value:
    """An operand, ready to broadcast to `shape`."""
    value = as_value(x)
    return fitted(value, shape[len(shape) - value.rank :], keep_ones=True)


def wide(x: Any, dtype: torch.dtype) -> Value:
    """An operand as an op of this dtype computes with it. A number is not rounded first."""
    value = as_value(x)
    return converted(value if value.weak else converted(value, dtype), widened(dtype))


def axes_of(x: Value, dims: Any) -> Axes:
    """ATen's dims as axes. An empty list is all of them, and a 0-d tensor has none."""
    return () if x.rank == 0 else as_axes(dims if dims != [] else None, x.rank)


def from_start(position: Size, size: Size) -> Size:
    """A position that may count from the end, as one that counts from the start."""
    return position if at_most(0, position) else position + size * smaller(larger(-position, 0), 1)
