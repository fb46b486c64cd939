"""What a random program may call, so that one source runs on tensors and on variables."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from triweld.graph.types import DTYPE_NAMES, widened

CONSTANTS = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"inf": math.inf}


def _assigned(x, patch, axis, start, end, step):
    return torch.slice_scatter(x, patch, axis, start, end, step)


def _clamped(x, low, high):
    """At a bound and at a NaN, the gradient of `torch.clamp` depends on torch's version."""
    if not x.is_floating_point():
        return torch.clamp(x, low, high)
    return torch.where(x < low, low, torch.where(x > high, high, x))


def _convolved(x, w, *geometry):
    """From no channels torch makes none, so it is given one of zeros."""
    if w.shape[1] == 0:
        x, w = _padded(x, 1, 0, geometry[3], 0), _padded(w, 1, 0, 1, 0)
    return F.conv2d(x, w, None, *geometry)


def _padded(x, axis, before, after, value):
    return F.pad(x, [0, 0] * (x.ndim - 1 - axis) + [before, after], value=value)


def _builder_padded(b, x, axis, before, after, value):
    return b.pad(x, [(before, after) if k == axis else (0, 0) for k in range(x.ndim)], value)


def _fp8_product(x, y):
    """The oracle's noise has no rule for `_scaled_mm`, so eager takes the same product in fp32."""
    if not torch.compiler.is_compiling():
        return x.float() @ y.float()
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x.contiguous(), y.T.contiguous().T, one, one, out_dtype=torch.float32)


def _int8_product(x, y):
    if torch.compiler.is_compiling():
        return torch._int_mm(x, y)
    return (x.cpu().int() @ y.cpu().int()).to(x.device)


def _grouped(x, y, ends):
    """torch leaves what is beyond the last group undefined, so eager takes each group by itself."""
    if torch.compiler.is_compiling():
        return torch._grouped_mm(x.contiguous(), y.contiguous(), ends)
    if x.ndim == 3:
        return _grouped(y.T, x.mT, ends).T.contiguous()
    groups = list(map(slice, [0, *ends.tolist()], ends.tolist()))
    if y.ndim == 2:
        return torch.stack([x[:, part] @ y[part] for part in groups])
    rest = x.new_zeros(len(x) - groups[-1].stop, y.shape[-1])
    return torch.cat([*(x[rows] @ matrix for rows, matrix in zip(groups, y)), rest])


def _scans(combine):
    """`combine` also takes the library's `maximum`. Eager takes one step after another."""

    def in_torch(a, x, axis, reverse):
        step = functools.partial(combine, torch.maximum)
        if torch.compiler.is_compiling():
            return associative_scan(step, (a, x), axis, reverse)[1].contiguous()
        pairs = zip(*(each.to(widened(x.dtype)).unbind(axis) for each in (a, x)))
        order = -1 if reverse else 1
        # A scan promises no order, so each step ends in an op that the oracle puts noise on.
        noisy = itertools.accumulate(list(pairs)[::order], lambda *ab: [y / 1 for y in step(*ab)])
        totals = [total for _, total in noisy]
        return torch.stack(totals[::order], axis).to(x.dtype).contiguous()

    def in_the_builder(b, a, x, axis, reverse):
        return b.associative_scan(functools.partial(combine, b.maximum), (a, x), axis, reverse)[1]

    return in_torch, in_the_builder


