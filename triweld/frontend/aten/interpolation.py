"""The linear and the antialiased modes of `interpolate`, as weighted sums.

torch traces the linear ones as `a + (b - a) * t`, which is NaN beside an infinity. It does so
before any table of decompositions is consulted, so the calls themselves are replaced.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triweld.frontend.aten.table import aten
from triweld.graph.types import widened
from triweld.support.compat.of_torch import suggest_memory_format

_MOST_TAPS = 32  # along one axis, to bound the code
_LINEAR_MODES = "linear", "bilinear", "trilinear"
_LINEAR_OPS = (
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_trilinear3d.vec,
)


def interpolate(*args: Any, **kwargs: Any) -> Tensor:
    """`F.interpolate`. torch's own result only gives the shape and the layout."""
    traced = F.interpolate(*args, **kwargs)
    given = inspect.signature(F.interpolate).bind(*args, **kwargs).arguments
    if given.get("mode") not in _LINEAR_MODES or given.get("antialias"):
        return traced
    factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    return _resampled(given["input"], traced, bool(given.get("align_corners")), factors)


def _upsample(op: Any, x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
    return _resampled(x, op(x, size, align_corners, factors), align_corners, factors)


UPSAMPLINGS: dict[Any, Callable[..., Tensor]] = {
    op: functools.partial(_upsample, op) for op in _LINEAR_OPS
}


def _resampled(x: Tensor, like: Tensor, align_corners: bool, factors: Any) -> Tensor:
    if not x.is_floating_point():
        return like
    sizes, lengths = x.shape[2:], like.shape[2:]
    factors = factors if isinstance(factors, Sequence) else [factors] * len(sizes)
    # Whatever the factor, a CPU does not resample an axis that keeps its size. A GPU needs all to.
    changes = [abs(size - length) for size, length in zip(sizes, lengths)]
    changes = changes if x.is_cpu else [sum(changes)] * len(changes)
    wide = x.to(widened(like.dtype))
    axes = [_taps(wide, align_corners, *each) for each in zip(sizes, lengths, factors, changes)]

    def blended(*at: Tensor) -> Tensor:
        if len(at) == len(axes):
            return wide[(..., *at)]  # type: ignore[index]
        shape = -1, *[1] * (len(axes) - len(at) - 1)
        left, right = (blended(*at, k.view(shape)) * w.view(shape) for k, w in axes[len(at)])
        return left + right

    return torch.empty_like(like).copy_(blended())


def _taps(
    x: Tensor, align_corners: bool, size: Any, length: Any, factor: float | None, change: Any
) -> list[tuple[Tensor, Tensor]]:
    """The two pixels along one axis that each result reads, with their weights."""
    own = torch.arange(length, device=x.device).to(x.dtype)
    if align_corners:
        place = own * ((size - 1) / torch.sym_max(length - 1, 1))
    else:
        place = ((own + 0.5) * (1 / factor if factor else size / length) - 0.5).clamp(min=0)
    is_resampled = torch.full((), change, dtype=torch.int64, device=x.device) != 0
    place = torch.where(is_resampled, place, own)
    left = place.long().clamp(max=size - 1)
    weight = (place - left).clamp(0, 1)
    return [(left, 1 - weight), ((left + is_resampled).clamp(max=size - 1), weight)]


def antialiased(
    radius: int, x: Tensor, lengths: Sequence[Any], align_corners: bool, *factors: float | None
) -> Any:
    """Bilinear (of `radius` 1) or bicubic (2) resampling, with a filter as wide as the step."""
    is_fixed = all(isinstance(n, int) for n in (*x.shape[2:], *lengths))
    if not (is_fixed and x.is_floating_point()) or x.numel() == 0:
        return NotImplemented
    steps = {
        axis: (size - 1) / (length - 1 or math.inf) if align_corners else 1 / (f or length / size)
        for axis, size, length, f in zip((2, 3), x.shape[2:], lengths, (*factors, None, None))
        if size != length or not x.is_cpu
    }
    if 2 * radius * max(steps.values(), default=0) >= _MOST_TAPS:
        return NotImplemented
    y = x.to(widened(x.dtype))
    for axis, step in steps.items():
        y = _filtered(y, axis, lengths[axis - 2], step, radius)
    return y.to(x.dtype).clone(memory_format=suggest_memory_format(x))


def _filtered(x: Tensor, axis: int, length: int, step: float, radius: int) -> Tensor:
    """`x` resampled along one axis. The taps are written out, so the kernel is pointwise."""
    width, trailing = max(step, 1), [1] * (x.ndim - 1 - axis)
    centres = (torch.arange(length, device=x.device).to(x.dtype).view(-1, *trailing) + 0.5) * step
    start, end = (
        (centres + side * radius * width + 0.5).long().clamp(0, x.shape[axis]) for side in (-1, 1)
    )
    taps = torch.arange(int(2 * radius * width) + 1, device=x.device).view(-1, 1, *trailing)
    is_inside = (places := start + taps) < end
    weights = _filter(radius, (places - centres + 0.5).abs() * (1 / width)).where(is_inside, 0)
    weights = weights / (total := weights.sum(0)).where(total != 0, 1)
    terms = (
        (x.index_select(axis, at.flatten()) * weight).where(counts, 0)
        for at, weight, counts in zip(places.minimum(end - 1), weights, is_inside)
    )
    return functools.reduce(torch.add, terms)


def _filter(radius: int, t: Tensor) -> Tensor:
    """A triangle, or Keys's cubic with a = -0.5, at distances from the centre."""
    if radius == 1:
        return (1 - t).clamp(min=0)
    outer = (((t - 5) * t + 8) * t - 4) * -0.5
    return torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, torch.where(t < 2, outer, 0))
