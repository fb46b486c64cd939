"""How torch runs each op that can be left outside the kernels.

An exported module holds a copy of this file, so it may need nothing but torch and the errors.
"""

from typing import Any

import torch
from torch.nn.grad import conv2d_input, conv2d_weight

from triweld.support.errors import TriweldError


def strided_copy(x: torch.Tensor, *, strides: Any) -> torch.Tensor:
    buffer = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    buffer[once] = x[once]
    return buffer


def with_strides(x: torch.Tensor, strides: Any) -> torch.Tensor:
    """`x` if it has these strides, and otherwise a copy that has."""
    if x.stride() == strides or x.numel() == 0:
        return x
    is_alike = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
    return x if is_alike else strided_copy(x, strides=strides)


def aliased(x: torch.Tensor, *, shape: Any, strides: Any, offset: int, of: Any) -> torch.Tensor:
    x = with_strides(x, of)
    return x.as_strided(shape, strides, int(x.storage_offset()) + offset)


def narrowed(x: torch.Tensor, *, axis: int, start: int, length: int, step: int) -> torch.Tensor:
    return x[(slice(None),) * axis + (slice(start, start + length * step, step),)]


def permuted(x: torch.Tensor, *, order: Any) -> torch.Tensor:
    return x.permute(order)


def expanded(x: torch.Tensor, *, shape: Any) -> torch.Tensor:
    return x.expand(shape)


def reshaped(x: torch.Tensor, *, shape: Any) -> torch.Tensor:
    return x.reshape(shape)


def drawn_seed() -> torch.Tensor:
    return torch.randint(2**62, ())


def sorted_along(x: torch.Tensor, *, axis: int, descending: bool) -> Any:
    return x.sort(dim=axis, descending=bool(descending), stable=True)


def top_along(x: torch.Tensor, *, k: int, axis: int, largest: bool) -> Any:
    return x.topk(k, axis, bool(largest))


def checked_indices(x: torch.Tensor, indices: Any, wrap: bool) -> tuple[torch.Tensor, ...]:
    """Only on a CPU: a GPU would have to synchronise, and asserts by itself."""
    indices = torch.broadcast_tensors(*indices) if indices else ()
    for size, index in zip(x.shape, indices, strict=True):
        outside = index[(index >= size) | (index < -size * wrap)] if x.is_cpu else []
        if len(outside):
            first = int(outside[0])
            raise TriweldError(f"index {first} is out of range for an axis of size {size}")
    return tuple(indices)


def scattered(
    x: torch.Tensor, updates: torch.Tensor, *indices: torch.Tensor, add: bool, wrap: bool
) -> torch.Tensor:
    spread = [index.expand(updates.shape) for index in indices]
    return x.index_put(checked_indices(x, spread, wrap), updates, accumulate=bool(add))


def library_gemm(
    x: torch.Tensor, y: torch.Tensor, *bias: torch.Tensor, **attrs: Any
) -> torch.Tensor:
    x, y = x.mT if attrs["transpose_x"] else x, y.mT if attrs["transpose_y"] else y
    dtype = attrs["dtype"]
    if bias:
        return torch.addmm(bias[0], x, y)
    if x.dtype == torch.int8:  # on a GPU, torch's GEMM for it takes only some shapes
        is_taken = x.is_cpu and x.ndim == y.ndim == 2 and min(x.numel(), y.numel()) > 0
        return torch.ops.aten._int_mm(x, y) if is_taken else (x.double() @ y.double()).long().int()
    if dtype != x.dtype and x.is_cuda and x.ndim == y.ndim == 2 and x.itemsize > 1:
        return torch.mm(x, y, out_dtype=dtype)
    return x.to(dtype) @ y.to(dtype)


def convolved_shape(x: Any, w: Any, *, data_format: str, **attrs: Any) -> tuple[Any, ...]:
    sizes = dict(zip(data_format, x), C=w[0])
    for k, axis in enumerate("HW"):
        span = attrs["dilations"][k] * (w[2 + k] - 1) + 1
        sizes[axis] = (sizes[axis] + 2 * attrs["paddings"][k] - span) // attrs["strides"][k] + 1
    return tuple(sizes.values())


def convolve(x: torch.Tensor, w: torch.Tensor, *, data_format: str, **attrs: Any) -> torch.Tensor:
    """torch mishandles empty convolutions, so this and the two gradients make their own zeros."""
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
