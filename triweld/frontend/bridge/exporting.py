"""A function or a module as a functional ATen graph, by way of `torch.export`."""

from __future__ import annotations

import copy
import inspect
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node

from triweld.frontend.aten.decompositions import decompositions
from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import LOWERINGS, aten, lowers
from triweld.frontend.fx.queries import example, users_line
from triweld.frontend.sdpa.routing import decomposed_sdpa
from triweld.graph.nodes import Value
from triweld.graph.ops.statistics import stop_gradient
from triweld.graph.types import TensorType
from triweld.support.compat.of_torch import (
    OpOverload,
    recording_whole_stacks,
    schema_of,
    with_graph_module,
)
from triweld.support.errors import SourceLine, TriweldError, unknown

NamedAxes = Mapping[str, Mapping[int, str]]
# torch's decompositions would drop a `detach`.
_detached = define("stop_gradient(Tensor x) -> Tensor", torch.clone, torch.empty_like)


@lowers(_detached)
def _lowered_stop(out: TensorType, x: Value) -> Value:
    return stop_gradient(x) if x.dtype.is_floating_point else x


def exported(
    subject: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], axes: NamedAxes
) -> ExportedProgram:
    """`axes` has, for some of its arguments, the axes whose sizes may vary."""
    module = _as_a_module(subject)
    try:
        given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TriweldError(f"these inputs do not fit: {error}") from None
    except ValueError:  # one of torch's own functions
        return exported(lambda *inputs: subject(*inputs, **kwargs), args, {}, axes)
    shapes = torch.export.ShapesCollection()
    tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    for name, named in axes.items():
        if name not in tensors:
            raise unknown("tensor input", name, tensors)
        if not all(
            isinstance(k, int) and -tensors[name].ndim <= k < tensors[name].ndim for k in named
        ):
            raise TriweldError(f"the input {name!r} has no axes {list(named)}")
        if any(tensors[name].shape[k] < 2 for k in named):
            raise TriweldError(f"torch fixes a size of 0 or 1, so give {name!r} a larger example")
        shapes[tensors[name]] = {k % tensors[name].ndim: Dim.DYNAMIC for k in named}
    how: dict[str, Any] = {"dynamic_shapes": shapes} if axes else {}
    try:
        with recording_whole_stacks():
            return torch.export.export(
                module,
                tuple(args),
                dict(kwargs),
                prefer_deferred_runtime_asserts_over_guards=True,
                **how,
            )
    except Exception as error:
        raise _not_captured(error) from error


def functional(program: ExportedProgram) -> ExportedProgram:
    """With only ops that have lowerings, where that is possible."""
    graph = copy.deepcopy(program.graph_module)
    for node in list(graph.graph.nodes):
        _keep_its_meaning(node)
    graph.recompile()
    table = {
        op: rule
        for op, rule in torch.export.default_decompositions().items()
        if op not in LOWERINGS
    }
    table |= decompositions() | {aten.scaled_dot_product_attention.default: decomposed_sdpa}
    try:
        return with_graph_module(program, graph).run_decompositions(table)
    except Exception as error:
        raise _not_captured(error) from error


def _keep_its_meaning(node: Node) -> None:
    """Decomposing may change strides, which a view depends on, and forgets what has no gradient."""
    if node.target is aten.view.default:
        node.target = aten.reshape.default
    elif node.target is aten.detach.default and not any(map(_updates_in_place, node.users)):
        node.target = _detached
    elif getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and not node.args[0]:
        for result in [x for x in node.users if isinstance(example(x), torch.Tensor)]:
            with node.graph.inserting_after(result):
                stopped = node.graph.call_function(_detached, (result,))
            stopped.meta = dict(result.meta)
            result.replace_all_uses_with(stopped, lambda user: user is not stopped)  # noqa: B023
            result.name, stopped.name = f"{result.name}_attached", result.name


def _updates_in_place(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _as_a_module(subject: Callable[..., Any]) -> nn.Module:
    if isinstance(subject, nn.Module):
        return subject
    if not callable(subject):
        raise TriweldError(f"expected a function or a module, not {type(subject).__name__}")
    owner = getattr(subject, "__self__", None)
    if isinstance(owner, nn.Module) and inspect.ismethod(subject):
        module = copy.copy(owner)
        module.forward = types.MethodType(subject.__func__, module)
    else:
        module = nn.Module()
        module.forward = subject
    return module


def _not_captured(error: Exception) -> TriweldError:
    frames = [
        SourceLine(x.filename, x.lineno or 0) for x in traceback.extract_tb(error.__traceback__)
    ]
    cause = str(error).strip().partition("\n")[0]
    if "not a known type" in cause:
        cause = (
            f"{cause.partition(', which')[0]}; give tensors, as use_cache=False would for a cache"
        )
    if "data-dependent" in cause:
        cause = "Python code needs a tensor's value, as in an `if` or a call of `item`"
    refusal = TriweldError(
        f"torch.export cannot capture this: {cause}", hint="torch.compile can run it"
    )
    refusal.line = users_line(frames)
    return refusal
