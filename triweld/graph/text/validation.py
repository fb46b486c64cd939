"""What a program from text may hold. Attributes end up in generated source and in calls of torch,
so each must be of the kind that its op declares, and a call must be of a tensor operator."""

from __future__ import annotations

import functools
import inspect
import math
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from triweld.graph import limits
from triweld.graph.nodes import Node, Op
from triweld.graph.ops.calls import CALLS, Slot, find_operator
from triweld.graph.ops.custom_gradients import rules_of
from triweld.graph.ops.group import all_nodes
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Expr, at_most
from triweld.graph.types import DTYPE_NAMES, is_integer
from triweld.support.compat.of_operators import OpOverload, has_kernel, schema_of, tree_leaves
from triweld.support.errors import ShapeError, TriweldError

TORCHS_OWN = ("aten", "prims")


def _is_size(attr: Any) -> bool:
    return isinstance(attr, Expr) or is_integer(attr)


def _is_shape(attr: Any) -> bool:
    return isinstance(attr, tuple) and all(map(_is_size, attr))


def _is_number(attr: Any) -> bool:
    return isinstance(attr, int | float | Expr)


_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "bool": ("True or False", lambda attr: isinstance(attr, int | None)),
    "int": ("an integer", _is_size),
    "Size": ("a size", _is_size),
    "Shape": ("a tuple of sizes", _is_shape),
    "Shape | None": ("a tuple of sizes", lambda attr: attr is None or _is_shape(attr)),
    "float": ("a number", _is_number),
    "Number": ("a number", _is_number),
    "str": ("text", lambda attr: isinstance(attr, str)),
}


def check_node(node: Node) -> None:
    op = node.op
    for name, attr in node.attrs.items():
        kind, is_of_kind = _KINDS.get(_annotations(op).get(name, ""), ("", None))
        if is_of_kind and not is_of_kind(attr):
            raise TriweldError(f"{op.name} takes {kind} as {name}, not {reprlib.repr(attr)}")
    if op in CALLS.values():
        _check_call(len(node.operands), **node.attrs)
    for value in node.results:
        check_shape(value.shape)
    required = op.requires(*node.operands, **node.attrs) if op.requires else ()
    if any(at_most(size, -1) for size in required):
        raise ShapeError(f"{op.name} does not fit {', '.join(str(x.type) for x in node.operands)}")


def check_shape(shape: Collection[Any]) -> None:
    check_product(shape)
    limits.ELEMENTS.check(math.prod(size for size in shape if isinstance(size, int) and size))


def check_product(sizes: Iterable[Any]) -> None:
    """Refuse sizes that would take long to multiply out."""
    symbolic = [size for size in sizes if isinstance(size, Expr)]
    limits.TERMS.check(math.prod(len(size.terms) for size in symbolic))
    for size in symbolic:
        limits.SIZE_DEGREE.check(max(map(len, size.terms)))
        limits.SIZE_TEXT.check(len(size.key))
        limits.INTEGER_BITS.check(max(count.bit_length() for count in size.terms.values()))


def check_operators(program: Program, trusted: Collection[str]) -> None:
    """Refuse calls of anything but torch's tensor operators, and of those that are `trusted`."""
    for rule in rules_of(program):
        check_operators(rule, trusted)
    calls = (node for node in all_nodes(program) if node.op in CALLS.values())
    for target in dict.fromkeys(node.attrs["target"] for node in calls):
        namespace = target.partition(".")[0]
        if namespace in trusted:
            continue
        if namespace not in TORCHS_OWN:
            hint = f"if you trust the file, pass allow=[{namespace!r}] or --allow {namespace}"
            raise TriweldError(f"the program calls {target}, which is not part of ATen", hint=hint)
        if not _only_computes(target):
            advice = None if target.count(".") == 2 else "name an overload, as in aten.exp.default"
            message = f"the program calls {target}, which is not a tensor operator"
            raise TriweldError(message, hint=advice)


@functools.cache
def _annotations(op: Op) -> dict[str, str]:
    """The annotation of each attribute of a built-in op. A user's op checks its own."""
    is_built_in = str(inspect.unwrap(op.infer).__module__).startswith("triweld.")
    return {name: p.annotation for name, p in op.signature.parameters.items() if is_built_in}


def _check_call(operands: int, target: str, args: Any, kwargs: Any, results: Any) -> None:
    if not (isinstance(args, tuple) and isinstance(kwargs, dict)):
        raise TriweldError("a call's args are a tuple, and its kwargs a dict")
    for slot in tree_leaves((args, kwargs)):
        if isinstance(slot, Slot) and not (is_integer(k := slot.position) and 0 <= k < operands):
            raise TriweldError(f"this call has no {slot}")
    for position, dtype, shape, strides in results:
        is_laid_out = _is_shape(shape) and _is_shape(strides) and len(shape) == len(strides)
        if not (is_integer(position) and dtype in DTYPE_NAMES and is_laid_out):
            raise TriweldError("each result of a call is (position, dtype, shape, strides)")


def _only_computes(target: str) -> bool:
    """Whether an ATen operator is a pure function of tensors, unlike `save` or `from_file`."""
    if target.count(".") != 2:
        return False
    operator = find_operator(target)
    if not isinstance(operator, OpOverload):
        return False
    if (schema := schema_of(operator)).is_mutable or not has_kernel(operator):
        return False
    gives_a_tensor = any("Tensor" in str(result.type) for result in schema.returns)
    return gives_a_tensor and all(argument.name != "filename" for argument in schema.arguments)
