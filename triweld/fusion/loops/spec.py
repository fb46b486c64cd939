"""Making a group into a kernel. Its loop nest is derived once, and its spec from that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from triweld.fusion.loops.kinds import anchored_nest, nest_type
from triweld.fusion.loops.nest import LoopNest, NotOneKernel
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.group import SPEC_RULES, KernelSpec, make_group
from triweld.graph.program import Program

_DERIVATIONS: dict[str, Callable[[Program], LoopNest]] = {}
_NESTS: WeakKeyDictionary[Program, LoopNest] = WeakKeyDictionary()  # a body never changes


def register_kind(kind: str, derive: Callable[[Program], LoopNest]) -> None:
    """Add a kind of kernel. `derive` gives the nest of a body, or raises `NotOneKernel`."""
    _DERIVATIONS[kind] = derive
    SPEC_RULES[kind] = functools.partial(_derived_spec, kind=kind)


def make_kernel(
    body: Program,
    operands: list[Value],
    kind: str | None = None,
    reasons: Mapping[str, str] | None = None,
) -> Node:
    """A group of `body` with its spec. With no `kind`, that follows from the anchors."""
    spec = _derived_spec(body, None) if kind is None else SPEC_RULES[kind](body)
    return make_group(body, operands, spec, reasons)


def nest_of(kernel: Node) -> LoopNest:
    return _nest(kernel.attrs["body"], kernel.attrs["spec"].kind)


def _nest(body: Program, kind: str | None) -> LoopNest:
    if body not in _NESTS or kind not in (None, _NESTS[body].kind):
        _NESTS[body] = _DERIVATIONS[kind](body) if kind else _fitted_nest(body)
    return _NESTS[body]


def _derived_spec(body: Program, kind: str | None) -> KernelSpec:
    nest = _nest(body, kind)
    return KernelSpec(
        kind=nest.kind,
        loops=tuple(nest.extents.items()),
        anchors=tuple(k for k, node in enumerate(body) if nest_type(node.op)),
        lines=tuple(map(str, dict.fromkeys(node.line for node in body if node.line))),
    )


def _fitted_nest(body: Program) -> LoopNest:
    nest, misfit = anchored_nest(body)
    if misfit is not None:
        raise NotOneKernel(f"{misfit.op.name} does not fit the loops of a {nest.kind} kernel")
    return nest


for _kind in ("pointwise", "reduction", "matmul", "grouped_matmul", "scatter"):
    register_kind(_kind, _fitted_nest)
