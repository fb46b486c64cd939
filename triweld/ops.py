"""Ops by their names in the text form, for use in composites, gradient rules and rewrites.

Importing this defines every op that needs no target. Those that only Triweld's own passes and
definitions make are not handed out, though they print, parse and load like any other.
"""

from __future__ import annotations

import importlib
import pkgutil

from triweld.graph import gradient_ops as _gradient_ops  # noqa: F401  (it defines some)
from triweld.graph import nodes as _nodes
from triweld.graph import ops as _definitions
from triweld.graph import products as _products  # noqa: F401
from triweld.graph import recurrence as _recurrence  # noqa: F401
from triweld.graph import scans as _scans  # noqa: F401

_PUBLIC = """
    abs acos acosh add add_grad alias arange argmax argmin asin asinh associative_scan atan atan2
    atanh batch_norm batch_norm_grad bitwise_and bitwise_not bitwise_or bitwise_xor broadcast_to
    by_mode cast ceil clip concat constant conv2d conv2d_grad convolution convolution_input_grad
    convolution_weight_grad copysign cos cosh cross_entropy cumprod cumsum divide divide_grad
    dropout equal erf erfc erfinv exp exp2 expm1 fill_constant flip floor floor_divide fmod
    full_precision gather gaussian_random gelu gelu_grad get_parameter greater_equal greater_than
    group grouped_matmul hypot identity index_select iota is_finite is_inf is_nan isclose layer_norm
    layer_norm_grad leaky_relu left_shift less_equal less_than lgamma log log10 log1p log2
    log_softmax logical_and logical_not logical_or logical_xor logsumexp lookup_table materialize
    matmul matmul_grad maximum minimum multiply multiply_grad narrow negative not_equal one_hot
    overlay pad pool2d pool2d_grad pow put randint random reciprocal reduce_all reduce_any
    reduce_max reduce_mean reduce_min reduce_peak reduce_prod reduce_sum reduce_var relu relu6
    relu_grad remainder repeat reshape right_shift rms_norm round rsqrt scale scatter seed select
    set_parameter sigmoid sigmoid_grad sign silu silu_grad sin sinh softmax softmax_grad softplus
    sort split sqrt square stop_gradient subtract subtract_grad take tan tanh tanh_grad top_k
    transpose trunc uniform_random with_gradient write
""".split()

for _module in pkgutil.iter_modules(_definitions.__path__):
    importlib.import_module(f"{_definitions.__name__}.{_module.name}")


def __getattr__(name: str) -> _nodes.Op:
    if name not in __dir__():
        raise AttributeError(f"Triweld has no public op named {name!r}")
    return _nodes.OPS[name]


def __dir__() -> list[str]:
    """The public ops, and those that users have defined in a namespace."""
    return sorted(name for name in _nodes.OPS if name in _PUBLIC or "." in name)
