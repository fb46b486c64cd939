"""Decompositions that torch lacks, or has only in a less accurate form.

Returning NotImplemented leaves the op whole. 16-bit floats compute in fp32 and round once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triweld.frontend.aten.grid_sample import grid_sample
from triweld.frontend.aten.interpolation import antialiased
from triweld.frontend.aten.reductions import norm_statistics
from triweld.frontend.aten.table import Decomposition, aten
from triweld.graph.symbolic.indexing import other_axes
from triweld.graph.types import HALF_FLOATS, QUARTER_FLOATS, widened
from triweld.support.compat.of_torch import (
    get_decompositions,
    statically_known_true,
    tree_leaves,
    tree_map_only,
)

REWRITES: dict[Any, Decomposition] = {
    aten.grid_sampler_2d.default: grid_sample,
    aten.grid_sampler_3d.default: lambda x, grid, mode, *rest: (
        grid_sample(x, grid, mode, *rest) if mode < 2 else NotImplemented  # eager has no tricubic
    ),
    aten._upsample_bilinear2d_aa.default: functools.partial(antialiased, 1),
    aten._upsample_bicubic2d_aa.default: functools.partial(antialiased, 2),
    aten.cudnn_grid_sampler.default: lambda x, grid: grid_sample(x, grid, 0, 0, True),
}
_NONE, _MEAN = 0, 1  # a loss's `reduction`
_LARGEST_PRODUCT = 2**24  # elements, of two of the operands of `bilinear`
_MOST_COORDINATES = 7
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_WHOLE_QUOTIENTS = (aten.floor_divide.default, aten.div.Tensor_mode)


def rounding_once(decomposition: Decomposition) -> Decomposition:
    """Run a decomposition in fp32, and round its float results to its first argument's dtype."""

    def widening(*args: Any, **kwargs: Any) -> Any:
        dtype = tree_leaves(args)[0].dtype
        if dtype not in HALF_FLOATS:
            return decomposition(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, _wide, (args, kwargs))
        results = decomposition(*args, **kwargs)
        return tree_map_only(Tensor, lambda y: y.to(dtype) if y.is_floating_point() else y, results)

    return widening


