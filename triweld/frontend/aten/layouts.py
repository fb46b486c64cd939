"""Eager's strides for the ops that torch would trace with others.

Eager orders an elementwise result's axes by looking at all the operands at once. A decomposition
does so step by step, and so does an op whose tracing rule is a decomposition.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, contiguous_format
from torch._prims_common import compute_elementwise_output_strides, is_contiguous_or_false
from torch.utils._pytree import tree_leaves, tree_map_only

from triweld.frontend.aten.table import Decomposition, aten

_ELEMENTWISE = """
    addcdiv.default addcmul.default copysign.Tensor div.Tensor_mode elu_backward.default
    floor_divide.default hardsigmoid_backward.default hardswish_backward.default
    hardtanh_backward.default logit_backward.default native_dropout_backward.default
    softplus_backward.default special_xlog1py.default xlogy.Tensor
"""
_CONTIGUOUS = """
    _log_softmax_backward_data.default isin.Tensor_Scalar isin.Tensor_Tensor pow.Scalar
"""


def with_eager_strides(table: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """`table`, with those ops run on contiguous copies. The copies cost nothing once fused."""
    corrected = dict(table)
    for names, is_elementwise in ((_ELEMENTWISE, True), (_CONTIGUOUS, False)):
        for name in names.split():
            op = functools.reduce(getattr, name.split("."), aten)
            corrected[op] = functools.partial(_laid_out, op, table.get(op), is_elementwise)
    return corrected


def _laid_out(
    op: Any, decomposition: Decomposition | None, is_elementwise: bool, /, *args: Any, **kwargs: Any
) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.ndim]
    if all(map(is_contiguous_or_false, tensors)):
        return decomposition(*args, **kwargs) if decomposition else NotImplemented
    args, kwargs = tree_map_only(
        Tensor, lambda x: x.clone(memory_format=contiguous_format), (args, kwargs)
    )
    y = op(*args, **kwargs)
    if not is_elementwise:
        return y
    strides = compute_elementwise_output_strides(*(x.expand(y.shape) for x in tensors))
    return aten.copy(y.new_empty_strided(y.shape, strides), y)
