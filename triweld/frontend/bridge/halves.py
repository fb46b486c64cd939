"""A program with its gradients, cut into a forward and a backward by what each would move."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from triweld.fusion.attention.fusing import find_attention
from triweld.fusion.attention.rules import same_as
from triweld.fusion.loops.elementwise import is_elementwise
from triweld.fusion.targets.time_model import TimeModel
from triweld.graph.nodes import Input, Literal, Node, Value
from triweld.graph.ops.convolution import Convolution
from triweld.graph.ops.creation import filled_like
from triweld.graph.ops.matmul import is_gemm
from triweld.graph.ops.memory import Copy, materialize
from triweld.graph.ops.views import is_plain_view, view_base
from triweld.graph.program import Program, collect, producers
from triweld.graph.symbolic.indexing import channels_last_strides
from triweld.support.algorithms import beyond_minimum_cut


class Halves(NamedTuple):
    """The forward gives the results, and then more values. The backward takes those that `saved`
    picks from the forward's inputs and outputs, and then the upstream gradients."""

    forward: Program
    backward: Program
    saved: list[int]


def split(joint: Program, inputs: int, results: int, fuses_attention: bool) -> Halves:
    """`joint` is of primitives. Its first so many inputs and outputs are the forward's."""
    given, upstream = joint.inputs[:inputs], joint.inputs[inputs:]
    made, gradients = joint.outputs[:results], joint.outputs[results:]
    needed = set(collect([*producers(made), *(x for x in joint if x.op.effect)], {}))
    forward = Program(joint.name, given, made, (x for x in joint if x in needed))
    scores, attended = _attention_in(forward) if fuses_attention and gradients else (set(), [])
    later = [node for node in collect(producers(gradients), {}) if node not in needed]
    read = [*gradients, *(x for node in later for x in node.operands)]
    read += [x for gemm in attended for x in (*gemm.operands, gemm.result)]
    kept = _cheapest_cut(forward, later, read, scores)

    has_images = any(isinstance(node.op, Convolution) for node in forward)
    extra = [x for x in kept if x.node is not None and x not in made]
    buffers = [materialize(x) for x in made] + [_buffer(x, has_images) for x in extra]
    stand_ins = {x: Input(f"saved{k}", x.type, weak=x.weak) for k, x in enumerate(kept)}
    values: dict[Value, Value] = dict(stand_ins.items())
    for node in joint:
        if not stand_ins.keys() >= set(node.results):
            operands = [values.get(x, x) for x in node.operands]
            for old, new in zip(node.results, node.with_operands(operands).results):
                values.setdefault(old, new)
    hints = [
        same_as.apply(
            x.with_operands([values.get(y, y) for y in x.operands]).result, values[x.result]
        )
        for x in attended
    ]
    outputs = [materialize(values.get(x, x)) for x in gradients]
    order = {x: k for k, x in enumerate([*given, *made, *extra])}
    return Halves(
        forward.replace(outputs=buffers),
        Program("backward", [*stand_ins.values(), *upstream], outputs, hints),
        [order[x] for x in kept],
    )


def without_upstream(backward: Program, upstream: int, absent: Sequence[int]) -> Program:
    """A backward for when some of its last `upstream` inputs are not given.

    It is linear in those, so what follows from the absent ones alone is zero. That must not be
    computed, since an infinity on its way would make it NaN.
    """
    following: set[Value] = set(backward.inputs[len(backward.inputs) - upstream :])
    zero: set[Value] = {backward.inputs[k - upstream] for k in absent}
    values = {x: filled_like(x, 0) for x in zero}
    hints = []
    for node in backward:
        if read := following.intersection(node.operands):
            following.update(node.results)
        copy = node.with_operands([values.get(x, x) for x in node.operands])
        hints += [copy] if node.op.effect else []
        if read and read <= zero and node.op is not materialize:
            zero.update(node.results)
            values.update((y, filled_like(y, 0)) for y in node.results)
        else:
            values.update(zip(node.results, copy.results))
    inputs = [x for x in backward.inputs if x not in zero]
    return Program(backward.name, inputs, map(values.__getitem__, backward.outputs), hints)


def _attention_in(forward: Program) -> tuple[set[Value], list[Node]]:
    """The values that are as large as the scores, which are never saved, and the final GEMMs."""
    drafts = [x for each in find_attention(forward, TimeModel(), {}).values() for x in each]
    inside = {node for draft in drafts for node in draft.nodes}
    scores = {gemm.result for draft in drafts for gemm in draft.score_gemms}
    for node in forward:
        if node in inside and is_elementwise(node) and not scores.isdisjoint(node.operands):
            scores.add(node.result)
    return scores, [node for draft in drafts for node in draft.sinks if is_gemm(node)]


def _cheapest_cut(
    forward: Program, later: Sequence[Node], read: Sequence[Value], scores: set[Value]
) -> list[Value]:
    """Min-cut partitioning. Saving a value costs its load, and its store if that is new."""
    model, values = TimeModel(), [*forward.inputs, *(x for n in forward for x in n.results)]
    stored, wanted_whole = (
        {*forward.inputs, *forward.outputs, *_loaded_by(forward)},
        _loaded_by(later),
    )

    def needs(x: Value) -> list[Value] | None:
        if x.node is None:
            return None
        is_cheap = is_elementwise(x.node) and not isinstance(x.node.op, Copy)
        is_free = x in scores or is_plain_view(x) or (is_cheap and x not in wanted_whole)
        return [y for y in x.node.operands if not isinstance(y, Literal)] if is_free else None

    def cost(x: Value) -> float:
        is_never_saved = x in scores or is_plain_view(x)
        return math.inf if is_never_saved else model.bytes(x) * (1 if x in stored else 2)

    recipes = {x: needs(x) for x in values}
    wanted = dict.fromkeys(x for x in read if x in recipes)
    recomputed = set(beyond_minimum_cut(recipes, {x: cost(x) for x in values}, wanted))
    for x in reversed(values):
        if x in wanted and x in recomputed:
            wanted.update(dict.fromkeys(recipes[x] or ()))
    return [x for x in values if x in wanted and x not in recomputed]


def _loaded_by(nodes: Program | Sequence[Node]) -> set[Value]:
    whole = (node for node in nodes if is_gemm(node) or node.op.library)
    return {view_base(x) for node in whole for x in node.operands}


def _buffer(x: Value, has_images: bool) -> Value:
    is_an_image = has_images and x.rank in (4, 5)
    return materialize(x, strides=channels_last_strides(x.shape) if is_an_image else None)
