"""The private parts of torch that the backend needs, in one place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import (
    compute_elementwise_output_strides,
    is_contiguous_or_false,
    suggest_memory_format,
)

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "aot_autograd",
    "compute_elementwise_output_strides",
    "core_aten_decompositions",
    "get_decompositions",
    "is_contiguous_or_false",
    "min_cut_rematerialization_partition",
    "suggest_memory_format",
]


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Make the name work in a bare checkout. An installed package has its entry point."""
    if name not in torch.compiler.list_backends(exclude_tags=()):
        registry.register_backend(backend, name)


def boxed(function: Any) -> Any:
    """Tell AOTAutograd that `function` takes one list, which it may empty."""
    function._boxed_call = True
    return function


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def never_negative(expression: Any, number: Any) -> bool:
    """Whether torch knows that a part of `number`'s expression is at least zero."""
    return bool(number.node.shape_env.bound_sympy(expression).lower >= 0)


def is_plain_integer(number: Any) -> bool:
    """A symbolic integer, other than the stand-in for a jagged tensor's ragged size."""
    return isinstance(number, torch.SymInt) and not isinstance(number.node.hint, torch.SymInt)


def inputs_updated_after_the_forward(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """AOTAutograd returns their new values, and copies those in itself."""
    outputs = joint.output_node().meta.get("desc", ())
    updated = [output.mutated_input for output in outputs if hasattr(output, "mutated_input")]
    return [node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in updated]


def with_its_data(gradient: Any) -> Any:
    """Autograd may pass a tensor whose zeros or sign are only a flag, which a kernel cannot see."""
    if not isinstance(gradient, torch.Tensor):
        return gradient
    return gradient.clone() if gradient._is_zerotensor() else gradient.resolve_neg()


def example_value(number: int | torch.SymInt, otherwise: int) -> int:
    """The value that a symbolic integer had when it was traced. It adds no guard."""
    if isinstance(number, int):
        return number
    return otherwise if number.node.hint is None else int(number.node.hint)


@contextlib.contextmanager
def compiling_everything_at_once() -> Iterator[None]:
    """Compile a backward with its forward, and never give up on a frame for its recompiles."""
    limits = {"recompile_limit": 1 << 30, "accumulated_recompile_limit": 1 << 30}
    eager_backward = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with torch._dynamo.config.patch(limits), eager_backward, _meta_gradients():
        yield


@contextlib.contextmanager
def _meta_gradients() -> Iterator[None]:
    """While tracing meta tensors, torch drops the gradient of composite ops such as `nll_loss`.

    Their Python meta kernels hide the definitions that autograd would differentiate.
    """
    keys = torch._C.DispatchKey
    hidden = [
        op
        for op in decomposition_table
        if isinstance(op, OpOverload)
        and keys.AutogradMeta not in op.py_kernels
        and torch._C._dispatch_has_kernel(op.name())
        and op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd)
    ]
    try:
        for op in hidden:
            op.py_impl(keys.AutogradMeta)(op.decompose)
        yield
    finally:
        for op in hidden:
            op.py_kernels.pop(keys.AutogradMeta, None)
            op._dispatch_cache.clear()


def fake_mode_of(traced: Any) -> contextlib.AbstractContextManager[Any]:
    """The mode in which ops on this traced tensor give others like it."""
    return traced.fake_mode
