"""The ops that no kernel runs, written as Python that needs only torch.

The code finds its operands in `x`, the named sizes in `sizes`, and the device in `device`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from triweld.fusion.memory.layout import strides_of
from triweld.fusion.rewrites.library_calls import cublas
from triweld.graph.nodes import Node
from triweld.graph.ops import convolution_calls
from triweld.graph.ops.calls import CALLS, Slot, display_name
from triweld.graph.ops.creation import constant
from triweld.graph.ops.memory import alias
from triweld.graph.symbolic.expressions import Expr, render
from triweld.graph.text.validation import TORCHS_OWN
from triweld.support.errors import TriweldError

# Each gives the op's result, or a tuple of them. Its attributes are filled in by name.
SPELLINGS = {
    "alias": "_alias(x[0], {shape}, {strides}, {offset}, {of})",
    "constant": "_kept_on(device, _constants, {key})",
    "seed": "torch.randint(2**62, (), device=device)",
    "sort": "x[0].sort(dim={axis}, descending=bool({descending}), stable=True)",
    "top_k": "x[0].topk({k}, {axis}, bool({largest}))",
    "ordered_put": "x[0].index_put([i.expand(x[1].shape) for i in x[2:]], x[1], bool({add}))",
}
# These run their references, whose source is copied into the module.
COPIED: dict[str, Any] = {
    "cublas": cublas.reference,
    **dict.fromkeys(("conv2d", "conv2d_input_grad", "conv2d_weight_grad"), convolution_calls),
}
# The views that may end an output, as they follow a tensor's name.
_VIEWS = {
    "transpose": ".permute({order})",
    "broadcast_to": ".expand({shape})",
    "reshape": ".reshape({shape})",
    "narrow": "[{skipped}{start} : {start} + ({length}) * ({step}) : {step}]",
}


def step_lines(node: Node, constants: dict[str, torch.Tensor]) -> Iterator[str]:
    """The body of a function that runs `node`. A constant's value is added to `constants`."""
    positions = list(range(len(node.results)))
    if node.op in CALLS.values():
        call, positions = _operator_call(node), [result[0] for result in node.attrs["results"]]
    elif node.op is constant:
        constants[key := str(len(constants))] = node.attrs["value"]
        call = SPELLINGS["constant"].format(key=repr(key))
    elif node.op.name in SPELLINGS:
        call = SPELLINGS[node.op.name].format_map(_spelt_attrs(node))
    elif node.op.name in COPIED:
        call = f"{node.op.reference.__name__}(*x, **{spelt(dict(node.attrs))})"
    else:
        hint = "define it with tw.composite or tw.Pointwise, which become kernels"
        raise _refusal(node, "it has no kernel, and runs as Python code", hint)
    if node.op is alias:
        yield f"return [{call}]"
        return
    if node.op in CALLS.values() and all(value.weak for value in node.operands):
        yield from ("with device:", f"    y = _flattened({call})")
    else:
        yield f"y = _flattened({call})"
    name = f"the result of {display_name(node)}"
    yield "return ["
    for k, value in zip(positions, node.results, strict=True):
        layout = f"{spelt(value.shape)}, {spelt(strides_of(value))}"
        yield f"    _result({name!r}, y[{k}], {value.dtype}, {layout}),"
    yield "]"


def view_suffix(node: Node) -> str:
    return _VIEWS[node.op.name].format(
        skipped=":, " * node.attrs.get("axis", 0), **_spelt_attrs(node)
    )


def spelt(attr: Any) -> str:
    match attr:
        case Expr():
            return render(attr, lambda a: f"sizes[{a.name!r}]" if a.kind == "symbol" else None)
        case Slot():
            return f"x[{attr.position}]"
        case tuple():
            return f"({', '.join(map(spelt, attr))}{',' * (len(attr) == 1)})"
        case list():
            return f"[{', '.join(map(spelt, attr))}]"
        case dict():
            return f"{{{', '.join(f'{key!r}: {spelt(item)}' for key, item in attr.items())}}}"
        case float() if not math.isfinite(attr):
            return f"float('{attr}')"
        case complex():
            return f"complex({spelt(attr.real)}, {spelt(attr.imag)})"
        case torch.device():
            return f"torch.device({str(attr)!r})"
        case (
            int() | float() | str() | None | torch.dtype() | torch.layout() | torch.memory_format()
        ):
            return repr(attr)
    raise TriweldError(f"an argument of the kind {type(attr).__name__} cannot be exported")


def _spelt_attrs(node: Node) -> dict[str, str]:
    return {name: spelt(attr) for name, attr in node.attrs.items()}


def _operator_call(node: Node) -> str:
    target, args, kwargs = (node.attrs[name] for name in ("target", "args", "kwargs"))
    if target.partition(".")[0] not in TORCHS_OWN:
        raise _refusal(node, "it is not part of ATen", None)
    arguments = [*map(spelt, args), *([f"**{spelt(kwargs)}"] if kwargs else [])]
    return f"torch.ops.{target}({', '.join(arguments)})"


def _refusal(node: Node, cause: str, hint: str | None) -> TriweldError:
    where = f" at {node.line}" if node.line else ""
    return TriweldError(f"{display_name(node)}{where} cannot be exported: {cause}", hint=hint)
