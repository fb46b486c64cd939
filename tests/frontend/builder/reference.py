"""The builder's methods in plain torch, under the same names and signatures.

Nothing here imports Triweld. A reference raises where the builder is meant to refuse.
"""

import builtins
import functools
import operator

import torch
import torch.nn.functional as F

from tests.helpers import DEVICE

SAME_NAME = """
    negative abs sign floor ceil round trunc reciprocal square sqrt rsqrt exp exp2 expm1 log log2
    log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv relu
    sigmoid logical_not bitwise_not flip isclose
""".split()
BINARY = {
    name: getattr(torch, name)
    for name in """
        add subtract multiply divide floor_divide fmod remainder maximum minimum pow atan2 hypot
        copysign not_equal less_equal greater_equal logical_and logical_or logical_xor bitwise_and
        bitwise_or bitwise_xor
    """.split()
} | {
    "equal": torch.eq,
    "less_than": torch.lt,
    "greater_than": torch.gt,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "mod": torch.remainder,
    "max": torch.maximum,
    "min": torch.minimum,
}
METHODS = {name: getattr(torch, name) for name in SAME_NAME} | {
    "identity": torch.clone,
    "stop_gradient": torch.detach,
    "is_nan": torch.isnan,
    "is_inf": torch.isinf,
    "is_finite": torch.isfinite,
    "silu": F.silu,
    "select": torch.where,
    "clip": torch.clamp,
    "reshape": torch.reshape,
    "reverse": torch.flip,
    "subscript": operator.getitem,
    "leaky_relu": F.leaky_relu,
    "softplus": F.softplus,
    "relu6": F.relu6,
}


def method(function, name=None):
    METHODS[name or function.__name__.removesuffix("_")] = function
    return function


def in_one_rounding(function):
    """For what takes torch several ops: 16-bit operands compute in fp32 and round once."""

    @functools.wraps(function)
    def widened(x, *args, **kwargs):
        if x.dtype not in (torch.float16, torch.bfloat16):
            return function(x, *args, **kwargs)
        args = [a.float() if getattr(a, "dtype", None) == x.dtype else a for a in args]
        result = function(x.float(), *args, **kwargs)
        return result.to(x.dtype) if torch.is_tensor(result) else [y.to(x.dtype) for y in result]

    return widened


def floats_only(x):
    if not x.is_floating_point():
        raise RuntimeError("floats only")
    return x


def _aligned(function):
    def binary(x, y, axis=-1):
        if axis != -1:
            y = y.reshape(*y.shape, *[1] * (x.ndim - axis - y.ndim))
        return function(x, y)

    return binary


METHODS |= {name: _aligned(function) for name, function in BINARY.items()}


def _reduction(function):
    def reduce(x, axis=None, keepdim=False, **options):
        axes = range(x.ndim) if axis in (None, [], ()) else axis
        return function(x, [axes] if isinstance(axes, int) else list(axes), keepdim, **options)

    return reduce


@in_one_rounding
def _product(x, axes, keepdim):
    for axis in sorted((axis % max(x.ndim, 1) for axis in axes), reverse=True):
        x = x.prod(axis, keepdim)
    return x if axes else x.prod()


def _variance(x, axes, keepdim, correction=1):
    return torch.var(x, axes or None, correction=correction, keepdim=keepdim)


def _logsumexp(x, axes, keepdim):
    return torch.logsumexp(x, axes or 0, keepdim)


METHODS |= {
    name: _reduction(function)
    for name, function in {
        "reduce_sum": torch.sum,
        "reduce_prod": _product,
        "reduce_max": torch.amax,
        "reduce_min": torch.amin,
        "reduce_all": lambda x, *args: torch.all(x.bool(), *args),
        "reduce_any": lambda x, *args: torch.any(x.bool(), *args),
        "reduce_mean": torch.mean,
        "mean": torch.mean,
        "reduce_var": _variance,
        "var": _variance,
        "logsumexp": in_one_rounding(_logsumexp),
    }.items()
}


def _stable_sort(x, axis=-1, is_ascend=True):
    return torch.sort(x, dim=axis, descending=not is_ascend, stable=True)


def _dtype(name):
    return name and getattr(torch, name)


