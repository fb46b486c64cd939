"""Convolutions in torch, which mishandles empty ones. Exported modules copy all below this line."""

from typing import Any

import torch
from torch.nn.grad import conv2d_input, conv2d_weight


def convolved_shape(x: Any, w: Any, *, data_format: str, **attrs: Any) -> tuple[Any, ...]:
    sizes = dict(zip(data_format, x), C=w[0])
    for k, axis in enumerate("HW"):
        span = attrs["dilations"][k] * (w[2 + k] - 1) + 1
        sizes[axis] = (sizes[axis] + 2 * attrs["paddings"][k] - span) // attrs["strides"][k] + 1
    return tuple(sizes.values())


def convolve(x: torch.Tensor, w: torch.Tensor, *, data_format: str, **attrs: Any) -> torch.Tensor:
    if 0 in (*x.shape, *w.shape):
        return x.new_zeros(convolved_shape(x.shape, w.shape, data_format=data_format, **attrs))
    y = torch.conv2d(_reordered(x, data_format), w, None, *_geometry(attrs))
    return _reordered(y, "NCHW", data_format)


def convolve_to_input(
    dy: torch.Tensor, w: torch.Tensor, *, shape: Any, data_format: str, **attrs: Any
) -> torch.Tensor:
    if 0 in (*shape, *w.shape):
        return dy.new_zeros(shape)
    nchw = [shape[data_format.index(axis)] for axis in "NCHW"]
    dx = conv2d_input(nchw, w, _reordered(dy, data_format), *_geometry(attrs))
    return _reordered(dx, "NCHW", data_format)


def convolve_to_weight(
    dy: torch.Tensor, x: torch.Tensor, *, shape: Any, data_format: str, **attrs: Any
) -> torch.Tensor:
    if 0 in (*shape, *x.shape):
        return dy.new_zeros(shape)
    x, dy = _reordered(x, data_format), _reordered(dy, data_format)
    return conv2d_weight(x, shape, dy, *_geometry(attrs))


def _reordered(x: torch.Tensor, axes: str, wanted: str = "NCHW") -> torch.Tensor:
    return x.permute([axes.index(axis) for axis in wanted])


def _geometry(attrs: dict[str, Any]) -> list[Any]:
    return [attrs[name] for name in ("strides", "paddings", "dilations", "groups")]