class _NormStatistics(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.var_mean:
            return norm_statistics(args[0], kwargs["dim"])
        return function(*args, **kwargs or {})


def with_norm_statistics(decomposition: Decomposition) -> Decomposition:
    """Run a norm's decomposition with `norm_statistics` in place of its `var_mean`."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        with _NormStatistics():
            return decomposition(*args, **kwargs)

    return decompose


def _wide(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype))


def _rewrites(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        REWRITES.update(dict.fromkeys(ops, decomposition))
        return decomposition

    return register


@functools.cache
def _torchs(op: Any) -> Decomposition:
    return get_decompositions([op])[op]


def _read_as_a_number(op: Any, x: Tensor, y: Tensor) -> Tensor | None:
    """The operand that eager does not round to 16 bits first, if there is one."""
    if x.is_cpu and y.is_cpu:
        return y if op not in _SUMS and statically_known_true(y.numel() == 1) else None
    operands = [y] if op in _WHOLE_QUOTIENTS else [x, y]
    return next((operand for operand in operands if operand.is_cpu and operand.ndim == 0), None)


def _with_a_wide_number(op: Any, x: Any, y: Any, **kwargs: Any) -> Any:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)) or x.dtype == y.dtype:
        return NotImplemented
    number, dtype = _read_as_a_number(op, x, y), torch.result_type(x, y)
    if number is None or dtype not in {*HALF_FLOATS} - {number.dtype}:
        return NotImplemented
    return op(*((_wide(x), y) if number is y else (x, _wide(y))), **kwargs).to(dtype)


for _op in (*_SUMS, aten.mul.Tensor, *_WHOLE_QUOTIENTS):
    REWRITES[_op] = functools.partial(_with_a_wide_number, _op)


@_rewrites(aten.div.Tensor, aten.div.Scalar)
def divide(x: Any, y: Any) -> Any:
    """Divide as eager does: on CUDA by a constant's reciprocal, which can change the last bit.

    That bit decides the ties when the quotient is the scale of a quantisation.
    """
    if isinstance(x, Tensor) and x.is_cuda and isinstance(y, int | float) and y != 0:
        return x * (1 / y)
    return _with_a_wide_number(aten.div.Tensor, x, y)


@_rewrites(aten._scaled_mm.default)
def scaled_mm(
    x: Tensor,
    y: Tensor,
    x_scale: Tensor,
    y_scale: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Any:
    """Clamp an fp8 result to the finite numbers, as cuBLAS does and a cast does not."""
    dtype, is_per_tensor = out_dtype or x.dtype, x_scale.numel() == y_scale.numel() == 1
    if not (x.is_cuda and dtype in QUARTER_FLOATS and is_per_tensor and scale_result is None):
        return NotImplemented
    product = aten._scaled_mm(x, y, x_scale, y_scale, None, None, torch.float32, use_fast_accum)
    largest = torch.finfo(dtype).max
    return (product if bias is None else product + bias).clamp(-largest, largest).to(dtype)


@_rewrites(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The loss, gathered before it is weighted and widened, so that it reads one element a row."""
    rows = x if x.ndim > 1 else x[None]
    target = target if x.ndim > 1 else target.reshape(-1)[:1]
    counts = target != ignore_index
    classes = torch.where(counts, target, 0).long()
    losses = -_wide(rows.gather(1, classes.unsqueeze(1)).squeeze(1))
    weights = torch.ones_like(losses) if weight is None else _wide(weight)[classes]
    losses, total = torch.where(counts, losses * weights, 0), torch.where(counts, weights, 0).sum()
    if reduction == _NONE and x.ndim > 1:
        return losses.to(x.dtype).contiguous(), x.new_zeros(())
    loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss.to(x.dtype), total.to(x.dtype)


def _unpool(op: Any, x: Tensor, places: Tensor, plane: list[int], *rest: Any) -> Any:
    """torch's `max_unpool`, but an index outside its plane is an error and lands in no other."""
    size = math.prod(plane)
    is_inside, past_the_end = (places >= 0) & (places < size), x.numel() * size
    return _torchs(op)(x, torch.where(is_inside, places, past_the_end), plane, *rest)


for _op in (aten.max_unpool2d.default, aten.max_unpool3d.default):
    REWRITES[_op] = functools.partial(_unpool, _op)


@_rewrites(aten.native_group_norm.default)
@with_norm_statistics
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    """Normalise, then scale and shift. torch's folds the mean into the bias, losing precision."""
    y, mean, inverse_deviation = _torchs(aten.native_group_norm.default)(
        _wide(x), None, None, *rest
    )
    channels = (-1, *[1] * (x.ndim - 2))
    y = y if weight is None else y * weight.reshape(channels)
    y = y if bias is None else y + bias.reshape(channels)
    return y.to(x.dtype), mean.to(x.dtype), inverse_deviation.to(x.dtype)


@_rewrites(aten.linspace.default, aten.linspace.Tensor_Tensor)
@_rewrites(aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def linspace(start: Any, end: Any, steps: int, **kwargs: Any) -> Tensor:
    """`linspace`. For integers eager truncates the ends, and counts each half from its own."""
    dtype = kwargs.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex or steps < 2:
        return _torchs(aten.linspace.default)(start, end, steps, **kwargs)
    counts = torch.arange(steps, device=kwargs.get("device"))
    real = torch.float64 if counts.is_cpu else torch.float32
    start, end = (
        x.long().to(real)
        if isinstance(x, Tensor)
        else counts.new_full((), torch.sym_int(x)).to(real)
        for x in (start, end)
    )
    step = (end - start) / torch.full_like(end, steps - 1)  # CUDA would invert a plain number
    is_rising = counts < steps // 2
    origin, counts = (
        torch.where(is_rising, start, end),
        torch.where(is_rising, counts, counts - (steps - 1)),
    )
    # Eager's fused multiply-add rounds once. So does this, since the step's parts multiply exactly.
    high = step.float().double()
    return (origin.double() + high * counts + (step - high) * counts).to(real).to(dtype)


@_rewrites(aten.elu_backward.default)
def elu_backward(dout: Tensor, *arguments: Any) -> Any:
    """The unused branch is kept finite, or its gradient would be 0 * inf."""
    *settings, x = arguments
    return _torchs(aten.elu_backward.default)(dout, *settings, x.masked_fill(x > 0, 1))


@_rewrites(aten._weight_norm_interface.default)
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if v.ndim < 2:
        return NotImplemented
    norm = torch.linalg.vector_norm(_wide(v), dim=other_axes(v.ndim, [dim]), keepdim=True).view(
        g.shape
    )
    return (v * (g / norm)).to(v.dtype), norm


@_rewrites(aten._weight_norm_interface_backward.default)
@rounding_once
def weight_norm_backward(dout: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int) -> Any:
    if v.ndim < 2:
        return NotImplemented
    by_g = (dout * v).sum(other_axes(v.ndim, [dim]), keepdim=True) / norm
    return (g / norm * (dout - v * (by_g / norm))).contiguous(), by_g.view(g.shape)


@_rewrites(aten.embedding_renorm.default)
def embedding_renorm(table: Tensor, ids: Tensor, most: float, order: float) -> Tensor:
    """What `max_norm` does to the rows that are looked up."""
    norms = torch.linalg.vector_norm(rows := table[ids], order, dim=-1, keepdim=True)
    scales = torch.where(norms > most, most / (_wide(norms) + 1e-7), 1)
    return table.index_put([ids], (rows * scales).to(table.dtype))


@_rewrites(aten._cdist_forward.default)
@rounding_once
def distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    if p == math.inf:  # unlike the norm and `pdist`, it passes a NaN by
        differences = torch.where(differences.isnan(), 0, differences)
    return _lengths(differences, p)


def _lengths(differences: Tensor, p: float) -> Tensor:
    if differences.numel() == 0:  # some norms refuse an empty tensor
        return differences.new_zeros(differences.shape[:-1])
    if p == 0:  # unlike the norm, it passes a NaN on
        return differences.abs().ceil().clamp(max=1).sum(-1).contiguous()
    return torch.linalg.vector_norm(differences, p, dim=-1).contiguous()


@_rewrites(aten._pdist_forward.default)
def pairwise_distances(x: Tensor, p: float = 2) -> Any:
    """`pdist` of points in a few dimensions. With more, torch's own fills its vectors, and wins."""
    is_narrow = statically_known_true(x.shape[1] <= _MOST_COORDINATES)
    if not is_narrow or x.numel() == 0 or x.dtype in HALF_FLOATS:
        return NotImplemented
    n, j = x.shape[0], torch.arange(x.shape[0], device=x.device)
    i = j[:, None]
    # The pairs that are left out all write 0 into a spare element in front.
    places = torch.where(i < j, (i * (2 * n - i - 3) >> 1) + j, 0)
    upper = torch.where(i < j, _lengths(x[:, None] - x, p), 0)
    return x.new_zeros(n * (n - 1) // 2 + 1).index_put([places], upper)[1:].clone()


def _of_the_transpose(op: Any, a: Tensor) -> Any:
    """Eager factors the transpose of a contiguous matrix, and its backward counts on that."""
    is_transposed = a.is_contiguous() and not (a.is_complex() or a.mT.is_contiguous())
    return op(a.mT) if is_transposed else NotImplemented


for _op in (aten._linalg_det.default, aten._linalg_slogdet.default):
    REWRITES[_op] = functools.partial(_of_the_transpose, _op)


@_rewrites(aten._trilinear.default)
def trilinear(x: Tensor, y: Tensor, z: Tensor, *axes: Any) -> Any:
    """`bilinear` and its gradients, as two GEMMs. Large ones keep eager's loop, for its memory."""
    *missing, summed = axes[:4]
    rank, operands = x.ndim + len(missing[0]), (x, y, z)
    own = [other_axes(rank, each) for each in (*missing, summed)]
    sizes = {k: n for t, each in zip(operands, own) for k, n in zip(each, t.shape)}
    between = {*own[0], *own[1]} - ({*summed} - {*own[2]})
    if not statically_known_true(math.prod(sizes[k] for k in between) <= _LARGEST_PRODUCT):
        return NotImplemented
    first = torch.einsum(_wide(x), own[0], _wide(y), own[1], sorted(between))
    return torch.einsum(first, sorted(between), _wide(z), own[2], own[3]).to(x.dtype).contiguous()


@_rewrites(aten.as_strided_scatter.default)
def as_strided_scatter(x: Tensor, new: Tensor, shape: Any, strides: Any, offset: Any = None) -> Any:
    """A scatter into `x`, if that starts its storage and has no gaps that the result would keep."""
    order = x.dim_order()
    in_memory = x.permute(order)
    if x.storage_offset() != 0 or not in_memory.is_contiguous():
        return NotImplemented
    places = x.new_full((), offset or 0, dtype=torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=x.device) * stride
    flat = aten.put(in_memory.view(-1), places, new.to(x.dtype))
    return flat.view(in_memory.shape).permute([order.index(axis) for axis in range(x.ndim)])


@_rewrites(aten.reflection_pad1d.default)
def reflection_pad(x: Tensor, amounts: list[int]) -> Tensor:
    """Slices, which load as vectors where a spectrogram cuts its frames. torch's is a gather."""
    before, after = amounts
    if not all(statically_known_true(n > 0) for n in amounts):
        return _torchs(aten.reflection_pad1d.default)(x, amounts)
    head, tail = x.narrow(-1, 1, before), x.narrow(-1, -after - 1, after)
    return torch.cat([head.flip(-1), x, tail.flip(-1)], -1).contiguous()
