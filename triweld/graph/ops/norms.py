"""Normalisations. Each computes in at least fp32 and gives the dtype of its first operand."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from triweld.graph.nodes import Value
from triweld.graph.ops.composite import composite, require_float
from triweld.graph.ops.modes import training_only
from triweld.graph.ops.pointwise import converted, rsqrt, widen
from triweld.graph.ops.statistics import average, count, stop_gradient
from triweld.graph.ops.views import along, reshaped
from triweld.graph.symbolic.indexing import Axes, Shape, other_axes
from triweld.graph.types import as_axis
from triweld.support.errors import ShapeError, unknown


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, with the axes kept."""
    mean = average(x, axes)
    centred = x - mean
    return mean, average(centred * centred, axes)


def _affine(name: str, y: Value, shape: Shape, scale: Value, bias: Value | None = None) -> Value:
    """`y * scale + bias`. A number stands for a scale or a bias that was not given."""
    for factor in (scale, bias):
        if factor is not None and not factor.weak and factor.shape != shape:
            raise ShapeError(f"{name} needs a scale and bias of shape {list(shape)}: {factor.type}")
    y = y if scale.weak else y * converted(scale, y.dtype)
    return y if bias is None or bias.weak else y + converted(bias, y.dtype)


def _given(x: torch.Tensor, *factors: Any) -> list[torch.Tensor | None]:
    return [f.to(x.dtype) if isinstance(f, torch.Tensor) else None for f in factors]


def _layer_norm(x: torch.Tensor, *affine: Any, axis: int, epsilon: float) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale, bias = _given(wide, *affine)
    return F.layer_norm(wide, x.shape[axis:], scale, bias, epsilon).to(x.dtype)


@composite(reference=_layer_norm, promote=False)
def layer_norm(
    x: Value, scale: Value, bias: Value, *, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    """Normalise over `axis` and the axes after it."""
    require_float("layer_norm", x)
    wide = widen(x)
    mean, variance = moments(wide, tuple(range(axis, x.rank)))
    normal = (wide - mean) * rsqrt(variance + epsilon)
    return converted(_affine("layer_norm", normal, x.shape[axis:], scale, bias), x.dtype)


@composite(promote=False)
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-6) -> Value:
    require_float("rms_norm", x)
    wide = widen(x)
    normal = wide * rsqrt(average(wide * wide, tuple(range(axis, x.rank))) + epsilon)
    return converted(_affine("rms_norm", normal, x.shape[axis:], scale), x.dtype)


def channel_axis(x: Value, data_format: str) -> int:
    if data_format not in ("NCHW", "NHWC"):
        raise unknown("data_format", data_format, ["NCHW", "NHWC"])
    return as_axis(1 if data_format == "NCHW" else -1, x.rank)


@composite(promote=False)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    data_format: str = "NCHW",
    is_test: bool = False,
) -> list[Value]:
    """The result and, unless `is_test`, the new running mean and variance."""
    require_float("batch_norm", x)
    axis, wide = channel_axis(x, data_format), widen(x)
    channels, axes = (x.shape[axis],), other_axes(x.rank, [axis])
    for vector in (scale, bias, mean, variance):
        if vector.shape != channels:
            raise ShapeError(f"batch_norm of {channels[0]} channels cannot use {vector.type}")
    gain, shift, centre, spread = (
        along(converted(vector, wide.dtype), axis, x.rank)
        for vector in (scale, bias, mean, variance)
    )
    running = []
    if not is_test:
        centre, spread = moments(wide, axes)
        samples = converted(count(x, axes), wide.dtype)
        for old, new in ((mean, centre), (variance, spread * (samples / (samples - 1)))):
            blend = widen(old) * momentum + reshaped(new, channels) * (1 - momentum)
            running.append(stop_gradient(converted(blend, old.dtype)))
    y = (wide - centre) * rsqrt(spread + epsilon) * gain + shift
    return [converted(y if is_test else training_only(y), x.dtype), *running]
