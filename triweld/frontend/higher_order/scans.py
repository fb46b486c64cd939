"""`associative_scan`, with its combining code imported and with Triweld's gradient.

torch's own gradient takes memory in the square of the length, and is wrong where the members of a
tuple mix, as in a linear recurrence.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from triweld.frontend.aten.decompositions import decompositions
from triweld.frontend.aten.operators import define
from triweld.frontend.aten.table import Types, fitted, lowers
from triweld.frontend.fx.importer import import_function
from triweld.frontend.fx.queries import SCALARS, is_plain, tensors_in
from triweld.graph import scans
from triweld.graph.eager.evaluate import run_program
from triweld.graph.nodes import Input, Value
from triweld.graph.ops.creation import filled_like
from triweld.graph.program import Program
from triweld.graph.types import TensorType, widened
from triweld.support.compat.of_torch import (
    example_value,
    make_fx,
    statically_known_true,
    tree_leaves,
)
from triweld.support.errors import TriweldError


def route_scan(node: Node) -> None:
    """Make a call Triweld's scan, if its combining code is elementwise."""
    call: Any = node
    function, xs, captured = call.args
    module = call.graph.owning_module.get_submodule(function.target)
    parameters = module.graph.find_nodes(op="placeholder")[2 * len(xs) :]
    # Dynamo also passes each symbolic size, whether it is read or not.
    read = [x if parameter.users else None for x, parameter in zip(captured, parameters)]
    slices = [_stand_in(x.meta["example_value"], skipped_axes=1) for x in xs]
    others = [x and _stand_in(x.meta["example_value"]) for x in read]
    with contextlib.suppress(TriweldError):
        combine = scans.closed_combiner(_imported(module, slices, others))
        node.target, node.args = _scan, (combine, xs, [x for x in read if x is not None])


def _stand_in(traced: Any, skipped_axes: int = 0) -> Tensor:
    """A small tensor that broadcasts alike."""
    if not isinstance(traced, Tensor):
        return torch.tensor(example_value(traced, 1))
    shape = [min(example_value(n, 2), 2) for n in traced.shape[skipped_axes:]]
    return torch.ones(shape, dtype=widened(traced.dtype), device=traced.device)


def _imported(module: GraphModule, slices: list[Tensor], others: list[Tensor | None]) -> Program:
    def combine(*given: Tensor) -> list[Tensor]:
        rest = iter(given[2 * len(slices) :])
        captured = (None if x is None else next(rest) for x in others)
        return tree_leaves(module(*given[: 2 * len(slices)], *captured))

    given = [*slices, *(x.clone() for x in slices), *tensors_in(others)]
    calls = (node for node in module.graph.nodes if node.op != "placeholder")
    reads_sizes = any(isinstance(node.meta.get("example_value"), SCALARS) for node in calls)
    if reads_sizes or not all(map(is_plain, given)):
        raise TriweldError("the combining code is not one of scalars")
    try:
        graph = make_fx(combine, decompositions())(*given)
    except (RuntimeError, TypeError) as error:  # it names a shape
        raise TriweldError("the combining code cannot be traced alone") from error
    return import_function(graph, slices[0].device)


def _scan(combine: str, xs: Sequence[Tensor], captured: Sequence[Any]) -> tuple[Tensor, ...]:
    """Scan the first axis. Tensors that meet in the combining code broadcast in the others."""
    numbers = (
        x if isinstance(x, Tensor) else xs[0].new_full((), x, dtype=_dtype_of(x)) for x in captured
    )
    tensors = [x.to(widened(x.dtype)) for x in (*xs, *(x.to(xs[0].device)[None] for x in numbers))]
    rank = max(x.ndim for x in tensors)
    padded = [x[(slice(None), *[None] * (rank - x.ndim))] for x in tensors]
    results = []
    for k, x in enumerate(xs):
        # Results of one shape name the same scan, and so share its work.
        peers = [j for j, other in enumerate(xs) if _are_alike(x, other)]
        members, of_members = scans.restricted(combine, peers)
        alike = torch.broadcast_tensors(*(padded[j] for j in members))
        y = _Scan.apply(of_members, members.index(k), *alike)
        if any(a is not b and a != b for a, b in zip(y.shape, padded[k].shape)) or x.ndim < rank:
            y = y[tuple(map(slice, padded[k].shape))].reshape(x.shape).contiguous()
        results.append(y.to(x.dtype))
    return tuple(results)


def _are_alike(x: Tensor, y: Tensor) -> bool:
    return x.ndim == y.ndim and all(statically_known_true(a == b) for a, b in zip(x.shape, y.shape))


def _dtype_of(number: Any) -> torch.dtype:
    return torch.tensor(example_value(number, 1)).dtype


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, combine: str, result: int, *xs: Tensor) -> Tensor:
        y = scan(xs, combine, result)
        ctx.attrs = combine, result
        ctx.save_for_backward(y, *xs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        y, *xs = ctx.saved_tensors
        found = zip(scan_backward([dy, y, *xs], *ctx.attrs), ctx.needs_input_grad[2:])
        return None, None, *(dx if is_wanted else None for dx, is_wanted in found)


def _lowered_scan(out: TensorType, xs: Sequence[Value], combine: str, result: int) -> Value:
    alike = [fitted(x, out.shape) for x in xs]
    return scans.associative_scan(*alike, combine=combine, axis=0, result=result)


def _lowered_backward(
    outs: Types, given: Sequence[Value], combine: str, result: int
) -> list[Value]:
    dy, y, *xs = (fitted(x, outs[0].shape) for x in given)
    found = scans.scan_gradients(dy, y, *xs, combine=combine, axis=0, result=result)
    return [filled_like(x, 0) if dx is None else dx for x, dx in zip(xs, found)]


def _eager_backward(given: Sequence[Tensor], combine: str, result: int) -> list[Tensor]:
    inputs = [Input(f"x{k}", TensorType(x.dtype, tuple(x.shape))) for k, x in enumerate(given)]
    found = _lowered_backward([x.type for x in inputs[2:]], inputs, combine, result)
    gradients = run_program(Program("backward", inputs, found), given, {}, given[0].device)
    return [x.new_empty(x.shape).copy_(dx) for x, dx in zip(given[2:], gradients)]


scan = define(
    "associative_scan(Tensor[] xs, str combine, int result) -> Tensor",
    lambda xs, combine, k: scans.associative_scan.reference(*xs, combine=combine, axis=0, result=k),
    lambda xs, combine, k: xs[k].new_empty(xs[k].shape),
)
scan_backward = define(
    "associative_scan_backward(Tensor[] dy_y_xs, str combine, int result) -> Tensor[]",
    _eager_backward,
    lambda given, combine, k: [x.new_empty(x.shape) for x in given[2:]],
)
lowers(scan)(_lowered_scan)
lowers(scan_backward)(_lowered_backward)
