"""Running a program op by op in eager. This is the meaning that every stage has to keep."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from triweld.graph.nodes import Input, Literal, Node, Value
from triweld.graph.ops.composite import Composite
from triweld.graph.ops.creation import number_tensor
from triweld.graph.ops.group import body_of
from triweld.graph.ops.lookup import put
from triweld.graph.ops.pointwise import Pointwise
from triweld.graph.ops.reductions import ReduceOrScan
from triweld.graph.ops.views import View, flip
from triweld.graph.program import Program
from triweld.graph.symbolic import expressions
from triweld.graph.types import QUARTER_FLOATS
from triweld.support.algorithms import dead_after
from triweld.support.compat.of_operators import tree_map_only
from triweld.support.tensors import autocast_dtype

Bindings = Mapping[str, int]
NodeRunner = Callable[[Node, list[Any], Bindings, torch.device], Sequence[torch.Tensor]]


def run_node(
    node: Node, operands: list[Any], bindings: Bindings, device: torch.device
) -> Sequence[torch.Tensor]:
    """The node's results. Weak operands are Python numbers."""
    op = node.op
    if autocast_dtype(device) is not None:
        with torch.autocast(device.type, enabled=False):  # a program has settled its dtypes
            return run_node(node, operands, bindings, device)
    if (body := body_of(node)) is not None:
        return run_program(body, operands, bindings, device)
    if isinstance(op, Composite) and not (op.has_reference and _has_tensor(operands)):
        stand_ins = [
            x if isinstance(x, Literal) else Input("x", x.type, weak=x.weak) for x in node.operands
        ]
        inputs = {x: given for x, given in zip(stand_ins, operands) if isinstance(x, Input)}
        definition = Program(op.name, inputs, op.expand(stand_ins, node.attrs))
        return run_program(definition, list(inputs.values()), bindings, device)
    if isinstance(op, Pointwise):
        return [_run_pointwise(op, node, operands, device)]
    if isinstance(op, View | ReduceOrScan):
        operands = [
            given if torch.is_tensor(given) else number_tensor(given, value.dtype, device)
            for value, given in zip(node.operands, operands, strict=True)
        ]
    attrs = concrete(node.attrs, bindings) if bindings else node.attrs
    if (isinstance(op, ReduceOrScan) or op in (flip, put)) and node.result.dtype in QUARTER_FLOATS:
        widened = (x.float() if x.dtype in QUARTER_FLOATS else x for x in operands)
        return [op.reference(*widened, **attrs).to(node.result.dtype)]
    if _has_tensor(operands):
        results = op.reference(*operands, **attrs)
    else:
        with torch.device(device):
            results = op.reference(*operands, **attrs)
    return [results] if isinstance(results, torch.Tensor) else results


def run_program(
    program: Program,
    arguments: Sequence[Any],
    bindings: Bindings,
    device: torch.device,
    run: NodeRunner = run_node,
) -> list[torch.Tensor]:
    values: dict[Value, Any] = dict(zip(program.inputs, arguments, strict=True))
    deaths = dead_after([node.operands for node in program], kept=set(program.outputs))
    for node, dead in zip(program, deaths):
        operands = [
            concrete(value.number, bindings) if isinstance(value, Literal) else values[value]
            for value in node.operands
        ]
        values.update(zip(node.results, run(node, operands, bindings, device), strict=True))
        for value in dead:
            values.pop(value, None)
    return [values[value] for value in program.outputs]


def concrete(attr: Any, bindings: Bindings) -> Any:
    """`attr` with each symbolic size in it replaced by its value."""
    if type(attr) is tuple:  # a call with new sizes asks for each input's shape
        return tuple([n if type(n) is int else concrete(n, bindings) for n in attr])
    if isinstance(attr, expressions.Expr):
        return expressions.evaluate(attr, bindings)
    return tree_map_only(expressions.Expr, lambda size: expressions.evaluate(size, bindings), attr)


def _run_pointwise(
    op: Pointwise, node: Node, operands: list[Any], device: torch.device
) -> torch.Tensor:
    """The op's reference, on operands that are converted to the dtypes that it computes in.

    Some of torch's ops refuse bools or integers, and only on CUDA do all keep a Python number in
    fp32 beside a 16-bit tensor.
    """
    dtypes = op.input_dtypes(node)
    tensors = [
        number_tensor(given, dtype, device) if value.weak else given.to(dtype)
        for value, given, dtype in zip(node.operands, operands, dtypes, strict=True)
    ]
    if op.wide_numbers and len(set(dtypes)) > 1:
        tensors = [tensor.float() for tensor in tensors]
    if not op.exact:  # torch has almost no arithmetic in fp8
        tensors = [x.float() if x.dtype in QUARTER_FLOATS else x for x in tensors]
    return op.reference(*tensors, **node.attrs).to(node.result.dtype)


def _has_tensor(operands: Sequence[Any]) -> bool:
    return any(isinstance(operand, torch.Tensor) for operand in operands)
