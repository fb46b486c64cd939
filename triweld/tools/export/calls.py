"""The ops that no kernel runs, written as Python that needs only torch.

The code finds its operands in `x`, the named sizes in `sizes`, and the device in `device`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from triweld.fusion.memory.layout import strides_of
from triweld.graph.nodes import Node
from triweld.graph.ops.calls import CALLS, Slot, display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.memory import alias
from triweld.graph.symbolic.expressions import Expr, render
from triweld.graph.text.validation import TORCHS_OWN
from triweld.support import torch_calls
from triweld.support.errors import TriweldError


def step_lines(node: Node, constants: dict[str, torch.Tensor]) -> Iterator[str]:
    """The body of a function that runs `node`. A constant's value is added to `constants`."""
    positions = list(range(len(node.results)))
    if node.op in CALLS.values():
        call, positions = _operator_call(node), [result[0] for result in node.attrs["results"]]
    elif node.op is constant:
        tensor = node.attrs["value"]  # another plan may have added it already
        key = next((k for k, x in constants.items() if x is tensor), str(len(constants)))
        constants[key] = tensor
        call = f"_kept_on(device, _constants, {key!r})"
    else:
        call = reference_call(node, "*x")
    if node.op is alias:
        yield f"return [{call}]"
        return
    if all(value.weak for value in node.operands):
        yield from ("with device:", f"    y = _flattened({call})")
    else:
        yield f"y = _flattened({call})"
    name = f"the result of {display_name(node)}"
    yield "return ["
    for k, value in zip(positions, node.results, strict=True):
        layout = f"{as_code(value.shape)}, {as_code(strides_of(value))}"
        yield f"    as_planned({name!r}, y[{k}], {value.dtype}, {layout}),"
    yield "]"


def reference_call(node: Node, operands: str) -> str:
    """The module has a copy of `torch_calls`, and so of each reference that is defined there."""
    if getattr(node.op.reference, "__module__", None) != torch_calls.__name__:
        hint = "define it with tw.composite or tw.Pointwise, which become kernels"
        raise _refusal(node, "it has no kernel, and runs as Python code", hint)
    attrs = (f"{name}={as_code(attr)}" for name, attr in node.attrs.items())
    return f"{node.op.reference.__name__}({', '.join([operands, *attrs])})"


def as_code(attr: Any) -> str:
    match attr:
        case Expr():
            return render(attr, lambda a: f"sizes[{a.name!r}]" if a.kind == "symbol" else None)
        case Slot():
            return f"x[{attr.position}]"
        case tuple():
            return f"({', '.join(map(as_code, attr))}{',' * (len(attr) == 1)})"
        case list():
            return f"[{', '.join(map(as_code, attr))}]"
        case dict():
            return f"{{{', '.join(f'{key!r}: {as_code(item)}' for key, item in attr.items())}}}"
        case float() if not math.isfinite(attr):
            return f"float('{attr}')"
        case complex():
            return f"complex({as_code(attr.real)}, {as_code(attr.imag)})"
        case torch.device():
            return f"torch.device({str(attr)!r})"
        case (
            int() | float() | str() | None | torch.dtype() | torch.layout() | torch.memory_format()
        ):
            return repr(attr)
    raise TriweldError(f"an argument of the kind {type(attr).__name__} cannot be exported")


def _operator_call(node: Node) -> str:
    target, args, kwargs = (node.attrs[name] for name in ("target", "args", "kwargs"))
    if target.partition(".")[0] not in TORCHS_OWN:
        raise _refusal(node, "it is not part of ATen", None)
    arguments = [*map(as_code, args), *([f"**{as_code(kwargs)}"] if kwargs else [])]
    return f"torch.ops.{target}({', '.join(arguments)})"


def _refusal(node: Node, cause: str, hint: str | None) -> TriweldError:
    where = f" at {node.line}" if node.line else ""
    return TriweldError(f"{display_name(node)}{where} cannot be exported: {cause}", hint=hint)
