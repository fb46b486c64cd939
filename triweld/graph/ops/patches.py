"""The operands of a convolution as views, which are zero outside the tensor and never stored.

The gradient of a strided convolution's input is made in *phases*, one for each remainder of a
position by the stride. Only every so many taps of the window reach the positions of one phase.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from triweld.graph.nodes import Read, Value
from triweld.graph.ops.parts import Padded
from triweld.graph.ops.views import View, view_base
from triweld.graph.symbolic.expressions import Size, ceil_divide
from triweld.graph.symbolic.indexing import Index, Shape
from triweld.graph.types import TensorType
from triweld.support.errors import ShapeError


class Axis(NamedTuple):
    """How a window of `size` taps slides along one axis."""

    size: Size
    stride: Size
    padding: Size
    dilation: Size

    @property
    def span(self) -> Size:
        return self.dilation * (self.size - 1) + 1

    @property
    def taps_in_a_phase(self) -> Size:
        return self.size if self.stride == 1 else ceil_divide(self.span, self.stride)

    def place(self, phase: Size, tap: Size) -> Size:
        """The offset of a phase's tap within the window's span."""
        step = self.dilation if self.stride == 1 else self.stride
        return (phase + self.padding) % self.stride + tap * step

    def has_tap(self, phase: Size, tap: Size) -> list[Size]:
        place = self.place(phase, tap)
        return [self.span - 1 - place, -(place % self.dilation)]


# From the result's index and the axes: the operand's index, and further conditions.
Locate = Callable[[Index, list[Axis]], tuple[Index, list[Size]]]


class Window(Padded):
    """An im2col view. Its result has two axes, and `lists` more for each spatial axis."""

    def __init__(self, name: str, locate: Locate, lists: int) -> None:
        super().__init__(name, infer=self._infer, source=self._source, reference=self._reference)
        self._locate, self._lists = locate, lists

    def _infer(
        self,
        x: Value,
        *,
        shape: Shape,
        window: Shape,
        strides: Shape,
        paddings: Shape,
        dilations: Shape,
    ) -> TensorType:
        counts = {
            len(n) if isinstance(n, tuple) else -1 for n in (window, strides, paddings, dilations)
        }
        is_formed = counts == {x.rank - 2} and len(shape) == 2 + self._lists * (x.rank - 2)
        if not (is_formed and all(isinstance(n, int) and n > 0 for n in (*strides, *dilations))):
            raise ShapeError(f"{self.name} cannot make {list(shape)} of {x.type}")
        return TensorType(x.dtype, shape)

    def _located(self, at: Any, sizes: Shape, attrs: dict[str, Any]) -> tuple[Any, list[Any]]:
        lists = (attrs[name] for name in ("window", "strides", "paddings", "dilations"))
        index, conditions = self._locate(at, list(map(Axis, *lists)))
        return index, conditions + [end for i, n in zip(index, sizes) for end in (i, n - 1 - i)]

    def _source(self, at: Index, x: Value, **attrs: Any) -> list[Read]:
        index, conditions = self._located(at, x.shape, attrs)
        return [Read(x, index, tuple(conditions))]

    def _reference(self, x: torch.Tensor, *, shape: Any, **attrs: Any) -> torch.Tensor:
        if x.numel() == 0:
            return x.new_zeros(shape)
        at = torch.meshgrid([torch.arange(n, device=x.device) for n in shape], indexing="ij")
        index, conditions = self._located(at, x.shape, attrs)
        is_inside = functools.reduce(operator.and_, (each >= 0 for each in conditions))
        return torch.where(is_inside, x[tuple(i * is_inside for i in index)], 0)


def _lists(at: Index, *lengths: int) -> Iterator[Index]:
    for length in lengths:
        yield at[:length]
        at = at[length:]


def _in_a_patch(at: Index, axes: list[Axis]) -> tuple[Index, list[Size]]:
    image, positions, taps, channel = _lists(at, 1, len(axes), len(axes), 1)
    places = (i * x.stride + t * x.dilation - x.padding for x, i, t in zip(axes, positions, taps))
    return (*image, *channel, *places), []


def _in_a_phases_patch(at: Index, axes: list[Axis]) -> tuple[Index, list[Size]]:
    phases, image, positions, taps, channel = _lists(at, len(axes), 1, len(axes), len(axes), 1)
    places, conditions = [], []
    for axis, phase, position, tap in zip(axes, phases, positions, taps):
        back = tap * axis.dilation if axis.stride == 1 else tap
        places.append(position + (phase + axis.padding) // axis.stride - back)
        conditions += axis.has_tap(phase, tap)  # or a NaN would spread through a weight of zero
    return (*image, *channel, *places), conditions


def _in_a_covering_window(at: Index, axes: list[Axis]) -> tuple[Index, list[Size]]:
    image, channel, places, taps = _lists(at, 1, 1, len(axes), len(axes))
    positions, phases = zip(*((i // axis.stride, i % axis.stride) for axis, i in zip(axes, places)))
    return _in_a_phases_patch((*phases, *image, *positions, *taps, *channel), axes)


def _in_a_phases_weights(at: Index, axes: list[Axis]) -> tuple[Index, list[Size]]:
    phases, taps, channels = _lists(at, len(axes), len(axes), 2)
    each = list(zip(axes, phases, taps))
    places = (axis.place(phase, tap) // axis.dilation for axis, phase, tap in each)
    return (*channels, *places), [x for axis, *tap in each for x in axis.has_tap(*tap)]


def _image_type(x: Value) -> TensorType:
    if x.rank < 3:
        raise ShapeError(f"an image has a batch, channels and positions, not {x.type}")
    return x.type


# [N, C, *input] as [N, *output, *window, C].
patches = Window("patches", _in_a_patch, lists=2)
# [N, K, *output] as [*phases, N, *positions in a phase, *taps in a phase, K].
patches_by_phase = Window("patches_by_phase", _in_a_phases_patch, lists=3)
# [N, K, *output] as [N, K, *input, *taps in a phase]: the windows that cover each position.
covering_windows = Window("covering_windows", _in_a_covering_window, lists=2)
# [K, C, *window] as [*phases, *taps in a phase, K, C].
weights_by_phase = Window("weights_by_phase", _in_a_phases_weights, lists=2)


class ByPixels(View):
    """The identity on a direct convolution's sum, and the anchor of its kernel."""


by_pixels = ByPixels(
    "by_pixels",
    infer=_image_type,
    source=lambda at, x: at,
    reference=torch.clone,
)


def is_windowed(operand: Value) -> bool:
    """Whether a GEMM's operand is read through a window."""
    while (node := view_base(operand).node) is not None and isinstance(node.op, Padded):
        if isinstance(node.op, Window):
            return True
        operand = node.operands[0]
    return False
