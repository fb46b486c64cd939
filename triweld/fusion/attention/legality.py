"""Showing that a group is one attention kernel, from its sub-program alone.

A softmax needs its row's maximum first, and its sum before the second product. The kernel has
neither until the row ends. So every total has to be linear in `exp(scores - peak)`: it is rescaled
as the peak grows, and whatever else depends on the whole row multiplies it afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from triweld.fusion.attention.factors import Factor, factors_of
from triweld.fusion.attention.nest import TILE, Mismatch, ScoreNest
from triweld.fusion.loops.nest import Place
from triweld.fusion.memory.layout import is_elementwise
from triweld.graph.nodes import Node, Read, Value
from triweld.graph.ops.generator import random
from triweld.graph.ops.matmul import matmul
from triweld.graph.ops.pointwise import exp, maximum, subtract
from triweld.graph.ops.reductions import Reduce
from triweld.graph.program import Program
from triweld.graph.symbolic.expressions import Size, variables_of
from triweld.graph.symbolic.indexing import flatten

OTHER_KEYS = "its softmax and its second matmul do not run over the same keys"
NOT_LINEAR = "the code between its softmax and its second matmul is not linear in the weights"


@dataclass(frozen=True)
class Softmax:
    """`weights` is `exp(scores - shift)`, where the shift follows from `peak`."""

    peak: Node
    scores: Read
    shift: Read
    weights: Value


@dataclass
class Form:
    """`late` holds the factors that each total gets after the loop, and `gates` its selects."""

    nest: ScoreNest
    softmax: Softmax | None = None
    inner: set[Node] = field(default_factory=set)
    late: dict[Node, list[Factor]] = field(default_factory=dict)
    gates: dict[Node, list[Factor]] = field(default_factory=dict)
    of_scores: set[Node] = field(default_factory=set)  # made from inner products, in the loop
    indices: set[Size] = field(default_factory=set)  # all that the kernel may compute
    loads: dict[Value, list[Place]] = field(default_factory=dict)


def form_of(body: Program) -> Form:
    """Any product of the inputs may be the one whose rows or columns the programs take."""
    reasons = []
    for scores in (node for node in body if node.op is matmul):
        for by_columns in (False, True):
            try:
                return _checked(body, _placed(body, ScoreNest(scores, by_columns)))
            except Mismatch as reason:
                reasons.append(reason)
    raise max(reasons, key=lambda reason: str(reason) != OTHER_KEYS)


def _placed(body: Program, nest: ScoreNest) -> ScoreNest:
    for node in body:
        follows = any(value in nest.places for value in node.operands)
        if follows and node.result not in nest.places and not nest.admit(node):
            is_later_product = node.op is matmul and node.operands[2:]
            if not (is_elementwise(node) or is_later_product):
                raise Mismatch(OTHER_KEYS)
        elif not (follows or is_elementwise(node) or node.op is matmul):
            raise Mismatch(OTHER_KEYS)
    places = [nest.places.get(value) for value in body.outputs]
    nest.has_one_tile |= not nest.totals
    if any(place is None or (place.loops == TILE) != nest.has_one_tile for place in places):
        raise Mismatch(OTHER_KEYS)
    return nest


def _checked(body: Program, nest: ScoreNest) -> Form:
    form, finished, scored = Form(nest), set[Value](), set[Value]()
    for node in body:
        if node in nest.totals or not finished.isdisjoint(node.operands):
            finished.add(node.result)
        if node.op is matmul or not scored.isdisjoint(node.operands):
            scored.add(node.result)
    _follow_reads(body, form, scored)
    form.of_scores = {
        node for node in body if node.result in scored and node.result not in finished
    } | {node for node in body if nest.is_tile(node.result) and node not in nest.totals}
    peaks = [
        node for node in nest.totals if isinstance(node.op, Reduce) and node.op.combine is maximum
    ]
    if peaks:
        form.softmax = _softmax(body, nest, peaks, finished)
    for node, tile in nest.totals.items():
        if node not in peaks:
            _split_summand(form, node, tile, finished)
    return form


def _follow_reads(body: Program, form: Form, scored: set[Value]) -> None:
    """A total exists only at its place, and the heads that products take come from memory."""
    nest = form.nest
    uses: dict[Value, dict[Place, None]] = defaultdict(dict)
    for value in body.outputs:
        uses[value][nest.places[value]] = None
    for node in reversed(body.nodes):
        value = node.result
        for place in uses.pop(value, ()):
            if node in nest.totals:
                own = nest.places[value]
                if flatten(own.at, value.shape) != flatten(place.at, value.shape):
                    raise Mismatch("a row of its softmax is read by other rows")
                if set(own.loops or ()) - TILE - variables_of(place.at) - set(place.loops or ()):
                    raise Mismatch("a result with one column is spread over others")
                place = own
            elif node.op is matmul:
                form.inner.add(node)
            reads = nest.reads(node, place)
            heads = reads[node in nest.totals : 2] if node.op is matmul else []
            if any(head in scored for head, _ in heads):
                raise Mismatch("both factors of one of its matmuls depend on the scores")
            form.indices.update([flatten(place.at, value.shape)] if node.op is random else place.at)
            for operand, read in reads:
                uses[operand][read] = None
    form.loads = {value: list(uses[value]) for value in body.inputs}
    nest.products = [node for node in body if node.op is matmul]


def _softmax(body: Program, nest: ScoreNest, peaks: list[Node], finished: set[Value]) -> Softmax:
    if peaks[1:] or nest.extents["j"] == 1:
        raise Mismatch("it takes other maxima than its softmax's")
    folded = factors_of(*nest.totals[peaks[0]][:2])
    for node in body:
        difference = node.operands[0].made_by(subtract) if node.op is exp else None
        if difference is None or not nest.is_tile(node.result):
            continue
        scores, shift = subtract.reads(difference, nest.places[node.result].at)
        is_of_row = all(factor.is_of_row for factor in factors_of(*shift[:2]))
        is_shifted = shift.value in finished and scores.value not in finished and is_of_row
        if is_shifted and [x.key for x in factors_of(*scores[:2])] == [x.key for x in folded]:
            return Softmax(peaks[0], scores, shift, node.result)
    raise Mismatch("its softmax subtracts something other than the maximum of its scores")


def _split_summand(form: Form, node: Node, tile: Read, finished: set[Value]) -> None:
    factors, softmax = factors_of(tile.value, tile.at), form.softmax
    waiting = [factor for factor in factors if factor.value in finished]
    if softmax is not None:
        at = form.nest.places[softmax.weights].at
        weights = Factor("times", softmax.weights, at).key
        others = [factor for factor in waiting if factor.key != weights]
        if len(others) != len(waiting) - 1:
            raise Mismatch(NOT_LINEAR)
        waiting = others
    if not all(factor.is_of_row and factor.kind in ("times", "over") for factor in waiting):
        raise Mismatch(NOT_LINEAR)
    form.late[node] = waiting
    gates = [factor for factor in factors if factor.kind in ("if", "unless")]
    form.gates[node] = gates if softmax or waiting else []