METHODS |= {
    "argmax": lambda x, axis=None, keepdim=False: torch.argmax(x, axis, keepdim),
    "argmin": lambda x, axis=None, keepdim=False: torch.argmin(x, axis, keepdim),
    "cumsum": in_one_rounding(lambda x, axis=-1: torch.cumsum(x, axis)),
    "cumprod": in_one_rounding(lambda x, axis=-1: torch.cumprod(x, axis)),
    "sort": lambda *args, **kwargs: _stable_sort(*args, **kwargs).values,
    "argsort": lambda *args, **kwargs: _stable_sort(*args, **kwargs).indices,
    "top_k": lambda x, k, axis=-1, largest=True: tuple(torch.topk(x, k, axis, largest)),
    "softmax": lambda x, axis=-1: torch.softmax(floats_only(x), axis),
    "log_softmax": in_one_rounding(lambda x, axis=-1: torch.log_softmax(floats_only(x), axis)),
    "gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "cast": lambda x, dtype: x.to(_dtype(dtype)),
    "sum": lambda xs: functools.reduce(torch.add, xs),
    "transpose": lambda x, axis: x.permute(axis),
    "squeeze": lambda x, axes: x.squeeze(axes),
    "concat": lambda xs, axis=0: torch.cat(xs, axis),
    "repeat": lambda x, repeats, axis=0: x.repeat_interleave(repeats, axis),
    "gather_nd": lambda x, index: x[index.unbind(-1)],
    "lookup_table": lambda table, ids, padding_idx=None: F.embedding(ids, table, padding_idx),
    "embedding": F.embedding,
    "constant": lambda value, dtype=None: torch.tensor(value, dtype=_dtype(dtype), device=DEVICE),
}


@method
def fill_constant(shape, value, name=None, dtype="float32"):
    return torch.full(shape, value, dtype=_dtype(dtype), device=DEVICE)


@method
def arange(*ends, dtype=None):
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    stop = stop if (stop - start) * step > 0 else start
    return torch.arange(start, stop, step, dtype=_dtype(dtype), device=DEVICE)


@method
@in_one_rounding
def scale(x, scale=1.0, bias=0.0, bias_after_scale=True):
    if not bias:
        return x * scale
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@method
def broadcast_to(x, out_shape, broadcast_axes=None):
    if broadcast_axes is not None:
        sizes = dict(zip(broadcast_axes, x.shape))
        x = x.reshape([sizes.get(axis, 1) for axis in range(len(out_shape))])
    return x.expand(out_shape)


@method
def expand_dims(x, axes):
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@method
def slice_(x, axes, starts, ends, strides=None):
    for axis, *span in zip(axes, starts, ends, strides or [1] * len(axes)):
        places = list(range(x.shape[axis])[builtins.slice(*span)])
        x = x.index_select(axis, torch.tensor(places, dtype=torch.int64, device=x.device))
    return x


@method
def slice_assign(x, assign, axes, starts, ends, strides=None):
    flat = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    places = slice_(flat, axes, starts, ends, strides)
    updates = torch.as_tensor(assign, device=x.device).to(x.dtype).expand(places.shape)
    return x.flatten().index_put([places], updates).reshape(x.shape)


