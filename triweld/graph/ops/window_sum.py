"""The sum over a direct convolution's window, as one op whose kernel loops over the taps."""

from __future__ import annotations

import torch

from triweld.graph.nodes import Op, Value
from triweld.graph.types import TensorType, widened
from triweld.support.errors import ShapeError


def _infer(windows: Value, weights: Value) -> TensorType:
    is_formed = windows.rank >= 5 and isinstance(windows.shape[-1], int)
    if not (is_formed and windows.type == weights.type and windows.dtype.is_floating_point):
        raise ShapeError(f"window_sum cannot take {windows.type} and {weights.type}")
    return TensorType(widened(windows.dtype), windows.shape[:-2])


def _reference(windows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    wide = widened(windows.dtype)
    return (windows.to(wide) * weights.to(wide)).sum((-2, -1))


# Both operands are `[N, K, *pixels, steps, taps]`, and their products are summed over the last two
# axes. A kernel loops over the steps. It writes out the taps, which lie along the image's rows.
window_sum = Op("window_sum", infer=_infer, reference=_reference)
# The same for a CPU's registers. Its taps lie along the image's last axis.
strip_sum = Op("strip_sum", infer=_infer, reference=_reference)