def _flex(q, k, v, score_mod, is_kept, block):
    """The result and the log-sum-exp, which is 0 for a row that sees nothing."""
    batch, heads, queries, keys = *q.shape[:3], k.size(2)
    if torch.compiler.is_compiling():
        mask = create_block_mask(is_kept, batch, heads, queries, keys, q.device, block)
        wanted = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        result, (total, _) = flex_attention(q, k, v, score_mod, mask, **wanted)
        return result.contiguous(), torch.where(total == -math.inf, 0, total)
    k, v = (x.repeat_interleave(heads // x.size(1), 1) for x in (k, v))
    at = torch.meshgrid(*map(torch.arange, (batch, heads, queries, keys)), indexing="ij")
    scores, is_empty = score_mod((q @ k.mT).float() / 4, *at), ~is_kept(*at).any(-1, keepdim=True)
    scores = torch.where(is_kept(*at) | is_empty, scores, -math.inf)
    result = torch.where(is_empty, 0, scores.softmax(-1).to(q.dtype) @ v)
    return result, torch.where(is_empty[..., 0], 0, scores.logsumexp(-1))


# Each is torch's function, and the builder's method by name or a function of the builder.
SHARED = {
    name: (getattr(torch, name), name)
    for name in """
        abs argmax argmin cos cumprod cumsum erf exp flip floor log log_softmax logsumexp maximum
        minimum relu reshape round rsqrt sigmoid sign sin softmax sqrt tanh
    """.split()
} | {
    "gelu": (F.gelu, "gelu"),
    "silu": (F.silu, "silu"),
    "cast": (lambda x, dtype: x.to(dtype), "cast"),
    "clamp": (_clamped, "clip"),
    "where": (torch.where, "select"),
    "sum": (torch.sum, "reduce_sum"),
    "prod": (torch.prod, "reduce_prod"),
    "mean": (torch.mean, "reduce_mean"),
    "amax": (torch.amax, "reduce_max"),
    "amin": (torch.amin, "reduce_min"),
    "any": (torch.any, "reduce_any"),
    "all": (torch.all, "reduce_all"),
    "var": (
        lambda x, axes, keep: torch.var(x, axes, keepdim=keep, correction=0),
        lambda b, x, axes, keep: b.reduce_var(x, axes, keep, 0),
    ),
    "layer_norm": (lambda x, w, bias: F.layer_norm(x, w.shape, w, bias), "layer_norm"),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), "rms_norm"),
    "sorted": (lambda x, axis: torch.sort(x, dim=axis, stable=True).values, "sort"),
    "conv": (_convolved, "conv2d"),
    "max_pool": (F.max_pool2d, lambda b, x, *window: b.pool2d(x, "max", *window)),
    "avg_pool": (F.avg_pool2d, lambda b, x, *window: b.pool2d(x, "avg", *window, exclusive=False)),
    "fp8_product": (_fp8_product, lambda b, x, y: b.matmul(x, y, dtype="float32")),
    "int8_product": (_int8_product, lambda b, x, y: b.matmul(x, y, dtype="int32")),
    "grouped": (_grouped, "grouped_matmul"),
    "linear_scan": _scans(lambda _, a, b: (a[0] * b[0], b[0] * a[1] + b[1])),
    "best_path_scan": _scans(lambda most, a, b: (a[0] * b[0], most(a[1] * b[0], b[1]))),
    "permute": (torch.permute, "transpose"),
    "swap": (lambda x: x.transpose(-1, -2), lambda b, x: x.T),
    "expand": (torch.broadcast_to, "broadcast_to"),
    "cat": (torch.cat, "concat"),
    "pad": (_padded, _builder_padded),
    "repeat": (torch.repeat_interleave, "repeat"),
    "assign": (_assigned, lambda b, x, patch, *span: b.slice_assign(x, patch, *span)),
    "gather": (lambda x, index, axis: torch.gather(x, axis, index), "gather"),
    "index_select": (lambda x, index, axis: torch.index_select(x, axis, index), "gather"),
    "embedding": (F.embedding, "embedding"),
    "scatter": (lambda x, index, new, axis: torch.scatter(x, axis, index, new), "scatter"),
    "scatter_add": (lambda x, new, index, axis: x.scatter_add(axis, index, new), "scatter_add"),
    "index_copy": (lambda x, index, new, axis: x.index_copy(axis, index, new), "scatter"),
    "index_add": (lambda x, new, index, axis: x.index_add(axis, index, new), "scatter_add"),
    "detach": (torch.detach, "stop_gradient"),
    "clone": (torch.clone, "identity"),
    "arange": (lambda n, like: torch.arange(n, device=like.device), lambda b, n, _: b.arange(n)),
    "full": (
        lambda shape, value, like: like.new_full(shape, value),
        lambda b, shape, value, like: b.fill_constant(shape, value, dtype=like.dtype),
    ),
}


def for_torch():
    """Programs for `torch.compile` may also use `torch`, `F` and the methods of tensors."""
    own = {"torch": torch, "F": F, "flex": _flex}
    return CONSTANTS | own | {name: both[0] for name, both in SHARED.items()}


def for_builder(b):
    return CONSTANTS | {
        name: getattr(b, method) if isinstance(method, str) else functools.partial(method, b)
        for name, (_, method) in SHARED.items()
    }