@method
def split(x, num_or_sections, axis=0):
    if isinstance(num_or_sections, int):
        return x.split([x.shape[axis] // num_or_sections] * num_or_sections, axis)
    rest = x.shape[axis] - sum(num_or_sections) - 1
    return x.split([rest if size == -1 else size for size in num_or_sections], axis)


@method
def pad(x, paddings, value=0):
    return F.pad(x, [amount for pair in reversed(paddings) for amount in pair], value=value)


@method
def gather(x, index, axis=0):
    if index.ndim == x.ndim:
        return torch.gather(x, axis, index.long())
    return x[(builtins.slice(None),) * (axis % x.ndim) + (index.long(),)]


@method
@in_one_rounding
def scatter(x, index, updates, axis=0, add=False):
    if index.ndim < x.ndim:
        return (torch.index_add if add else torch.index_copy)(x, axis, index, updates)
    if not torch.is_tensor(updates):
        updates = torch.full_like(index, updates, dtype=x.dtype)
    updates = updates[tuple(map(builtins.slice, index.shape))]
    return (torch.scatter_add if add else torch.scatter)(x, axis, index, updates)


METHODS["scatter_assign"] = lambda x, new, index, axis=0: scatter(x, index, new, axis)
METHODS["scatter_add"] = lambda x, new, index, axis=0: scatter(x, index, new, axis, add=True)


@method
def one_hot(indices, depth, on_value=1, off_value=0, dtype="float32"):
    is_on = indices[..., None] == torch.arange(depth, device=DEVICE)
    return torch.where(is_on, on_value, off_value).to(_dtype(dtype))


@method
@in_one_rounding
def matmul(x, y, transpose_x=False, transpose_y=False, alpha=1):
    device = x.device
    if not x.is_floating_point():  # CUDA has no integer matmul
        x, y = x.cpu(), y.cpu()
    product = (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)
    if alpha != 1:
        product = floats_only(product) * alpha
    return product.to(device)


@method
@in_one_rounding
def layer_norm(x, scale=None, bias=None, epsilon=1e-5, axis=None):
    given = [factor.shape for factor in (scale, bias) if factor is not None]
    shape = given[0] if given else x.shape[-1 if axis is None else axis :]
    scale = x.new_ones(shape) if scale is None else scale  # torch's second derivative needs one
    return F.layer_norm(floats_only(x), shape, scale, bias, epsilon)


@method
@in_one_rounding
def rms_norm(x, scale=None, epsilon=1e-6, axis=-1):
    return F.rms_norm(x, x.shape[axis:] if scale is None else scale.shape, scale, epsilon)


def _channels_first(x, data_format):
    return floats_only(x).movedim(-1, 1) if data_format == "NHWC" else floats_only(x)


def _channels_back(y, data_format):
    return y.movedim(1, -1) if data_format == "NHWC" else y


@method
@in_one_rounding
def batch_norm(
    x, scale, bias, mean, variance, epsilon=1e-5, momentum=0.9, data_layout="NCHW", is_test=False
):
    if x.numel() == 0 and not is_test:
        raise RuntimeError("no samples to take statistics of")
    running = [mean.detach().clone(), variance.detach().clone()]
    x = _channels_first(x, data_layout)
    if is_test:  # torch's own does not differentiate by the statistics
        gain = scale * torch.rsqrt(variance + epsilon)
        y = ((x.movedim(1, -1) - mean) * gain + bias).movedim(-1, 1)
        return [_channels_back(y, data_layout)]
    y = F.batch_norm(x, *running, scale, bias, True, 1 - momentum, epsilon)
    return [_channels_back(y, data_layout), *running]


METHODS["batchnorm"] = batch_norm


@method
def conv2d(x, w, strides=1, paddings=0, dilations=1, groups=1, data_format="NCHW"):
    y = F.conv2d(_channels_first(x, data_format), w, None, strides, paddings, dilations, groups)
    return _channels_back(y, data_format)


@method
def pool2d(
    x,
    pooling_type,
    kernel_size=None,
    strides=None,
    paddings=0,
    ceil_mode=False,
    exclusive=True,
    data_format="NCHW",
    global_pooling=False,
):
    x = _channels_first(x, data_format)
    window = (x.shape[2:] if global_pooling else kernel_size, strides, paddings)
    if pooling_type == "max":
        y = F.max_pool2d(x, *window, ceil_mode=ceil_mode)
    else:
        y = F.avg_pool2d(x, *window, ceil_mode, count_include_pad=not exclusive)
    return _channels_back(y, data_format)


def _by_autograd(forward):
    """A function of the forward's operands and the upstream gradient."""

    def backward(*operands, **attrs):
        *primals, dout = map(floats_only, operands)
        found = torch.func.vjp(functools.partial(forward, **attrs), *primals)[1](dout)
        return found[0] if len(found) == 1 else found

    return backward if forward is conv2d else in_one_rounding(backward)


def _normalised(x, scale, bias, axes=-1):
    """Written out, since the third derivatives of torch's norms are missing or wrong."""
    centred = x - x.mean(axes, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(axes, keepdim=True) + 1e-5) * scale + bias


def _batch_norm_training(x, scale, bias, data_layout="NCHW"):
    x = _channels_first(x, data_layout)
    y = _normalised(x, scale[:, None, None], bias[:, None, None], (0, 2, 3))
    return _channels_back(y, data_layout)


METHODS |= {
    f"{name}_grad": _by_autograd(METHODS[name])
    for name in "gelu silu add subtract multiply divide matmul conv2d pool2d".split()
} | {
    "relu_grad": lambda y, dout: torch.ops.aten.threshold_backward(dout, floats_only(y), 0),
    "sigmoid_grad": in_one_rounding(lambda y, dout: torch.ops.aten.sigmoid_backward(dout, y)),
    "tanh_grad": in_one_rounding(lambda y, dout: torch.ops.aten.tanh_backward(dout, y)),
    "softmax_grad": in_one_rounding(
        lambda y, dout, axis=-1: torch._softmax_backward_data(dout, floats_only(y), axis, y.dtype)
    ),
    "layer_norm_grad": _by_autograd(_normalised),
    "batch_norm_grad": lambda x, scale, dout, **attrs: _by_autograd(_batch_norm_training)(
        x, scale, torch.zeros_like(scale), dout, **attrs
    ),
}
# Some CPUs' torch sums these gradients in 16 bits. `tw.evaluate` calls it; a kernel sums in fp32.
AS_COMPILED = {"conv2d_grad": in_one_rounding(METHODS["conv2d_grad"])}
