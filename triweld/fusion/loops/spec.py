"""Working out a group's loops from its sub-program alone, so that any group can be compiled."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from triweld.fusion.attention.legality import Form, form_of
from triweld.fusion.attention.nest import Mismatch
from triweld.fusion.loops.nest import Nest, Place
from triweld.fusion.memory.layout import is_elementwise, is_fusible
from triweld.graph.nodes import Node, Value
from triweld.graph.ops.lookup import put
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.memory import write
from triweld.graph.program import Program
from triweld.graph.symbolic.indexing import Axes
from triweld.support.errors import TriweldError

_FORMS: WeakKeyDictionary[Program, Form | None] = WeakKeyDictionary()  # they take long to derive


@dataclass(frozen=True)
class Analysis:
    """A group's loops, the place of each output, and the places at which each input is read."""

    nest: Nest
    stores: dict[Value, Place]
    loads: dict[Value, list[Place]]
    form: Form | None = None  # of an attention kernel

    @property
    def grid(self) -> frozenset[str]:
        """The loops whose blocks go to different programs."""
        return self.nest.everywhere - {"r"} if self.form is None else self.form.nest.grid


def analyse(
    body: Program, memory_order: Callable[[Value], Axes], nest: Nest | None = None
) -> Analysis:
    """`nest` is for a group of nothing but pointwise ops, which may be walked in any way."""
    try:
        nest = nest or _place_forward(body)
    except TriweldError:
        if (form := attention_form(body)) is None:
            raise
        places = {value: form.nest.places[value] for value in body.outputs}
        return Analysis(form.nest, places, form.loads, form)
    uses: dict[Value, dict[Place, None]] = defaultdict(dict)
    stores: dict[Value, Place] = {}
    outputs = set(body.outputs)
    for node in reversed(body.nodes):
        value = node.result
        if value in outputs:
            alike = [place for other, place in stores.items() if _stored_alike(other, value)]
            place = stores[value] = _store_place(
                nest, node, [*uses[value], *alike], memory_order(value)
            )
            uses[value][place] = None
        for place in uses.pop(value, ()):
            for operand, read in nest.reads(node, place):
                uses[operand][read] = None
    if len(stores) < len(outputs):
        raise _not_one_kernel("it gives back one of its inputs")
    return Analysis(nest, stores, {value: list(uses[value]) for value in body.inputs})


def attention_form(body: Program) -> Form | None:
    """For a group with a product that no ordinary kernel can hold."""
    if body not in _FORMS:
        _FORMS[body] = _derived_form(body)
    return _FORMS[body]


def _derived_form(body: Program) -> Form | None:
    if any(node.op is matmul for node in body) and all(map(is_fusible, body)):
        try:
            _place_forward(body)
        except TriweldError:
            with contextlib.suppress(Mismatch):
                return form_of(body)
    return None


def _stored_alike(a: Value, b: Value) -> bool:
    return a.shape == b.shape and a.made_by(put) is None


def _store_place(nest: Nest, node: Node, computed_at: list[Place], order: Axes) -> Place:
    """A loose output is right at any place that visits it once; one in use saves work."""
    if node.op is put or node.result in nest.places:
        return nest.place_of(node)
    visiting_once = (place for place in computed_at if place.loops is not None)
    place = next(visiting_once, None) or nest.walk(node.result.shape, order)
    if place is None:
        raise _not_one_kernel(f"{node.result.type} does not fit its loops")
    return place


def _place_forward(body: Program) -> Nest:
    for node in body:
        if not is_fusible(node) and node.op is not write:
            raise _not_one_kernel(f"a kernel cannot hold {node.op.name}")
        if node.op is put and node.operands[0].node is not None:
            raise _not_one_kernel("a put changes a value from outside its group")
    anchors = [node for node in body if not is_elementwise(node) and node.op is not write]
    if not anchors:
        last = next(node.result for node in reversed(body.nodes) if node.result in body.outputs)
        return Nest("pointwise", x=last.type.numel)
    first = next((node for node in anchors if node.op is matmul), anchors[0])
    nest = Nest.around(first)
    for node in body:
        must_fit = node in anchors or any(x in nest.places or x.made_by(put) for x in node.operands)
        if node is not first and must_fit and not nest.admit(node):
            raise _not_one_kernel(f"{node.op.name} does not fit the loops of {first.op.name}")
    return nest


def _not_one_kernel(reason: str) -> TriweldError:
    return TriweldError(f"this group cannot be one kernel: {reason}")
